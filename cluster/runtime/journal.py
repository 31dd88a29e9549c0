"""The scaling that is under way, kept in Ray for a router that restarts in the middle of it."""

import pickle
from dataclasses import dataclass

import ray
from ray.experimental import internal_kv

from router.backend import Scaling

_KEY = "scaling"


@dataclass(frozen=True, slots=True)
class Entry:
    scaling: Scaling
    undo: list[str]
    """The workers that are being added. Once they serve there are none, and the way leads forward."""


def write(scaling: Scaling, undo: list[str]) -> None:
    internal_kv._internal_kv_put(_KEY, pickle.dumps(Entry(scaling, undo)), namespace=_namespace())


def read() -> Entry | None:
    data = internal_kv._internal_kv_get(_KEY, namespace=_namespace())
    entry: Entry | None = pickle.loads(data) if data else None
    return entry


def clear() -> None:
    internal_kv._internal_kv_del(_KEY, namespace=_namespace())


def _namespace() -> str:
    namespace: str = ray.get_runtime_context().namespace
    return namespace
