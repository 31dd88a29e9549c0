import pytest

from scripts.benchmarks.report import render
from scripts.benchmarks.results import Workload
from scripts.benchmarks.servers import PEERS, Setup
from scripts.benchmarks.targets import verdicts
from tests.benchmarks.made_up_runs import CONDITIONS, made_up


def verdict(runs, target):
    (found,) = [each for each in verdicts(runs) if target in each.target]
    return found


def test_nothing_is_met_without_runs():
    assert {each.met for each in verdicts([])} == {None}


def test_each_figure_meets_the_peer_that_is_best_at_it():
    runs = [
        *(made_up(Setup.BATON, seed=seed, gap_s=gap_s) for seed, gap_s in enumerate([0.01, 0.1, 9])),
        made_up(Setup.BATON, settings=("decode.threads=2",), gap_s=0.001),
        made_up(Setup.PEER, gap_s=3),
        made_up(Setup.PEER_BATCH_32, gap_s=0.2, first_s=0.9),
        made_up(Setup.PEER_PER_CORE, gap_s=0.5, first_s=0.4),
    ]
    assert verdict(runs, "1/10").met
    gap, first_token = verdict(runs, "p99 gap at most 1/3"), verdict(runs, "first token")
    assert (gap.baton, gap.ratio, gap.met) == ("100 ms", pytest.approx(0.5), False)
    assert gap.reference == "200 ms (llama-server-b32; only 3 of 4 set-ups measured)"
    assert (first_token.ratio, first_token.met) == (pytest.approx(1.25), False)
    assert "| 0.5x | **missed** |" in render(CONDITIONS, runs)


@pytest.mark.parametrize(
    ("workload", "target", "ours", "met"),
    [
        (Workload.MIXED, "36 of 40", {"good": 36}, True),
        (Workload.MIXED, "36 of 40", {"good": 35}, False),
        (Workload.SATURATE, "0.95x", {"first_s": 3.05}, True),
        (Workload.SATURATE, "0.95x", {"first_s": 3.07}, False),
        (Workload.SHARED_PREFIX, "all done", {"first_s": 0.89}, True),
        (Workload.SHARED_PREFIX, "all done", {"first_s": 0.91}, False),
    ],
)
def test_thresholds(workload, target, ours, met):
    peers = [made_up(Setup.PEER, workload, first_s=9), made_up(Setup.PEER_BATCH_64, workload, first_s=2.9)]
    assert verdict([made_up(Setup.BATON, workload, **ours), *peers], target).met is met


def test_a_peer_that_misses_the_lowest_rate_counts_as_holding_it():
    runs = [made_up(Setup.BATON), made_up(Setup.BATON, rate=0.7, good=35)]
    runs += [made_up(peer, rate=0.2, good=31) for peer in PEERS]
    relative = verdict(runs, "3x")
    assert (relative.baton, relative.ratio, relative.met) == ("0.6/s", 3, True)
    assert "misses 90% even at 0.2/s" in relative.reference
    runs += [made_up(Setup.PEER, rate=0.3), made_up(Setup.PEER, rate=0.4, good=0)]
    assert (verdict(runs, "3x").ratio, verdict(runs, "3x").met) == (2, False)


def test_goodput_is_unknown_until_a_higher_rate_is_missed():
    assert verdict([made_up(Setup.BATON)], "at least 0.6/s").met is None


@pytest.mark.parametrize(("good", "met"), [(36, True), (35, False)])
def test_offline_is_compared_with_the_same_seed_alone(good, met):
    runs = [made_up(Setup.BATON), made_up(Setup.BATON, seed=2, good=2)]
    runs.append(made_up(Setup.BATON, Workload.MIXED_OFFLINE, good=good))
    assert verdict(runs, "keeps").met is met


def test_start_is_judged_by_the_median_and_memory_by_the_most():
    runs = [made_up(Setup.BATON, seed=seed) for seed in range(3)]
    for run, ready_s, overhead_gb in zip(runs, (9, 10, 20), (1, 1, 1.6), strict=True):
        run.ready_s, run.overhead_bytes = ready_s, int(overhead_gb * 1e9)
    assert (verdict(runs, "ready").met, verdict(runs, "beyond weights").met) == (True, False)
