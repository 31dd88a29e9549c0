"""How long a step takes on one worker, learned from the steps that it has run."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

_SMOOTHING = 0.2
_LARGEST_SURPRISE = 2.0
"""One stalled step must not distort the average."""


@dataclass(frozen=True, slots=True)
class StepCosts:
    """A linear model. Attention costs are per token and cell of its context."""

    base_s: float
    decode_token_s: float
    short_token_s: float
    """In a prompt chunk shorter than a tile."""
    attention_s: float
    tiled_token_s: float
    tiled_attention_s: float
    tile_tokens: int

    def decode_s(self, streams: int, cells: int) -> float:
        """One token for each stream. `cells` is the sum of their contexts."""
        return streams * self.decode_token_s + cells * self.attention_s

    def short_s(self, start: int, count: int) -> float:
        return count * (self.short_token_s + (start + count / 2) * self.attention_s)

    def tiled_s(self, start: int, count: int) -> float:
        return count * (self.tiled_token_s + (start + count / 2) * self.tiled_attention_s)

    def chunk_s(self, start: int, count: int) -> float:
        return self.short_s(start, count) if count < self.tile_tokens else self.tiled_s(start, count)

    def affordable(self, start: int, limit: int, budget_s: float) -> int:
        """The longest chunk of at most `limit` tokens that fits the budget."""
        tiled = min(limit, int(budget_s / (self.tiled_s(start, limit) / limit)))
        if tiled >= self.tile_tokens:
            return tiled
        short = int(budget_s / self.short_s(start, 1))
        return max(0, min(short, limit, self.tile_tokens - 1))

    def step_s(self, shape: "StepShape") -> float:
        return sum(self._terms(shape))

    def updated(self, shape: "StepShape", measured_s: float) -> Self:
        """A moving average: each term takes the part of the error that its share of the step explains."""
        a, b, c, d, e, f = self._terms(shape)
        predicted_s = a + b + c + d + e + f
        ratio = min(max(measured_s / predicted_s, 1 / _LARGEST_SURPRISE), _LARGEST_SURPRISE)
        gain = (ratio - 1) * _SMOOTHING * predicted_s / (a * a + b * b + c * c + d * d + e * e + f * f)
        return type(self)(
            self.base_s * (1 + gain * a),
            self.decode_token_s * (1 + gain * b),
            self.short_token_s * (1 + gain * c),
            self.attention_s * (1 + gain * d),
            self.tiled_token_s * (1 + gain * e),
            self.tiled_attention_s * (1 + gain * f),
            self.tile_tokens,
        )

    def _terms(self, shape: "StepShape") -> tuple[float, float, float, float, float, float]:
        return (
            self.base_s,
            self.decode_token_s * shape.decoded,
            self.short_token_s * shape.short,
            self.attention_s * shape.attended,
            self.tiled_token_s * shape.tiled,
            self.tiled_attention_s * shape.tiled_attended,
        )


@dataclass(slots=True)
class StepShape:
    """How much of each kind of work a step holds."""

    decoded: int = 0
    short: int = 0
    attended: float = 0
    tiled: int = 0
    tiled_attended: float = 0
    short_attended: float = 0
    """The part of `attended` that is not the streams'."""

    @property
    def tokens(self) -> int:
        return self.decoded + self.short + self.tiled

    @classmethod
    def of(cls, chunks: Iterable[tuple[int, int]], tile_tokens: int) -> Self:
        """From each chunk's start and length."""
        shape = cls()
        for start, count in chunks:
            attended = count * (start + count / 2)
            if count >= tile_tokens:
                shape.tiled += count
                shape.tiled_attended += attended
            else:
                shape.attended += attended
                if count == 1:
                    shape.decoded += 1
                else:
                    shape.short += count
                    shape.short_attended += attended
        return shape
