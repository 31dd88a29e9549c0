"""Ray's key-value store, within this deployment's namespace. It outlasts every actor."""

import pickle
from typing import Any

import ray
from ray.experimental import internal_kv


def put(key: str, value: object) -> None:
    internal_kv._internal_kv_put(key, pickle.dumps(value), namespace=_namespace())


def get(key: str) -> Any:
    """None if there is no such key."""
    data = internal_kv._internal_kv_get(key, namespace=_namespace())
    return pickle.loads(data) if data else None


def delete(key: str) -> None:
    internal_kv._internal_kv_del(key, namespace=_namespace())


def _namespace() -> str:
    namespace: str = ray.get_runtime_context().namespace
    return namespace
