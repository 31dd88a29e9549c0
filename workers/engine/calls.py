"""How a step's chunks are divided among calls to llama.cpp, which picks its kernels per call."""

from collections.abc import Iterator, Sequence

from workers.engine.interface import Chunk

TILE_TOKENS = 64
"""The CPU's tiled attention kernel runs only for calls of at least this many tokens."""


def one_call(chunks: Sequence[Chunk]) -> Iterator[list[Chunk]]:
    """For a GPU, where a call's fixed cost outweighs the cells that its tokens walk in vain."""
    yield list(chunks)


def fast_calls(chunks: Sequence[Chunk]) -> Iterator[list[Chunk]]:
    """Give each long chunk its own call, and let the short ones share.

    In a call of unequal chunks every token walks the cells of all its sequences. The per-token kernel skips
    foreign cells cheaply, but the tiled kernel computes them.
    """
    yield from _below_tile([chunk for chunk in chunks if len(chunk.tokens) < TILE_TOKENS])
    yield from ([chunk] for chunk in chunks if len(chunk.tokens) >= TILE_TOKENS)


def ordered_calls(chunks: Sequence[Chunk]) -> Iterator[list[Chunk]]:
    """For recurrent layers, which split a call wherever sequence ids are not consecutive."""
    return fast_calls(sorted(chunks, key=lambda chunk: chunk.sequence_id))


def exact_calls(chunks: Sequence[Chunk]) -> Iterator[list[Chunk]]:
    """Keep each token on one kernel, whatever else runs and however its sequence was cut into steps.

    A prompt goes in position-aligned tiles, one sequence a call. Output stays below the tile size.
    """
    decoding = [chunk for chunk in chunks if not chunk.is_prompt and len(chunk.tokens) == 1]
    # A private cache splits a call wherever sequence ids are not consecutive.
    yield from _below_tile(sorted(decoding, key=lambda chunk: chunk.sequence_id))
    for chunk in chunks:
        if chunk.is_prompt:
            yield from _pieces(chunk, TILE_TOKENS)
        elif len(chunk.tokens) > 1:
            yield from _pieces(chunk, TILE_TOKENS - 1)


def scoring_calls(chunk: Chunk) -> Iterator[list[Chunk]]:
    """A row of logits is as large as the vocabulary, so a call that gives one for each token is short."""
    for (piece,) in _pieces(chunk, TILE_TOKENS):
        yield [piece._replace(wants_logits=True, drafts=len(piece.tokens) - 1)]


def _below_tile(chunks: list[Chunk]) -> Iterator[list[Chunk]]:
    call: list[Chunk] = []
    tokens = 0
    for chunk in chunks:
        if tokens + len(chunk.tokens) >= TILE_TOKENS:
            yield call
            call, tokens = [], 0
        call.append(chunk)
        tokens += len(chunk.tokens)
    if call:
        yield call


def _pieces(chunk: Chunk, size: int) -> Iterator[list[Chunk]]:
    for offset in range(0, len(chunk.tokens), size):
        is_last = offset + size >= len(chunk.tokens)
        yield [
            chunk._replace(
                start=chunk.start + offset,
                tokens=chunk.tokens[offset : offset + size],
                wants_logits=chunk.wants_logits and is_last,
            )
        ]
