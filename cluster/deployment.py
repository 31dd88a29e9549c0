"""Turns settings and a model into the workers to start."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass

from cluster.errors import SettingsError
from cluster.settings.schema import PoolSettings, Settings
from workers.model import ModelInfo
from workers.scheduling.capacity import check_settings
from workers.settings import EngineSettings, Role, WorkerSettings

DETERMINISTIC_SLOTS = 8
"""Private slots divide the pool between them, so the usual number would leave each a short context."""

logger = logging.getLogger("baton.cluster")


@dataclass(frozen=True, slots=True)
class PlannedWorker:
    role: Role
    settings: WorkerSettings
    demand: Mapping[str, float]
    """Ray resources."""


@dataclass(frozen=True, slots=True)
class Deployment:
    settings: Settings
    model: ModelInfo
    model_name: str
    context_tokens: int
    workers: Mapping[str, PlannedWorker]
    """By worker id."""
    chat_template: str | None
    """The text of the file that the settings name."""

    @property
    def engine(self) -> EngineSettings:
        return self.settings.engine.model_copy(update={"context_tokens": self.context_tokens})


def plan_deployment(
    settings: Settings, model: ModelInfo, model_name: str, chat_template: str | None = None
) -> Deployment:
    pools = _make_slots_private(settings.pools) if settings.engine.deterministic else settings.pools
    context_tokens = _context_tokens(settings.engine, pools, model)
    workers: dict[str, PlannedWorker] = {}
    for role, pool in pools.items():
        worker = WorkerSettings(**{name: getattr(pool, name) for name in WorkerSettings.model_fields})
        try:
            check_settings(worker, context_tokens)
        except ValueError as error:
            raise SettingsError(f"{role}: {error}") from None
        planned = PlannedWorker(role, worker, pool.demand)
        workers |= {f"{role}-{index}": planned for index in range(pool.replicas)}
    return Deployment(settings, model, model_name, context_tokens, workers, chat_template)


def share_cores(workers: Mapping[str, PlannedWorker], cores: int, address: str) -> dict[str, int]:
    """The threads of each of one node's workers."""
    claims = {worker_id: worker.settings.threads for worker_id, worker in workers.items()}
    spare = cores - sum(claim for claim in claims.values() if claim)
    sharers = sum(not claim for claim in claims.values())
    threads = {worker_id: claim or max(1, spare // sharers) for worker_id, claim in claims.items()}
    if (total := sum(threads.values())) > cores:
        logger.warning(
            "The workers on %s run %d threads on %d usable core(s) and will slow each other down.",
            address,
            total,
            cores,
        )
    return threads


def _make_slots_private(pools: Mapping[Role, PoolSettings]) -> dict[Role, PoolSettings]:
    slots = {
        role: pool.slots if "slots" in pool.model_fields_set else DETERMINISTIC_SLOTS
        for role, pool in pools.items()
    }
    if len(set(slots.values())) > 1:
        raise SettingsError(
            "engine.deterministic needs the same number of slots in both roles, but "
            f"prefill.slots is {slots[Role.PREFILL]} and decode.slots is {slots[Role.DECODE]}."
        )
    return {role: pool.model_copy(update={"slots": slots[role]}) for role, pool in pools.items()}


def _context_tokens(engine: EngineSettings, pools: Mapping[Role, PoolSettings], model: ModelInfo) -> int:
    limits = {"the model's context": model.context_tokens}
    for role, pool in pools.items():
        if engine.deterministic:
            limits[f"{role}.kv_tokens / {role}.slots under engine.deterministic"] = (
                pool.kv_tokens // pool.slots
            )
        else:
            limits[f"{role}.kv_tokens"] = pool.kv_tokens
    tightest, limit = min(limits.items(), key=lambda item: item[1])
    if limit < 2:
        raise SettingsError(f"No request fits: {tightest} is {limit}.")
    if engine.context_tokens is not None and engine.context_tokens > limit:
        raise SettingsError(
            f"engine.context_tokens is {engine.context_tokens}, but {tightest} is only {limit}."
        )
    return engine.context_tokens or limit
