"""Hears what the router does."""

from collections.abc import Callable

from router.backend import Ended
from router.core.core import RouterCore
from router.core.ports import Observation
from workers.wire.messages import StepTimed


class Monitor:
    def __init__(self, core: RouterCore, clock: Callable[[], float]) -> None: ...

    def token(self, wait_s: float, is_first: bool) -> None: ...

    def step(self, worker_id: str, step: StepTimed) -> None: ...

    def ended(self, ended: Ended, prompt_tokens: int) -> None: ...

    def observe(self, observation: Observation) -> None: ...
