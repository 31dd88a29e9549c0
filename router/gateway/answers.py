"""OpenAI's response objects and stream events, as text."""

import json
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from json.encoder import encode_basestring_ascii

from router.backend import Ended
from router.gateway.errors import ApiError
from router.gateway.intake import Generation
from router.gateway.schema import StreamOptions

Json = dict[str, object]
Choice = Callable[[str], Json]

_HOLE = "\0"
"""Stands for the text in a pre-rendered event. Nothing else in an event can hold this character."""


@dataclass(frozen=True, slots=True)
class Dialect:
    """Where chat and plain completions differ."""

    whole_object: str
    chunk_object: str
    whole: Choice
    first_chunk: Choice
    next_chunk: Choice
    last_chunk: Json


CHAT = Dialect(
    whole_object="chat.completion",
    chunk_object="chat.completion.chunk",
    whole=lambda text: {"message": {"role": "assistant", "content": text, "refusal": None}},
    first_chunk=lambda text: {"delta": {"role": "assistant", "content": text}},
    next_chunk=lambda text: {"delta": {"content": text}},
    last_chunk={"delta": {}},
)

COMPLETION = Dialect(
    whole_object="text_completion",
    chunk_object="text_completion",
    whole=lambda text: {"text": text},
    first_chunk=lambda text: {"text": text},
    next_chunk=lambda text: {"text": text},
    last_chunk={"text": ""},
)

# ASCII only: some clients split lines at U+2028 and its kin.
_encode = json.JSONEncoder(separators=(",", ":")).encode


def _event(data: str) -> str:
    return f"data: {data}\n\n"


def error_event(error: ApiError) -> str:
    return _event(error.json())


class Answer:
    """Writes one request's response. `tokens` is always the number of output tokens so far."""

    def __init__(self, dialect: Dialect, model_name: str, generation: Generation) -> None:
        self._dialect = dialect
        self._head = {"id": generation.record.request_id, "created": int(time.time()), "model": model_name}
        self._prompt_tokens = len(generation.record.prompt)
        options = generation.stream or StreamOptions()
        self._final_usage = options.include_usage
        self._running_usage = options.continuous_usage_stats
        self._before_text, _, self._after_text = self._open_chunk(dialect.next_chunk(_HOLE)).rpartition(
            _encode(_HOLE)
        )

    def whole(self, text: str, tokens: int, ended: Ended) -> str:
        return _encode(
            {
                **self._object(self._dialect.whole_object, self._dialect.whole(text), ended.outcome),
                "usage": self._usage(tokens, ended),
                "baton": asdict(ended.served),
            }
        )

    def first_event(self, text: str, tokens: int) -> str:
        return self._open_chunk(self._dialect.first_chunk(text)) + self._close_chunk(tokens)

    def next_event(self, text: str, tokens: int) -> str:
        """Runs for every token, so it only joins strings."""
        return (
            f"{self._before_text}{encode_basestring_ascii(text)}{self._after_text}{self._close_chunk(tokens)}"
        )

    def last_events(self, tokens: int, ended: Ended) -> str:
        chunk = self._object(self._dialect.chunk_object, self._dialect.last_chunk, ended.outcome)
        usage = self._usage(tokens, ended)
        finish = {**chunk, "baton": asdict(ended.served)}
        if self._running_usage or self._final_usage:
            finish["usage"] = usage if self._running_usage else None
        events = [_encode(finish)]
        if self._final_usage:
            events.append(_encode({**chunk, "choices": [], "usage": usage}))
        return "".join(map(_event, [*events, "[DONE]"]))

    def _object(self, kind: str, choice: Json, finish_reason: str | None) -> Json:
        choices = [{"index": 0, **choice, "logprobs": None, "finish_reason": finish_reason}]
        return {**self._head, "object": kind, "choices": choices}

    def _open_chunk(self, choice: Json) -> str:
        return "data: " + _encode(self._object(self._dialect.chunk_object, choice, None)).removesuffix("}")

    def _close_chunk(self, tokens: int) -> str:
        if self._running_usage:
            prompt = self._prompt_tokens
            counts = f'"prompt_tokens":{prompt},"completion_tokens":{tokens},"total_tokens":{prompt + tokens}'
            return f',"usage":{{{counts}}}}}\n\n'
        return ',"usage":null}\n\n' if self._final_usage else "}\n\n"

    def _usage(self, tokens: int, ended: Ended) -> Json:
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": tokens,
            "total_tokens": self._prompt_tokens + tokens,
            "prompt_tokens_details": {"cached_tokens": ended.cached_tokens},
        }
