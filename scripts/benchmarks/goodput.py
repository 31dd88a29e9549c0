"""Goodput: the highest rate of `mixed` at which nine in ten requests are good.

The search assumes that a set-up that misses one rate misses the higher ones too.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from scripts.benchmarks.figures import good_needed
from scripts.benchmarks.results import Run, Workload
from scripts.benchmarks.servers import Setup
from scripts.benchmarks.workloads import MIXED_REQUESTS

RATES = (0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1.0, 1.2, 1.5, 2.0, 3.0, 4.0, 6.0, 8.0)


def run_holds(run: Run) -> bool:
    return run.figures.good >= good_needed(MIXED_REQUESTS)


def good_share(run: Run) -> float:
    """For a run that was stopped early, among the requests that were decided by then."""
    return run.figures.good / (run.figures.good + run.figures.bad)


def majority(seeds: Sequence[int], holds: Callable[[int], bool]) -> bool:
    """Whether most seeds hold, which is whether the median one does. Asks no more of them than it must."""
    held = 0
    for asked, seed in enumerate(seeds, 1):
        held += holds(seed)
        if 2 * held > len(seeds) or 2 * (asked - held) >= len(seeds):
            break
    return 2 * held > len(seeds)


def walk(start: float, holds: Callable[[float], bool]) -> None:
    """Try rates from `start` until the highest that holds has been found."""
    index = RATES.index(start)
    rising = holds(start)
    for rate in RATES[index + 1 :] if rising else reversed(RATES[:index]):
        if holds(rate) != rising:
            return


def runs_by_rate(runs: Iterable[Run], setup: Setup) -> dict[float, list[Run]]:
    """The set-up's runs of `mixed` with default settings, by rising rate."""
    groups = defaultdict(list)
    for run in runs:
        if (run.job.workload, run.job.setup, run.job.settings) == (Workload.MIXED, setup, ()):
            groups[run.job.rate].append(run)
    return dict(sorted(groups.items()))


@dataclass(frozen=True, slots=True)
class Goodput:
    rate: float
    """Zero if even the lowest rate is missed."""
    share_above: float
    """The mean share of good requests at the next rate: how near the set-up came to a higher goodput."""


def goodput(runs: Iterable[Run], setup: Setup) -> Goodput | None:
    """None until the runs show both a rate that holds and that the next one does not."""
    groups = runs_by_rate(runs, setup)
    held = [
        rate for rate in RATES if 2 * sum(map(run_holds, groups.get(rate, []))) > len(groups.get(rate, []))
    ]
    best = max(held, default=0)
    if best == RATES[-1]:
        return Goodput(best, 0)
    above = groups.get(min(rate for rate in RATES if rate > best))
    return Goodput(best, sum(map(good_share, above)) / len(above)) if above else None
