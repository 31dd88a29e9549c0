"""From settings to a cluster that is ready for requests."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NoReturn

from cluster.cores import usable_cores
from cluster.deployment import Deployment, plan_deployment
from cluster.errors import SettingsError
from cluster.models import model_name, pull
from cluster.ports import http_url, reserve_port
from cluster.runtime.local import local_ray
from cluster.settings.schema import Settings
from router.gateway.settings import check_exposure
from workers.engine.inspection import inspect_model
from workers.wire.keys import ClusterKeys

logger = logging.getLogger("baton.cluster")


@dataclass(frozen=True, slots=True)
class RunningCluster:
    url: str
    deployment: Deployment
    shut_down: Callable[[float], None]
    """Refuses new requests, and gives running ones this many seconds to finish."""
    wait_for_failure: Callable[[], NoReturn]
    """Raises `BatonError` once Ray itself is lost. Lost actors are restarted and do not count."""


@contextmanager
def local_cluster(settings: Settings) -> Iterator[RunningCluster]:
    """Whatever can be refused is refused before Ray starts, the quickest checks first."""
    try:
        check_exposure(settings.host, settings.gateway)
    except ValueError as error:
        raise SettingsError(str(error)) from None
    with reserve_port(settings.host, settings.port) as port:
        model = inspect_model(pull(settings.model).absolute())
        deployment = plan_deployment(settings, model, model_name(settings.model), usable_cores())
        _announce(deployment)
        with local_ray() as ray:
            # These import Ray, whose environment is in place only now.
            from cluster.runtime.actors import Launch
            from cluster.runtime.supervisor import Supervisor

            launch = Launch(
                deployment, ClusterKeys.generate(), port, ray.log_pipe, logger.getEffectiveLevel()
            )
            supervisor = Supervisor(launch)
            supervisor.start()
            url = http_url(settings.host, port)
            yield RunningCluster(url, deployment, supervisor.shut_down, ray.wait_for_failure)


def _announce(deployment: Deployment) -> None:
    logger.info("Starting %s with a context of %d tokens.", deployment.model_name, deployment.context_tokens)
    for worker_id, worker in deployment.workers.items():
        settings = worker.settings
        logger.info(
            "%s: threads: %s, slots: %d, KV: %d tokens (%.0f MiB)",
            worker_id,
            settings.threads,
            settings.slots,
            settings.kv_tokens,
            settings.kv_tokens * deployment.model.kv_bytes_per_token / 2**20,
        )
