"""How many workers there should be. It grows readily, shrinks slowly, and learns from a wrong shrinking."""

import math
from collections import deque
from typing import NamedTuple

from router.scaling.arrivals import Arrivals
from router.scaling.settings import AutoscaleSettings

_BURST_RESERVE = 0.6
"""A load of n workers needs this many times √n more, for its bursts."""
_MISSED_SHARE = 0.1
_LEAST_MISSES = 3
_LEAST_BUSY = 0.45
"""In a pool that is less busy, misses have some cause that more workers would not cure."""
_RECOVERING = 0.75
"""With this share of the requests that were under way before, a backlog is clearing by itself."""
_SHRINK_MARGIN = 1.3
_REGRET_WAITS = 5
"""Growing within this many `shrink_after_s` of shrinking shows that the shrinking was wrong."""
_LESSON_WAITS = 30
_LESSON_MARGIN = 0.75
_MOST_BACK_OFFS = 5


class Sample(NamedTuple):
    arrivals: Arrivals
    ended: int
    missed: int
    under_way: int
    ready: int


class Change(NamedTuple):
    workers: int
    reason: str


class _Shrinking(NamedTuple):
    at_s: float
    to_workers: int
    load: float


class Headcount:
    def __init__(self, settings: AutoscaleSettings, *, lends: bool, now: float) -> None:
        self._settings = settings
        self._lends = lends
        self._samples: deque[Sample] = deque()
        """Since the last resize, and no further back than the longer wait."""
        self._seconds = 0.0
        self._retry_s = self._reassigned_s = now
        self._failures = 0
        self._last_shrinking: _Shrinking | None = None
        self._regretted: _Shrinking | None = None

    def add(self, sample: Sample) -> None:
        self._samples.append(sample)
        self._seconds += sample.arrivals.seconds
        longest_s = max(self._settings.grow_after_s, self._settings.shrink_after_s)
        while self._seconds - self._samples[0].arrivals.seconds > longest_s:
            self._seconds -= self._samples.popleft().arrivals.seconds

    def start_over(self) -> None:
        self._samples.clear()
        self._seconds = 0.0

    def reassigned(self, now: float) -> None:
        self._reassigned_s = now

    def settled(self, now: float, *, succeeded: bool) -> None:
        self.start_over()
        self._failures = 0 if succeeded else min(self._failures + 1, _MOST_BACK_OFFS)
        self._retry_s = now + (0 if succeeded else self._settings.grow_after_s * 2**self._failures)

    def growth(self, most: int, now: float) -> Change | None:
        samples = self._latest(self._settings.grow_after_s)
        if most <= 0 or now < self._retry_s or not samples:
            return None
        arrivals = sum((sample.arrivals for sample in samples), Arrivals())
        # A worker that was lost a moment ago is probably restarting.
        ready = max(sample.ready for sample in samples)
        if self._busiest(arrivals, ready, errors=-2) > 1:
            reason = f"the load would keep {arrivals.workers:.1f} workers busy, and there are {ready}"
        elif self._misses_for_want_of_workers(samples, arrivals, ready, now):
            missed, ended = sum(s.missed for s in samples), sum(s.ended for s in samples)
            reason = f"{missed} of the last {ended} requests missed their targets"
        else:
            return None
        shrinking = self._last_shrinking
        if shrinking and now - shrinking.at_s < _REGRET_WAITS * self._settings.shrink_after_s:
            self._regretted, self._last_shrinking = shrinking, None
        self.start_over()
        return Change(min(max(1, self._needed(arrivals) - ready), ready, most), reason)

    def shrinkage(self, most: int, now: float) -> Change | None:
        samples = self._latest(self._settings.shrink_after_s)
        if most <= 0 or now < self._retry_s or not samples:
            return None
        arrivals = sum((sample.arrivals for sample in samples), Arrivals())
        recent = sum((sample.arrivals for sample in self._latest(self._settings.grow_after_s)), Arrivals())
        ready = min(sample.ready for sample in samples)
        keep = self._needed(arrivals, _SHRINK_MARGIN)
        if recent.seconds:
            keep = max(keep, self._needed(recent))
        lesson = self._regretted
        if (
            lesson
            and now - lesson.at_s < _LESSON_WAITS * self._settings.shrink_after_s
            and arrivals.workers > _LESSON_MARGIN * lesson.load
        ):
            keep = max(keep, lesson.to_workers + 1)
        if keep >= ready or self._misses_for_want_of_workers(samples, arrivals, ready - 1, math.inf):
            return None
        surplus = min(math.ceil((ready - keep) / 2), most)
        self._last_shrinking = _Shrinking(now, ready - surplus, arrivals.workers)
        self.start_over()
        return Change(-surplus, f"the load keeps {arrivals.workers:.1f} of {ready} workers busy")

    def _latest(self, seconds: float) -> list[Sample]:
        """Newest first, or none if they do not go back so far."""
        samples = []
        for sample in reversed(self._samples):
            samples.append(sample)
            seconds -= sample.arrivals.seconds
            if seconds <= 0:
                return samples
        return []

    def _misses_for_want_of_workers(
        self, samples: list[Sample], arrivals: Arrivals, workers: int, now: float
    ) -> bool:
        missed, ended = sum(sample.missed for sample in samples), sum(sample.ended for sample in samples)
        return (
            missed >= max(_LEAST_MISSES, _MISSED_SHARE * ended)
            and self._busiest(arrivals, workers, errors=0) > _LEAST_BUSY
            and samples[0].under_way >= _RECOVERING * samples[-1].under_way
            and now - self._reassigned_s >= self._settings.grow_after_s
        )

    def _busiest(self, arrivals: Arrivals, workers: int, *, errors: float) -> float:
        """The busy share of the workers' time. Under `always`, one of them is of no use to the larger stage."""
        load = arrivals.workers + errors * arrivals.workers_error
        if self._lends or workers < 2 or not arrivals.requests:
            return load / workers
        share = arrivals.prefill_share
        return max(load / workers, load * max(share, 1 - share) / (workers - 1))

    def _needed(self, arrivals: Arrivals, margin: float = 1.0) -> int:
        load = margin * arrivals.workers
        needed = load + _BURST_RESERVE * math.sqrt(load)
        if self._lends:
            return max(1, math.ceil(needed))
        share = arrivals.prefill_share if arrivals.requests else 0.0
        return sum(max(1, math.ceil(part * needed)) for part in (share, 1 - share))
