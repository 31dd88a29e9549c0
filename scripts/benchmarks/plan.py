"""Which runs the targets need. Machine time goes only to set-ups that could be the best at some figure."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from scripts.benchmarks.goodput import RATES, goodput, majority, run_holds, runs_by_rate, walk
from scripts.benchmarks.results import Job, Results, Run, Workload
from scripts.benchmarks.servers import Setup
from scripts.benchmarks.targets import COMPARISONS
from scripts.benchmarks.workloads import MIXED_RATE, MIXED_REQUESTS

CLOSE_RATIO = 1.15
"""A peer set-up within this ratio of the best at a figure could be the best on other seeds."""
CLOSE_SHARE = 0.05

# Rough lengths at a speed factor of 1, for the estimate only.
_BATON_START_AND_STOP_S = 15
_PEER_START_AND_STOP_S = 3
_SWEEP_RUN_S = 55
_LOAD_S = {Workload.SHARED_PREFIX: 35, Workload.SATURATE: 25, Workload.CHAT_BURST: 15}


class Measurer(Protocol):
    results: Results

    def measure(self, job: Job, *, sweep: bool = False) -> Run: ...


@dataclass(frozen=True, slots=True)
class Plan:
    workloads: Sequence[Workload]
    setups: Sequence[Setup]
    seeds: Sequence[int]
    sweep: bool

    def carry_out(self, runner: Measurer) -> None:
        for workload in self.workloads:
            self._compare(runner, workload)
        if self.sweep:
            self._sweep(runner)

    def estimate_s(self, results: Results, speed_factor: float) -> float:
        """Supposes that half of the peer set-ups stay in contention."""
        ours = [setup for setup in self.setups if setup is Setup.BATON]
        peers = [setup for setup in self.setups if setup is not Setup.BATON]
        contending = ours + peers[len(peers) // 2 :]
        jobs = [
            Job(workload, setup, seed)
            for workload in self.workloads
            for setup in self.setups
            for seed in (self.seeds if setup in contending else self.seeds[:1])
        ]
        total_s = estimate_s(jobs, results, speed_factor)
        for setup in self.setups if self.sweep else ():
            if goodput(results.runs, setup) is None:
                runs = 2 * (len(self.seeds) // 2 + 1 if setup in contending else 1)
                total_s += runs * (_SWEEP_RUN_S / speed_factor + _start_and_stop_s(setup))
        return total_s

    def _compare(self, runner: Measurer, workload: Workload) -> None:
        def measure(setup: Setup, seeds: Sequence[int]) -> None:
            for seed in seeds:
                runner.measure(Job(workload, setup, seed))

        self._narrow(measure, lambda: contenders(runner.results.runs, workload))

    def _sweep(self, runner: Measurer) -> None:
        def measure(setup: Setup, seeds: Sequence[int]) -> None:
            def seed_holds(rate: float, seed: int) -> bool:
                return run_holds(
                    runner.measure(Job(Workload.MIXED, setup, seed, rate), sweep=rate != MIXED_RATE)
                )

            # Peers climb from the bottom, because one that misses the lowest rate needs no other run.
            held = any(map(run_holds, runs_by_rate(runner.results.runs, setup).get(MIXED_RATE, [])))
            start = MIXED_RATE if held or setup is Setup.BATON else RATES[0]
            if len(seeds) > 1 and (found := goodput(runner.results.runs, setup)) and found.rate:
                start = found.rate
            walk(start, lambda rate: majority(seeds, partial(seed_holds, rate)))

        self._narrow(measure, lambda: goodput_contenders(runner.results.runs))

    def _narrow(
        self, measure: Callable[[Setup, Sequence[int]], None], contending: Callable[[], set[Setup]]
    ) -> None:
        """One seed for all, then every seed for Baton and the contenders, who may change as seeds come in."""
        for setup in self.setups:
            measure(setup, self.seeds[:1])
        left = list(self.setups)
        while chosen := [setup for setup in left if setup in {Setup.BATON, *contending()}]:
            measure(chosen[0], self.seeds)
            left.remove(chosen[0])


def contenders(runs: Sequence[Run], workload: Workload) -> set[Setup]:
    """The peer set-ups that are best, or close to it, at some figure of the workload."""
    close: set[Setup] = set()
    for comparison in COMPARISONS:
        if comparison.workload is workload and (ranking := comparison.ranking(runs)):
            best = ranking[0][0]
            close |= {peer for value, peer in ranking if max(value, best) <= CLOSE_RATIO * min(value, best)}
    return close


def goodput_contenders(runs: Sequence[Run]) -> set[Setup]:
    """The peer set-ups with the best goodput; among equals, those nearest to the next rate."""
    found = {peer: result for peer in Setup if peer is not Setup.BATON and (result := goodput(runs, peer))}
    if not found:
        return set()
    best = max(found.values(), key=lambda result: (result.rate, result.share_above))
    return {
        peer
        for peer, result in found.items()
        if result.rate == best.rate and result.share_above >= best.share_above - CLOSE_SHARE
    }


def estimate_s(jobs: Iterable[Job], results: Results, speed_factor: float) -> float:
    """For those of the jobs that have no run yet."""
    return sum(
        _LOAD_S.get(job.workload, MIXED_REQUESTS / job.rate + 5) / speed_factor + _start_and_stop_s(job.setup)
        for job in jobs
        if results.get(job) is None
    )


def _start_and_stop_s(setup: Setup) -> float:
    return _BATON_START_AND_STOP_S if setup is Setup.BATON else _PEER_START_AND_STOP_S
