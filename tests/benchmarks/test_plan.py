from itertools import product

import pytest

from scripts.benchmarks.conditions import require_same
from scripts.benchmarks.errors import BenchmarkError
from scripts.benchmarks.goodput import goodput, majority
from scripts.benchmarks.plan import Plan
from scripts.benchmarks.results import Results, Workload
from scripts.benchmarks.servers import Setup
from tests.benchmarks.made_up_runs import CONDITIONS, made_up


class ScriptedRunner:
    def __init__(self, folder, figures):
        self.results = Results(folder)
        self.figures = figures
        self.measured = []

    def measure(self, job, *, sweep=False):
        if not self.results.get(job):
            self.measured.append(job)
            self.results.add(
                made_up(job.setup, job.workload, seed=job.seed, rate=job.rate, **self.figures(job))
            )
        return self.results.get(job)

    def tried(self, setup):
        return [(job.rate, job.seed) for job in self.measured if job.setup is setup]


def test_majority_is_the_median_of_three_and_skips_a_needless_third():
    for outcomes in product([False, True], repeat=3):
        left = list(outcomes)
        assert majority([1, 2, 3], lambda _, left=left: left.pop(0)) == sorted(outcomes)[1]
        assert len(left) == (outcomes[0] == outcomes[1])


def test_only_contenders_get_more_seeds_and_a_lucky_first_seed_hides_no_rival(tmp_path):
    done_s = {
        Setup.BATON: [50, 50, 50],
        Setup.PEER: [22, 22, 22],
        Setup.PEER_BATCH_64: [40, 40, 40],
        Setup.PEER_BATCH_32: [30, 30, 30],
        Setup.PEER_PER_CORE: [10, 25, 25],
    }
    runner = ScriptedRunner(tmp_path, lambda job: {"first_s": done_s[job.setup][job.seed]})
    Plan([Workload.SATURATE], list(Setup), [0, 1, 2], sweep=False).carry_out(runner)
    assert [len(runner.tried(setup)) for setup in Setup] == [3, 3, 1, 1, 3]


@pytest.mark.parametrize("highest", [0, 0.4, 0.6, 0.8])
def test_the_sweep_finds_the_goodput(tmp_path, highest):
    runner = ScriptedRunner(tmp_path, lambda job: {"good": 36 if job.rate <= highest else 35})
    Plan([], [Setup.BATON, Setup.PEER], [1, 2, 3], sweep=True).carry_out(runner)
    assert goodput(runner.results.runs, Setup.BATON).rate == highest
    assert goodput(runner.results.runs, Setup.PEER).rate == highest


def test_the_sweep_is_frugal_and_resumes(tmp_path):
    def figures(job):
        if job.setup is Setup.BATON:
            return {"good": 40 if job.rate <= 0.7 else 30}
        return {"good": 33 if job.setup is Setup.PEER else 20}

    plan = Plan([], list(Setup), [1, 2, 3], sweep=True)
    runner = ScriptedRunner(tmp_path, figures)
    plan.carry_out(runner)
    assert runner.tried(Setup.BATON) == [(0.6, 1), (0.7, 1), (0.8, 1), (0.7, 2), (0.8, 2)]
    assert runner.tried(Setup.PEER) == [(0.2, 1), (0.2, 2)]
    assert runner.tried(Setup.PEER_BATCH_32) == [(0.2, 1)]

    resumed = ScriptedRunner(tmp_path, figures)
    assert plan.estimate_s(resumed.results, 1) == 0
    plan.carry_out(resumed)
    assert resumed.measured == []


def test_results_survive_a_restart_until_forgotten(tmp_path):
    ours, theirs = made_up(Setup.BATON, settings=("a=b",)), made_up(Setup.PEER)
    results = Results(tmp_path)
    results.start(CONDITIONS)
    results.add(ours)
    results.add(theirs)
    assert (Results(tmp_path).conditions, Results(tmp_path).runs) == (CONDITIONS, [ours, theirs])
    results.forget([ours])
    assert Results(tmp_path).runs == [theirs]


def test_runs_of_another_model_do_not_mix_in(tmp_path):
    with pytest.raises(BenchmarkError, match="fingerprint f, not g"):
        require_same(CONDITIONS, CONDITIONS.model_copy(update={"fingerprint": "g"}), tmp_path)
