"""Creates a deployment's actors on the Ray instance that this process is connected to."""

import logging
import time
from contextlib import suppress
from typing import Any

import ray
from ray.exceptions import RayActorError, RayError

from cluster.errors import BatonError
from cluster.runtime.actors import ROUTER, Launch, RouterActor, WorkerActor

_JOIN_TIMEOUT_S = 60
_JOIN_PAUSE_S = 0.05
_SHUT_DOWN_MARGIN_S = 5

logger = logging.getLogger("baton.cluster")


class Supervisor:
    """The actors live as long as this object does."""

    def __init__(self, launch: Launch) -> None:
        self._worker_ids = set(launch.deployment.workers)
        self._router = _create(RouterActor, ROUTER, launch, max_concurrency=RouterActor.THREADS)
        self._actors = {ROUTER: self._router}
        self._actors |= {name: _create(WorkerActor, name, launch) for name in launch.deployment.workers}

    def start(self) -> None:
        """Load all actors side by side, and return once every worker has joined the router."""
        loading = {actor.load.remote(): name for name, actor in self._actors.items()}
        while loading:
            (done,), _ = ray.wait(list(loading))
            name = loading.pop(done)
            try:
                failure = ray.get(done)
            except RayError as error:
                failure = _explain_death(error)
            if failure:
                raise BatonError(f"{name} could not start: {failure}")
            self._actors[name].run.remote()
        self._wait_for_workers()

    def shut_down(self, grace_s: float) -> None:
        """Refuse new requests, and wait for the running ones."""
        try:
            ray.get(self._router.shut_down.remote(grace_s), timeout=grace_s + _SHUT_DOWN_MARGIN_S)
        except RayError:
            logger.warning("The router did not answer. Stopping without it.")

    def _wait_for_workers(self) -> None:
        deadline = time.monotonic() + _JOIN_TIMEOUT_S
        ready: set[str] = set()
        while missing := self._worker_ids - ready:
            if (left_s := deadline - time.monotonic()) <= 0:
                names = ", ".join(sorted(missing))
                raise BatonError(f"{names} did not join the router within {_JOIN_TIMEOUT_S} s of loading.")
            time.sleep(_JOIN_PAUSE_S)
            with suppress(RayError):
                ready, refusals = ray.get(self._router.roll_call.remote(), timeout=left_s)
                for worker_id, reason in refusals.items():
                    raise BatonError(f"The router turned {worker_id} away: {reason}")


def _explain_death(error: RayError) -> str:
    if isinstance(error, RayActorError) and not error.actor_init_failed:
        return "its process died. It may have run out of memory, or crashed in llama.cpp."
    return str(error).strip().splitlines()[-1]


def _create(actor_class: type, name: str, launch: Launch, **options: Any) -> Any:
    remote_class: Any = ray.remote(actor_class)
    return remote_class.options(name=name, num_cpus=0, max_restarts=-1, **options).remote(name, launch)
