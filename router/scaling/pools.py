"""From the workers that are to serve in each role to those that are launched in each pool. No I/O."""

from router.scaling.size import Size, pool_of
from workers.settings import Role


def pools_for(launched: Size, serving: Size) -> Size:
    """Adds or removes, never both, and leaves the fewest workers outside their own pool's role."""
    size = launched
    while (missing := serving.total - size.total) != 0:
        step = 1 if missing > 0 else -1
        gaps = {role: step * (serving.of(role) - size.of(role)) for role in Role}
        size = size.plus(max(gaps, key=gaps.__getitem__), step)
    return size


def roles_for(launched: Size, serving: Size) -> dict[str, Role]:
    """By worker id. The last workers of a pool that is too large serve in the other role."""
    at_home = set(serving.ids())
    away = Role.PREFILL if serving.prefill > launched.prefill else Role.DECODE
    return {worker_id: pool_of(worker_id) if worker_id in at_home else away for worker_id in launched.ids()}
