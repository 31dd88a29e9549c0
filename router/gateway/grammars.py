"""From what a request demands of its answer to a grammar for llguidance."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from llguidance import LLMatcher, LLTokenizer

from router.gateway.errors import invalid
from router.gateway.parsing import hermes

Schema = Mapping[str, Any]

_OPTIONS = {
    # No blank is left to the model's choice, so a weak one cannot spend its tokens on them.
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
    # Pydantic writes tagged unions so. Their branches cannot overlap, but llguidance does not see that.
    "coerce_one_of": True,
}
_ADDS_PROPERTIES = {"$ref", "allOf", "anyOf", "oneOf"}
_LONGEST_REASON = 300


@dataclass(frozen=True, slots=True)
class Grammar:
    text: str
    param: str
    """The field that it came from."""

    def check(self) -> None:
        """Raise `ApiError` if it does not compile. Slow for a large one, and releases the GIL."""
        matcher = LLMatcher(_bytes_tokenizer(), self.text, log_level=0)
        # An object with too many optional properties fails only once it is opened.
        matcher.try_consume_tokens(list(b'{"'))
        matcher.compute_bitmask()
        if matcher.is_error():
            reason = re.sub(r"^at \d+\(\d+\): ", "", matcher.get_error().partition("\n")[0])
            raise invalid(self.param, f"it cannot be enforced. {reason[:_LONGEST_REASON]}", "invalid_schema")


@cache
def _bytes_tokenizer() -> LLTokenizer:
    return LLTokenizer("byte")


def json_rule(schema: Schema) -> str:
    return f"%json {json.dumps({**schema, 'x-guidance': _OPTIONS})}"


def for_schema(schema: Schema, param: str) -> Grammar:
    return Grammar(f"start: {json_rule(schema)}", param)


def for_regex(pattern: str, param: str) -> Grammar:
    return Grammar(LLMatcher.grammar_from_regex(pattern), param)


def for_choice(choices: Sequence[str], param: str) -> Grammar:
    return Grammar(f"start: {' | '.join(map(_literal, choices))}", param)


def for_calls(parameters: Mapping[str, Schema | None], *, parallel: bool) -> Grammar:
    """Calls of these functions, one to a line."""
    return Grammar("\n".join([f"start: {_repeated('call', parallel)}", *_call_rules(parameters)]), "tools")


def for_calls_or_schema(
    parameters: Mapping[str, Schema | None], schema: Schema, *, parallel: bool
) -> Grammar:
    """Here the calls have markers, which tell them from the answer."""
    opening, closing = _literal(f"{hermes.OPEN}\n"), _literal(f"\n{hermes.CLOSE}")
    rules = [
        f"start: answer | {_repeated('marked', parallel)}",
        f"answer: {json_rule(schema)}",
        f"marked: {opening} call {closing}",
    ]
    return Grammar("\n".join([*rules, *_call_rules(parameters)]), "response_format")


def _call_rules(parameters: Mapping[str, Schema | None]) -> list[str]:
    """Each schema is a document of its own, so that its references keep their meaning."""
    rules = [f"call: {' | '.join(f'call{index}' for index in range(len(parameters)))}"]
    for index, (name, schema) in enumerate(parameters.items()):
        head = _literal(f'{{"name": "{name}", "arguments": ')
        rules.append(f'call{index}: {head} arguments{index} "}}"')
        rules.append(f"arguments{index}: {json_rule(_arguments(schema or {'properties': {}}))}")
    return rules


def _arguments(schema: Schema) -> Schema:
    """A function takes only the arguments that it names, unless its schema says otherwise."""
    is_closed = "properties" in schema and not _ADDS_PROPERTIES & schema.keys()
    return {"additionalProperties": not is_closed, **schema, "type": "object"}


def _repeated(rule: str, parallel: bool) -> str:
    return f'{rule} ("\\n" {rule})*' if parallel else rule


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
