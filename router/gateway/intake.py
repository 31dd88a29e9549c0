"""From a request's body to a `Record` that the engine can trust. No I/O, and safe on any thread."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from router.gateway.body import parse_object
from router.gateway.errors import ApiError, invalid, unknown_model, unsupported
from router.gateway.schema import ChatBody, CompletionBody, GenerationBody, Message, StreamOptions
from router.gateway.settings import GatewaySettings
from router.gateway.template import ChatTemplate
from router.gateway.vocabulary import Vocabulary
from workers.request import Record, Sampling, Urgency

COMPLETION_DEFAULT_TOKENS = 16
JSON_VALUES_BEYOND_PROMPT = 100_000
_PRIORITIES = {"high": -1, "normal": 0, "low": 1}
_GREEDY_BELOW = 1e-5
"""Dividing logits by a smaller temperature could overflow, and would pick the same token."""
_CONTROL_TOKEN_CHARS = 64
"""More than any control token's spelling, which `token_bytes` does not show."""


@dataclass(frozen=True, slots=True)
class Generation:
    """A valid request: the router's part, and how to answer it."""

    record: Record
    stops: tuple[str, ...]
    stream: StreamOptions | None


class Intake:
    """Both entry points raise `ApiError` for a request that cannot be served."""

    def __init__(
        self, vocabulary: Vocabulary, model_name: str, context_tokens: int, settings: GatewaySettings
    ) -> None:
        self._vocabulary = vocabulary
        self._vocabulary_size = len(vocabulary.token_bytes)
        self._template = ChatTemplate(vocabulary.chat_template, vocabulary.bos_text, vocabulary.eos_text)
        self._model_name = model_name
        self._context_tokens = context_tokens
        self._max_prompt_chars = context_tokens * max(_CONTROL_TOKEN_CHARS, *map(len, vocabulary.token_bytes))
        self._settings = settings

    def chat(self, data: bytes) -> Generation:
        fields = self._fields(data)
        messages, limit = fields.get("messages"), self._settings.max_messages
        if isinstance(messages, list) and len(messages) > limit:
            raise invalid("messages", f"more than {limit} of them (gateway.max_messages).", "limit_exceeded")
        body = ChatBody.parse(fields)
        self._check_model(body)
        text = self._template.render([_turn(message, index) for index, message in enumerate(body.messages)])
        return self._generation("chatcmpl", body, self._prompt(text, "messages"), self._context_tokens)

    def completion(self, data: bytes) -> Generation:
        body = CompletionBody.parse(self._fields(data))
        self._check_model(body)
        prompt, *others = body.prompts()
        if others:
            raise unsupported("prompt", "several prompts in one request are not supported.")
        return self._generation("cmpl", body, self._prompt(prompt, "prompt"), COMPLETION_DEFAULT_TOKENS)

    def _fields(self, data: bytes) -> dict[str, Any]:
        return parse_object(
            data, self._settings.max_json_depth, self._context_tokens + JSON_VALUES_BEYOND_PROMPT
        )

    def _check_model(self, body: GenerationBody) -> None:
        if body.model not in ("", self._model_name):
            raise unknown_model(body.model, self._model_name)

    def _prompt(self, prompt: str | list[int], param: str) -> Sequence[int]:
        if isinstance(prompt, str):
            if len(prompt) > self._max_prompt_chars:
                raise self._too_long(param, f"the prompt has {len(prompt)} characters")
            # An empty text would still get a BOS token.
            prompt = self._vocabulary.tokenize(prompt) if prompt else []
        if not prompt:
            raise invalid(param, "the prompt is empty.")
        if len(prompt) >= self._context_tokens:
            raise self._too_long(
                param, f"the prompt has {len(prompt)} tokens and leaves no room for an answer"
            )
        if max(prompt) >= self._vocabulary_size:
            raise self._not_a_token(param)
        return prompt

    def _generation(
        self, id_prefix: str, body: GenerationBody, prompt: Sequence[int], default_tokens: int
    ) -> Generation:
        record = Record(
            request_id=f"{id_prefix}-{secrets.token_hex(12)}",
            prompt=tuple(prompt),
            sampling=self._sampling(body, self._max_tokens(body, len(prompt), default_tokens)),
            urgency=_urgency(body),
            cache_salt=body.cache_salt,
        )
        return Generation(record, self._stops(body), body.stream_options if body.stream else None)

    def _max_tokens(self, body: GenerationBody, prompt_tokens: int, default_tokens: int) -> int:
        room = self._context_tokens - prompt_tokens
        asked = body.max_completion_tokens or body.max_tokens
        if asked is not None and asked > room:
            param = "max_completion_tokens" if body.max_completion_tokens else "max_tokens"
            raise self._too_long(
                param, f"the prompt has {prompt_tokens} tokens and leaves room for {room} more"
            )
        max_tokens = asked or min(default_tokens, room)
        if body.min_tokens > max_tokens:
            raise invalid("min_tokens", f"more than the {max_tokens} tokens that the answer may have.")
        return max_tokens

    def _sampling(self, body: GenerationBody, max_tokens: int) -> Sampling:
        greedy = body.temperature < _GREEDY_BELOW or body.top_p == 0
        return Sampling(
            max_tokens=max_tokens,
            seed=secrets.randbits(64) if body.seed is None else body.seed % 2**64,
            temperature=0.0 if greedy else float(body.temperature),
            top_p=float(body.top_p or 1),
            top_k=body.top_k if 0 < body.top_k < self._vocabulary_size else 0,
            min_p=float(body.min_p),
            presence_penalty=float(body.presence_penalty),
            frequency_penalty=float(body.frequency_penalty),
            repetition_penalty=float(body.repetition_penalty),
            logit_bias=self._logit_bias(body),
            min_tokens=body.min_tokens,
            ignore_eos=body.ignore_eos,
        )

    def _logit_bias(self, body: GenerationBody) -> tuple[tuple[int, float], ...]:
        biases = {}
        for key, bias in body.logit_bias.items():
            if not (
                key.isascii() and key.isdecimal() and len(key) <= 10 and int(key) < self._vocabulary_size
            ):
                raise self._not_a_token("logit_bias")
            biases[int(key)] = bias
        return tuple(biases.items())

    def _stops(self, body: GenerationBody) -> tuple[str, ...]:
        stops = [body.stop] if isinstance(body.stop, str) else body.stop
        max_count, max_chars = self._settings.max_stop_strings, self._settings.max_stop_chars
        if len(stops) > max_count:
            raise invalid(
                "stop", f"more than {max_count} strings (gateway.max_stop_strings).", "limit_exceeded"
            )
        if any(len(stop) > max_chars for stop in stops):
            raise invalid(
                "stop", f"longer than {max_chars} characters (gateway.max_stop_chars).", "limit_exceeded"
            )
        return tuple(stop for stop in stops if stop)

    def _not_a_token(self, param: str) -> ApiError:
        return invalid(param, f"token ids must be integers from 0 to {self._vocabulary_size - 1}.")

    def _too_long(self, param: str, problem: str) -> ApiError:
        # Client libraries look for the words "maximum context length".
        limit = (
            f"The maximum context length is {self._context_tokens} tokens for prompt and answer together: "
            "the smallest of the model's context, engine.context_tokens and the workers' KV pools."
        )
        return invalid(param, f"{problem}. {limit}", "context_length_exceeded")


def _turn(message: Message, index: int) -> dict[str, str]:
    content = message.content
    if content is None and message.role != "assistant":
        raise invalid(f"messages[{index}].content", "only an assistant's message may go without content.")
    turn = {
        "role": "system" if message.role == "developer" else message.role,
        "content": "\n".join(part.text for part in content) if isinstance(content, list) else content or "",
    }
    if message.name is not None:
        turn["name"] = message.name
    return turn


def _urgency(body: GenerationBody) -> Urgency:
    priority = body.priority
    if priority is None:
        priority = "high" if body.service_tier == "priority" else "normal"
    return Urgency(
        priority=_PRIORITIES[priority] if isinstance(priority, str) else priority,
        offline=body.service_tier == "flex" if body.offline is None else body.offline,
        slo_s=None if body.slo_ms is None else body.slo_ms / 1000,
    )
