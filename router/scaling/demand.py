"""What the arriving online requests ask of each stage, in workers at their measured speed."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice

from router.core.request import Request
from router.core.view import WorkerView

_HISTORY_S = 180.0
_CHANGE_ERRORS = 3.5
"""Two stretches differ when they are this many standard errors apart. Many pairs are tried, so it is high."""
_LEAST_REQUESTS = 3
_STEPS_PER_GAP = 2
"""The gap after a hand-off is up to two steps."""
_USUAL_OUTPUT_TOKENS = 128
_REMEMBERED_STOPS = 50
_REMEMBERED_TOKENS = 20_000


class OutputLengths:
    """`max_tokens` is only a ceiling. This learns the chance that an answer stops at any one token."""

    def __init__(self) -> None:
        self.stops = 1.0
        self.tokens = float(_USUAL_OUTPUT_TOKENS)

    def expected(self, max_tokens: int) -> float:
        chance = max(self.stops / self.tokens, 1e-9)
        return -math.expm1(-chance * max_tokens) / chance

    def forget_old(self) -> None:
        excess = min(self.stops / _REMEMBERED_STOPS, math.inf)
        excess = max(excess, self.tokens / _REMEMBERED_TOKENS, 1.0)
        self.stops /= excess
        self.tokens /= excess


def stream_capacity(worker: WorkerView, length: float, gap_s: float) -> float:
    """How many streams of this length a worker holds within the gap target, its slots and its pool."""
    costs, profile = worker.load.costs, worker.profile
    in_time = (gap_s / _STEPS_PER_GAP - costs.base_s) / costs.decode_s(1, round(length))
    return max(1.0, min(in_time, profile.slots, profile.kv_total / length))


@dataclass(slots=True)
class Arrivals:
    """The requests of a stretch of time. Work is in seconds of one worker."""

    seconds: float = 0.0
    requests: int = 0
    prefill_s: float = 0.0
    decode_s: float = 0.0
    prefill_squares: float = 0.0
    decode_squares: float = 0.0
    products: float = 0.0

    def add(self, prefill_s: float, decode_s: float) -> None:
        self.requests += 1
        self.prefill_s += prefill_s
        self.decode_s += decode_s
        self.prefill_squares += prefill_s**2
        self.decode_squares += decode_s**2
        self.products += prefill_s * decode_s

    def joined(self, other: "Arrivals", sign: int = 1) -> "Arrivals":
        return Arrivals(
            self.seconds + sign * other.seconds,
            self.requests + sign * other.requests,
            self.prefill_s + sign * other.prefill_s,
            self.decode_s + sign * other.decode_s,
            self.prefill_squares + sign * other.prefill_squares,
            self.decode_squares + sign * other.decode_squares,
            self.products + sign * other.products,
        )

    @property
    def work_s(self) -> float:
        return self.prefill_s + self.decode_s

    @property
    def workers(self) -> float:
        """How many they would keep busy without a pause."""
        return self.work_s / self.seconds if self.seconds else 0.0

    @property
    def prefill_share(self) -> float:
        return self.prefill_s / self.work_s

    @property
    def share_error(self) -> float:
        """The standard error of `prefill_share`. A few requests that happen to be alike prove little."""
        share = self.prefill_share
        residuals = (
            (1 - share) ** 2 * self.prefill_squares
            - 2 * share * (1 - share) * self.products
            + share**2 * self.decode_squares
        )
        return math.sqrt(max(0.0, residuals) / self.work_s**2 + (0.5 / self.requests) ** 2)


class History:
    def __init__(self) -> None:
        self._stretches: deque[Arrivals] = deque()
        self.total = Arrivals()
        """Since the mix of prompts and output last changed."""

    def add(self, arrivals: Arrivals) -> None:
        self._stretches.append(arrivals)
        self.total = self.total.joined(arrivals)
        while self.total.seconds - self._stretches[0].seconds >= _HISTORY_S:
            self.total = self.total.joined(self._stretches.popleft(), -1)
        if arrivals.requests:
            self._cut_at_change()

    def _cut_at_change(self) -> None:
        recent, clearest, cut = Arrivals(), _CHANGE_ERRORS, None
        for count, stretch in enumerate(reversed(self._stretches), 1):
            recent = recent.joined(stretch)
            earlier = self.total.joined(recent, -1)
            if stretch.requests and min(recent.requests, earlier.requests) >= _LEAST_REQUESTS:
                error = math.hypot(recent.share_error, earlier.share_error)
                errors = abs(recent.prefill_share - earlier.prefill_share) / error
                if errors > clearest:
                    clearest, cut = errors, (count, recent)
        if cut:
            count, self.total = cut
            self._stretches = deque(islice(self._stretches, len(self._stretches) - count, None))


def work_s(
    request: Request, workers: Sequence[WorkerView], output: float, gap_s: float
) -> tuple[float, float]:
    worker = workers[request.serial % len(workers)]
    costs, length = worker.load.costs, len(request.record.prompt)
    if request.began_s is not None:
        cached = request.cached_tokens
    else:
        cached = request.holder.computed if request.holder else 0
    prefill_s = costs.base_s + costs.chunk_s(cached, max(1, length - cached))
    middle = length + output / 2
    token_s = costs.decode_s(1, round(middle)) + costs.base_s / stream_capacity(worker, middle, gap_s)
    return prefill_s, max(0.0, output - 1) * token_s
