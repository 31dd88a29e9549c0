"""Between text and token ids that the engine can trust."""

from collections.abc import Callable, Sequence

from router.gateway.errors import ApiError, invalid
from router.gateway.vocabulary import Vocabulary

_CONTROL_TOKEN_CHARS = 64
"""More than any control token's spelling, which `token_bytes` does not show."""


class Prompts:
    def __init__(self, vocabulary: Vocabulary, context_tokens: int) -> None:
        self.context_tokens = context_tokens
        self._vocabulary = vocabulary
        self.spelled = list(vocabulary.token_bytes)
        """By token. Unlike `token_bytes` it spells control tokens out."""
        for token, spelling in vocabulary.control_spellings.items():
            self.spelled[token] = spelling.encode()
        self._max_chars = context_tokens * max(_CONTROL_TOKEN_CHARS, *map(len, vocabulary.token_bytes))

    def tokenizer(self, *, add_special_tokens: bool) -> Callable[[str], list[int]]:
        if add_special_tokens:
            return self._vocabulary.tokenize
        return lambda text: self._vocabulary.tokenize_part(text, parse_control=True)

    def read(
        self, prompt: str | list[int], param: str, tokenize: Callable[[str], list[int]]
    ) -> tuple[int, ...]:
        if isinstance(prompt, str):
            if len(prompt) > self._max_chars:
                raise self.too_long(param, f"the prompt has {len(prompt)} characters")
            # An empty text would still get a BOS token.
            prompt = tokenize(prompt) if prompt else []
        if not prompt:
            raise invalid(param, "the prompt is empty.")
        if len(prompt) >= self.context_tokens:
            raise self.too_long(
                param, f"the prompt has {len(prompt)} tokens and leaves no room for an answer"
            )
        return self.checked(prompt, param)

    def checked(self, tokens: Sequence[int], param: str) -> tuple[int, ...]:
        if max(tokens, default=0) >= len(self.spelled):
            raise self.not_a_token(param)
        return tuple(tokens)

    def text_of(self, tokens: Sequence[int]) -> str:
        return b"".join([self.spelled[token] for token in tokens]).decode(errors="replace")

    def not_a_token(self, param: str) -> ApiError:
        return invalid(param, f"token ids must be integers from 0 to {len(self.spelled) - 1}.")

    def too_long(self, param: str, problem: str) -> ApiError:
        # Client libraries look for the words "maximum context length".
        limit = (
            f"The maximum context length is {self.context_tokens} tokens for prompt and answer together: "
            "the smallest of the model's context, engine.context_tokens and the workers' KV pools."
        )
        return invalid(param, f"{problem}. {limit}", "context_length_exceeded")
