"""A clock that runs while the calling thread does not sleep."""

import time
from pathlib import Path

_SCHEDULER_STATISTICS = Path("/proc/thread-self/schedstat")


def busy_s() -> float:
    """Waiting for a core counts, where Linux tells of it: a starved router is as late as a loaded one."""
    try:
        waited_ns = int(_SCHEDULER_STATISTICS.read_text().split()[1])
    except OSError:
        waited_ns = 0
    return time.thread_time() + waited_ns / 1e9
