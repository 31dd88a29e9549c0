"""How long an engine's steps really take. `StepCosts` is the coarser model that a scheduler learns."""

from bisect import bisect_left
from dataclasses import dataclass

from workers.scheduling.costs import StepCosts, StepShape


@dataclass(frozen=True, slots=True)
class StepTimes:
    """Attention is per token and cell of its context, the pool's cost per token and occupied cell."""

    streams_s: tuple[tuple[int, float], ...]
    """A step's time by its number of streams, from none up. Kernels take several at once, so it bends."""
    attention_s: float
    short_token_s: float
    short_attention_s: float
    """Less than a stream's: a chunk's tokens read the same cells."""
    pool_s: float
    tiled_token_s: float
    tiled_attention_s: float
    tiled_pool_s: float
    copy_token_s: float
    """To export or to import one token's KV."""

    def step_s(self, shape: StepShape, occupied_cells: int) -> float:
        return (
            self._decode_s(shape.decoded)
            + (shape.attended - shape.short_attended) * self.attention_s
            + shape.short * self.short_token_s
            + shape.short_attended * self.short_attention_s
            + (shape.decoded + shape.short) * occupied_cells * self.pool_s
            + shape.tiled * (self.tiled_token_s + occupied_cells * self.tiled_pool_s)
            + shape.tiled_attended * self.tiled_attention_s
        )

    def as_costs(self, tile_tokens: int) -> StepCosts:
        """What a worker would believe once it has run for a while. It cannot learn a cost that is zero."""
        most, most_s = self.streams_s[-1]
        lone_s = self._decode_s(1)
        token_s = min(max((most_s - lone_s) / max(1, most - 1), lone_s / 1000), 0.9 * lone_s)
        least_s = token_s / 1000
        return StepCosts(
            lone_s - token_s,
            token_s,
            max(self.short_token_s, least_s),
            max(self.attention_s, least_s / 1000),
            max(self.tiled_token_s, least_s),
            max(self.tiled_attention_s, least_s / 1000),
            tile_tokens,
        )

    def _decode_s(self, streams: int) -> float:
        table = self.streams_s
        index = bisect_left(table, (streams,), 1, len(table) - 1)
        (fewer, fewer_s), (more, more_s) = table[index - 1], table[index]
        if streams > more:
            return more_s * streams / more
        return fewer_s + (more_s - fewer_s) * (streams - fewer) / (more - fewer)
