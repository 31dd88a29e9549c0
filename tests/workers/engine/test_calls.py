from hypothesis import given
from hypothesis import strategies as st

from workers.engine.calls import TILE_TOKENS, exact_calls, fast_calls
from workers.engine.interface import Chunk

lengths = st.sampled_from([1, 1, 2, 31, 32, 63, 64, 65, 127, 128, 200])
steps = st.lists(st.tuples(lengths, st.integers(0, 3), st.booleans(), st.booleans()), min_size=1).map(
    lambda shapes: [
        Chunk(255 - index, tiles * TILE_TOKENS, range(length), is_prompt, wants_logits)
        for index, (length, tiles, is_prompt, wants_logits) in enumerate(shapes)
    ]
)


def tokens_by_sequence(chunks):
    """Each token with its position and whether its logits are wanted."""
    sequences = {}
    for sequence_id, start, tokens, _, wants_logits, *_ in chunks:
        sequences.setdefault(sequence_id, []).extend(
            (start + offset, token, wants_logits and offset == len(tokens) - 1)
            for offset, token in enumerate(tokens)
        )
    return sequences


def size(call):
    return sum(len(chunk.tokens) for chunk in call)


@given(steps, st.sampled_from([fast_calls, exact_calls]))
def test_every_token_is_computed_once_and_in_order(chunks, split):
    calls = list(split(chunks))
    assert all(calls)
    assert tokens_by_sequence(chunk for call in calls for chunk in call) == tokens_by_sequence(chunks)


@given(steps)
def test_a_fast_call_on_the_tiled_kernel_holds_one_sequence(chunks):
    assert all(len(call) == 1 or size(call) < TILE_TOKENS for call in fast_calls(chunks))


@given(steps)
def test_exact_calls_keep_prompts_in_aligned_tiles_and_output_off_the_tiled_kernel(chunks):
    for call in exact_calls(chunks):
        if any(chunk.is_prompt for chunk in call):
            assert (len(call), call[0].start % TILE_TOKENS) == (1, 0)
            assert size(call) <= TILE_TOKENS
        else:
            assert size(call) < TILE_TOKENS


def test_streams_share_calls_that_stay_below_a_tile():
    streams = [Chunk(index, 9, [1], is_prompt=False, wants_logits=True) for index in range(70)]
    for split in (fast_calls, exact_calls):
        assert [size(call) for call in split(streams)] == [63, 7]
