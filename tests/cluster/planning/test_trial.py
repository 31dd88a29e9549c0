import math
from dataclasses import replace

import numpy as np
import pytest

from cluster.planning.targets import Targets
from cluster.planning.trial import Trial
from cluster.planning.workload import Arrival, Kind, Workload, poisson
from router.scaling.size import Size
from router.simulation.cluster import SimulatedCluster
from tests.cluster.planning.machines import PROFILE, TIMES, WORKER, blueprint
from workers.request import Record, Sampling

ALWAYS = {"router": {"disaggregate": "always"}}


def run(arrivals, size=Size(1, 1), targets=Targets(), **settings):  # noqa: B008
    return Trial(blueprint(**settings), size, Workload(arrivals, 64), targets).run()


def test_a_lone_request_takes_what_the_profile_says():
    result = run([Arrival(0, 64, 11)], Size(0, 1))
    assert result.first_token_p50_s == pytest.approx(0.01 + 64 * (0.005 + 32 * 3e-6), abs=0.001)
    assert result.gap_p50_s == pytest.approx(0.02 + 69 * 2e-5, abs=0.0001)
    assert result.output_tokens_per_s == pytest.approx(
        11 / (result.first_token_p50_s + 10 * result.gap_p50_s), 0.01
    )
    assert (result.good_share, result.late_share, result.stalled_share) == (1, 0, 0)


def test_each_target_spoils_requests_on_its_own():
    arrivals = [Arrival(0, 64, 5), Arrival(10, 640, 5)]
    late = run(arrivals, targets=Targets(1, 0, 1))
    stalled = run(arrivals, targets=Targets(10, 0, 0.03), **ALWAYS)
    assert (late.good_share, late.late_share, late.stalled_share) == (0.5, 0.5, 0)
    assert (stalled.good_share, stalled.late_share, stalled.stalled_share) == (0.5, 0, 0.5)


def test_refused_and_unanswered_requests_are_late():
    result = run([Arrival(0, 500, 2)] * 50, Size(0, 1), router={"max_queue": 4}, decode={"slots": 2})
    assert (result.good_share, result.first_token_p50_s) == (0, math.inf)
    assert result.late_share >= 0.96


def test_a_slow_link_shows_in_the_gap_after_the_hand_off():
    slow, quick = (run([Arrival(0, 64, 2)], link_gbit=speed, **ALWAYS).gap_p50_s for speed in (0.01, 1000))
    assert slow - quick == pytest.approx(64 * 23040 * 8 / 1e7, rel=0.01)


def test_a_shared_prefix_is_computed_once():
    first = Arrival(0, 1030, 1, tuple(range(16)))
    assert run([first, replace(first, at_s=20), replace(first, at_s=30)]).first_token_p50_s < 0.2


@pytest.mark.parametrize(
    "update", [{"deterministic": True}, {"shape": PROFILE.shape.model_copy(update={"state_bytes": 9999})}]
)
def test_models_whose_state_moves_whole_are_simulated_too(update):
    arrivals = poisson([Kind((20, 200), (5, 20))], 0.5, 10, 1).arrivals
    assert run(arrivals, profile=PROFILE.model_copy(update=update), **ALWAYS).good_share == 1


def test_an_engine_that_only_takes_time_behaves_as_one_that_keeps_cells():
    linear = replace(TIMES, streams_s=((0, 0.01), (1, 0.018), (32, 0.266)), copy_token_s=0)
    worker = WORKER.model_copy(update={"times": linear})
    plan = blueprint(PROFILE.model_copy(update={"prefill": worker, "decode": worker}), 1e9)
    workload, size = poisson([Kind((20, 300), (10, 30))], 1.5, 30, 1), Size(2, 1)
    result = Trial(plan, size, workload, Targets()).run(to_the_end=True)
    fake = SimulatedCluster(plan.router, [replace(node, hardware=None) for node in plan.nodes(size)])
    for index, each in enumerate(workload.arrivals):
        sampling = Sampling(each.output_tokens, temperature=0, ignore_eos=True)
        fake.submit(Record(str(index), (1 + index,) * each.prompt_tokens, sampling), each.at_s)
    fake.finish()
    streams = fake.transcripts.values()
    gaps_s = np.concatenate([np.diff(stream.times_s) for stream in streams])
    firsts_s = sorted(stream.times_s[0] - stream.arrival_s for stream in streams)
    assert result.gap_p50_s == pytest.approx(np.median(gaps_s), rel=0.02)
    assert result.first_token_p50_s == pytest.approx(firsts_s[15], rel=0.02)


def test_silence_is_skipped():
    trial = Trial(blueprint(), Size(1, 1), Workload([Arrival(0, 9, 2), Arrival(1e9, 9, 2)]), Targets())
    assert trial.run().good_share == 1
