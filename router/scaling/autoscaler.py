"""Decides workers' roles and their number. It does no I/O and reads no clock."""

from dataclasses import dataclass

from router.backend import Ended, Outcome
from router.core.core import RouterCore
from router.core.forecast import Forecast
from router.core.routing import Always
from router.scaling.demand import Arrivals, History, OutputLengths, work_s
from router.scaling.settings import AutoscaleSettings
from workers.settings import Role
from workers.wire.messages import StepTimed

_INTERVAL_S = 1.0


@dataclass(frozen=True, slots=True)
class Reassign:
    worker_id: str
    role: Role
    reason: str


@dataclass(frozen=True, slots=True)
class Resize:
    role: Role
    change: int
    """How many more workers are to serve in this role, or fewer if negative."""
    reason: str


class Autoscaler:
    def __init__(self, settings: AutoscaleSettings, core: RouterCore, now: float) -> None:
        self._settings = settings
        self._core = core
        self._lengths = OutputLengths()
        self._history = History()
        self._arrivals = Arrivals()
        self._serial = -1
        self._decided_s = self._resized_s = now

    def ended(self, ended: Ended, prompt_tokens: int) -> None:
        self._lengths.stops += ended.outcome is Outcome.STOP

    def step(self, worker_id: str, step: StepTimed) -> None:
        self._lengths.tokens += step.decode_tokens

    def settled(self, now: float, *, succeeded: bool) -> None:
        """A resize is over, whoever asked for it."""
        self._resized_s = now if succeeded else now + self._settings.shrink_after_s

    def decide(self, now: float) -> Reassign | Resize | None:
        if now - self._decided_s < _INTERVAL_S or not (ready := self._core.members.ready()):
            return None
        settings = self._settings
        for request in self._core.requests.values():
            if request.serial > self._serial and not request.rank.offline:
                self._serial = request.serial
                output = self._lengths.expected(request.record.sampling.max_tokens)
                self._arrivals.add(*work_s(request, ready, output, settings.gap_ms / 1000))
        self._arrivals.seconds, self._decided_s = now - self._decided_s, now
        self._history.add(self._arrivals)
        self._arrivals, total = Arrivals(), self._history.total
        prefill = [w for w in ready if w.is_prefill]
        decode = [w for w in ready if not w.is_prefill]
        least = int(isinstance(self._core.policy, Always))
        if total.requests:
            excess = total.prefill_share * len(ready) - len(prefill)
            role, givers = (Role.PREFILL, decode) if excess > 0 else (Role.DECODE, prefill)
            if abs(excess) > 0.6 + total.share_error * len(ready) and len(givers) > least:
                giver = min(givers, key=lambda w: Forecast(w).backlog_s())
                return Reassign(giver.id, role, f"prompts are {total.prefill_share:.0%} of the work")
        count, quiet_s = len(self._core.members.by_id), now - self._resized_s
        reason = f"the load needs {total.workers:.1f} workers"
        if quiet_s > settings.grow_after_s and total.workers > 0.8 * count < 0.8 * (
            settings.max_workers or 0
        ):
            return Resize(Role.PREFILL if total.prefill_share > 0.5 else Role.DECODE, 1, reason)
        can_shrink = len(ready) > max(settings.min_workers or count, 2 * least)
        if quiet_s > settings.shrink_after_s and can_shrink and total.workers < 0.5 * (len(ready) - 1):
            return Resize(Role.PREFILL if len(prefill) > len(decode) else Role.DECODE, -1, reason)
        return None
