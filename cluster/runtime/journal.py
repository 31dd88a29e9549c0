"""The scaling that is under way, kept in Ray for a router that restarts in the middle of it."""

from dataclasses import dataclass

from cluster.runtime import store
from router.backend import Scaling

_KEY = "scaling"


@dataclass(frozen=True, slots=True)
class Entry:
    scaling: Scaling
    undo: list[str]
    """The workers that are being added. Once they serve there are none, and the way leads forward."""


def write(scaling: Scaling, undo: list[str]) -> None:
    store.put(_KEY, Entry(scaling, undo))


def read() -> Entry | None:
    entry: Entry | None = store.get(_KEY)
    return entry


def clear() -> None:
    store.delete(_KEY)
