"""A first guess at an engine's step costs. Running it also faults the weights in before any request."""

import time

from workers.engine.interface import Chunk, Engine
from workers.scheduling.costs import StepCosts

_FEW_TOKENS = 8
_TILED_PARITY_CELLS = 2500
_SHORT_PARITY_CELLS = 600
"""The contexts at which attention costs as much as the rest of a token, for a small model on a CPU."""


def calibrate(engine: Engine) -> StepCosts:
    def time_chunk(length: int) -> float:
        started_s = time.perf_counter()
        engine.forward([Chunk(0, 0, [0] * length, is_prompt=True, wants_logits=True)])
        elapsed_s = time.perf_counter() - started_s
        engine.trim(0, 0)
        return elapsed_s

    tile = engine.layout.tile_tokens
    # The best of several, because the other workers of a machine are starting too.
    one_s, few_s = (min(time_chunk(length) for _ in range(3)) for length in (1, _FEW_TOKENS))
    short_token_s = max((few_s - one_s) / (_FEW_TOKENS - 1), few_s / 100)
    tiled_token_s = min(time_chunk(tile) / tile, few_s / _FEW_TOKENS)
    decode_token_s = min(1.3 * short_token_s, 0.8 * one_s)
    return StepCosts(
        base_s=one_s - decode_token_s,
        decode_token_s=decode_token_s,
        short_token_s=short_token_s,
        attention_s=tiled_token_s / _SHORT_PARITY_CELLS,
        tiled_token_s=tiled_token_s,
        tiled_attention_s=tiled_token_s / _TILED_PARITY_CELLS,
        tile_tokens=tile,
    )
