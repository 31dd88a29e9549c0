"""The router and the workers as Ray actors.

The supervisor calls `load` and then `run`. An actor that Ray has restarted calls `run` on itself, so
recovery does not depend on the supervisor. Each imports only what its own process needs.
"""

import logging
import os
import signal
import time
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

import ray
from ray.exceptions import RayError

from cluster.deployment import Deployment
from cluster.errors import BatonError
from cluster.logs import configure_logging, send_stderr_to
from cluster.ports import explain_bind_error
from workers.model import ModelError
from workers.wire.keys import ClusterKeys

if TYPE_CHECKING:
    from router.server import RouterServer

ROUTER = "router"
"""The router actor's name. A worker actor's name is its id."""

_RELOAD_PAUSE_S = 2
_LOCATE_PAUSE_S = 0.1
_LOCATE_TIMEOUT_S = 5

logger = logging.getLogger("baton.cluster")


@dataclass(frozen=True, slots=True)
class Launch:
    """What Ray hands to every actor, at its first start and at each restart."""

    deployment: Deployment
    keys: ClusterKeys
    http_port: int
    log_pipe: Path
    log_level: int


class _Actor(ABC):
    def __init__(self, name: str, launch: Launch) -> None:
        self._name = name
        self._launch = launch
        self._loop: Callable[[], None] | None = None
        send_stderr_to(launch.log_pipe)
        configure_logging(name, launch.log_level)
        # Ray's handler would count SIGTERM as a planned exit, which it does not restart.
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        context = ray.get_runtime_context()
        # The property calls a deprecated one of Ray's own.
        with warnings.catch_warnings(action="ignore"):
            restarted = context.was_current_actor_reconstructed
        if restarted:
            logger.warning("Restarted as process %d.", os.getpid())
            # Until this constructor returns, Ray may fail a call as made to an unavailable actor.
            context.current_actor.run.options(max_task_retries=-1).remote()

    @abstractmethod
    def _prepare(self) -> Callable[[], None]:
        """Do everything that can fail at start-up, and return the main loop."""

    def load(self) -> str | None:
        """Return why this actor cannot start, or None."""
        try:
            self._loop = self._prepare()
        except (BatonError, ModelError) as error:
            return str(error)
        except Exception as error:
            logger.exception("Unexpected failure at start-up.")
            return repr(error)
        return None

    def run(self) -> NoReturn:
        """Ray watches the process and not the loop, so the process ends when the loop does."""
        try:
            failure = None if self._loop else self.load()
            if self._loop:
                self._loop()
                logger.error("The main loop ended. Exiting to be restarted.")
            else:
                logger.error("Cannot start, and will try again: %s", failure)
                time.sleep(_RELOAD_PAUSE_S)
        except BaseException:
            logger.exception("The main loop failed. Exiting to be restarted.")
        finally:
            os._exit(1)


class WorkerActor(_Actor):
    """`run` keeps Ray's main thread, which otherwise wakes 100 times a second to take the GIL."""

    def _prepare(self) -> Callable[[], None]:
        from workers.engine.inspection import as_on_disk
        from workers.process import WorkerProcess, WorkerSpec

        deployment = self._launch.deployment
        worker = deployment.workers[self._name]
        process = WorkerProcess(
            WorkerSpec(
                worker_id=self._name,
                role=worker.role,
                model=as_on_disk(deployment.model),
                settings=worker.settings,
                engine=deployment.engine,
                keys=self._launch.keys,
            )
        )
        return lambda: process.run(_locate_router)


class RouterActor(_Actor):
    """Needs several of Ray's threads: it answers calls while `run` and `shut_down` block."""

    THREADS = 4

    _server: "RouterServer | None" = None

    def _prepare(self) -> Callable[[], None]:
        from router.server import RouterServer, RouterSpec

        deployment, settings = self._launch.deployment, self._launch.deployment.settings
        spec = RouterSpec(
            model=deployment.model,
            model_name=deployment.model_name,
            context_tokens=deployment.context_tokens,
            router=settings.router,
            gateway=settings.gateway,
            keys=self._launch.keys,
            http_host=settings.host,
            http_port=self._launch.http_port,
        )
        try:
            self._server = RouterServer(spec, _restart_worker)
        except OSError as error:
            raise BatonError(explain_bind_error(spec.http_host, spec.http_port, error)) from None
        return self._server.run

    def endpoint(self) -> str | None:
        return self._server.endpoint if self._server else None

    def roll_call(self) -> tuple[set[str], dict[str, str]]:
        """The workers that are ready, and those that were turned away with the reasons."""
        if not self._server:
            return set(), {}
        ready = {worker.id for worker in self._server.status().workers if worker.state == "ready"}
        return ready, self._server.refusals()

    def shut_down(self, grace_s: float) -> None:
        if self._server:
            self._server.shut_down(grace_s)


def _locate_router() -> str:
    while True:
        # ValueError: no actor has that name yet.
        with suppress(RayError, ValueError):
            endpoint: object = ray.get(ray.get_actor(ROUTER).endpoint.remote(), timeout=_LOCATE_TIMEOUT_S)
            if isinstance(endpoint, str):
                return endpoint
        time.sleep(_LOCATE_PAUSE_S)


def _restart_worker(worker_id: str) -> None:
    logger.warning("%s has been silent for too long. Restarting it.", worker_id)
    try:
        ray.kill(ray.get_actor(worker_id), no_restart=False)
    except (RayError, ValueError) as error:
        logger.error("Cannot restart %s: %s", worker_id, error)
