"""What Baton must reach, and whether the runs show that it does."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import attrgetter

from scripts.benchmarks.figures import Figures, good_needed
from scripts.benchmarks.goodput import RATES, goodput
from scripts.benchmarks.results import Job, Run, Workload, median, seeds_of
from scripts.benchmarks.servers import PEERS, Setup
from scripts.benchmarks.workloads import MIXED_RATE, MIXED_REQUESTS

READY_S = 15
OVERHEAD_GB = 1.5
GOODPUT_RATIO = 3
OFFLINE_KEPT_SHARE = 0.9


@dataclass(frozen=True, slots=True)
class Verdict:
    workload: str
    target: str
    baton: str = ""
    reference: str = ""
    ratio: float | None = None
    met: bool | None = None
    """None while runs are missing."""


@dataclass(frozen=True, slots=True)
class Comparison:
    """A target on one figure, against the peer set-up that is best at that figure."""

    workload: Workload
    target: str
    figure: Callable[[Figures], float]
    template: str
    met: Callable[[float, float], bool]
    """Takes Baton's figure and the peer's."""
    higher_is_better: bool = False
    peers: tuple[Setup, ...] = PEERS

    def value(self, runs: Sequence[Run], setup: Setup) -> float | None:
        seeds = seeds_of(runs, Job(self.workload, setup, 0))
        return median(seeds, self.figure) if seeds else None

    def ranking(self, runs: Sequence[Run]) -> list[tuple[float, Setup]]:
        """The measured peers, best first."""
        values = [(value, peer) for peer in self.peers if (value := self.value(runs, peer)) is not None]
        return sorted(values, reverse=self.higher_is_better)

    def judge(self, runs: Sequence[Run]) -> Verdict:
        ours, ranking = self.value(runs, Setup.BATON), self.ranking(runs)
        baton = "" if ours is None else self.template.format(ours)
        if not ranking:
            return Verdict(self.workload, self.target, baton)
        theirs, peer = ranking[0]
        reference = f"{self.template.format(theirs)} ({peer}{_among(len(ranking), len(self.peers))})"
        if ours is None:
            return Verdict(self.workload, self.target, baton, reference)
        ratio = ours / theirs if theirs else None
        return Verdict(self.workload, self.target, baton, reference, ratio, self.met(ours, theirs))


COMPARISONS = (
    Comparison(
        Workload.MIXED,
        "p99 gap at most 1/10 of the peer's at its default batch size",
        attrgetter("gap_p99_ms"),
        "{:,.0f} ms",
        lambda ours, theirs: ours <= theirs / 10,
        peers=(Setup.PEER,),
    ),
    Comparison(
        Workload.MIXED,
        "p99 gap at most 1/3",
        attrgetter("gap_p99_ms"),
        "{:,.0f} ms",
        lambda ours, theirs: ours <= theirs / 3,
    ),
    Comparison(
        Workload.MIXED,
        f"at least {good_needed(MIXED_REQUESTS)} of {MIXED_REQUESTS} good",
        attrgetter("good"),
        "{:g}",
        lambda ours, _: ours >= good_needed(MIXED_REQUESTS),
        higher_is_better=True,
    ),
    Comparison(
        Workload.MIXED,
        "median first token no later",
        attrgetter("first_token_p50_s"),
        "{:.2f} s",
        lambda ours, theirs: ours <= theirs,
    ),
    Comparison(
        Workload.SHARED_PREFIX,
        "all done in at most 1/3 of the time",
        attrgetter("all_done_s"),
        "{:.1f} s",
        lambda ours, theirs: ours <= theirs / 3,
    ),
    Comparison(
        Workload.SATURATE,
        "at least 0.95x the throughput",
        attrgetter("output_tokens_per_s"),
        "{:.1f} tokens/s",
        lambda ours, theirs: ours >= 0.95 * theirs,
        higher_is_better=True,
    ),
)


def verdicts(runs: Sequence[Run]) -> list[Verdict]:
    compared = [comparison.judge(runs) for comparison in COMPARISONS]
    return [*compared, *_goodput(runs), _offline(runs), *_footprint(runs)]


def _among(measured: int, peers: int) -> str:
    return f"; only {measured} of {peers} set-ups measured" if measured < peers else ""


def _goodput(runs: Sequence[Run]) -> list[Verdict]:
    workload = "mixed, rate swept"
    absolute, relative = f"goodput of at least {MIXED_RATE}/s", f"goodput at least {GOODPUT_RATIO}x"
    ours = goodput(runs, Setup.BATON)
    if ours is None:
        return [Verdict(workload, absolute), Verdict(workload, relative)]
    baton = f"{ours.rate:g}/s" if ours.rate else f"misses 90% even at {RATES[0]}/s"
    first = Verdict(workload, absolute, baton, met=ours.rate >= MIXED_RATE)
    peers = [(found.rate, peer) for peer in PEERS if (found := goodput(runs, peer))]
    if not peers:
        return [first, Verdict(workload, relative, baton)]
    theirs, peer = max(peers)
    note = peer if theirs else f"counted so: every set-up misses 90% even at {RATES[0]}/s"
    theirs = max(theirs, RATES[0])
    # In floating point, 0.6 / 0.2 is just under 3.
    ratio = round(ours.rate / theirs, 6)
    reference = f"{theirs:g}/s ({note}{_among(len(peers), len(PEERS))})"
    return [first, Verdict(workload, relative, baton, reference, ratio, ratio >= GOODPUT_RATIO)]


def _offline(runs: Sequence[Run]) -> Verdict:
    target = f"keeps {OFFLINE_KEPT_SHARE:.0%} of the good requests of `mixed` alone"
    alone = {run.job.seed: run for run in seeds_of(runs, Job(Workload.MIXED, Setup.BATON, 0))}
    beside = [
        run for run in seeds_of(runs, Job(Workload.MIXED_OFFLINE, Setup.BATON, 0)) if run.job.seed in alone
    ]
    if not beside:
        return Verdict(Workload.MIXED_OFFLINE, target)
    kept = median(beside, attrgetter("good"))
    before = median((alone[run.job.seed] for run in beside), attrgetter("good"))
    ratio = kept / before if before else None
    met = ratio is not None and ratio >= OFFLINE_KEPT_SHARE
    return Verdict(Workload.MIXED_OFFLINE, target, f"{kept:g}", f"{before:g} (baton, no backlog)", ratio, met)


def _footprint(runs: Sequence[Run]) -> list[Verdict]:
    ready, memory = f"ready within {READY_S} s", f"at most {OVERHEAD_GB} GB beyond weights and KV"
    defaults = [run for run in runs if not run.job.settings]
    starts_s = [run.ready_s for run in defaults if run.ready_s is not None]
    overheads_gb = [run.overhead_bytes / 1e9 for run in defaults if run.overhead_bytes is not None]
    if not starts_s or not overheads_gb:
        return [Verdict("start", ready), Verdict("every run", memory)]
    ready_s, overhead_gb = statistics.median(starts_s), max(overheads_gb)
    return [
        Verdict("start", ready, f"{ready_s:.1f} s (slowest {max(starts_s):.1f} s)", met=ready_s <= READY_S),
        Verdict("every run", memory, f"{overhead_gb:.2f} GB (the most seen)", met=overhead_gb <= OVERHEAD_GB),
    ]
