"""Layers the sources of settings: file, variables, `--set`, flags. Later ones win."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, get_origin

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from cluster.errors import SettingsError
from cluster.settings.assignment import Assignment, Value, check_key
from cluster.settings.config_file import read_config_file
from cluster.settings.schema import FIELDS, Settings
from cluster.settings.variables import read_variables

_FLAG_KEYS = {"prefill": "prefill.replicas", "decode": "decode.replicas"}


def load_settings(
    config: Path | None = None, overrides: Sequence[str] = (), flags: Mapping[str, object] | None = None
) -> Settings:
    """`overrides` are `KEY=VALUE`. `flags` are by name, without dashes, and None where not given."""
    assignments = [
        *(read_config_file(config) if config else []),
        *map(_read_null, read_variables()),
        *map(_read_null, map(_parse_override, overrides)),
        *(
            Assignment(_FLAG_KEYS.get(name, name), str(value), f"--{name}")
            for name, value in (flags or {}).items()
            if value is not None
        ),
    ]
    winners = {assignment.key: assignment for assignment in assignments}
    tree: dict[str, Any] = {}
    for key, assignment in winners.items():
        section, _, name = key.rpartition(".")
        (tree.setdefault(section, {}) if section else tree)[name] = _read_list(assignment)
    try:
        return Settings(**tree)
    except ValidationError as error:
        raise SettingsError("\n".join(_explain(fault, winners) for fault in error.errors())) from None


def _parse_override(text: str) -> Assignment:
    key, equals, value = text.partition("=")
    if not equals:
        raise SettingsError(f"--set takes KEY=VALUE, such as decode.slots=16, and got {text!r}.")
    check_key(key.strip(), "--set")
    return Assignment(key.strip(), value.strip(), "--set")


def _read_null(assignment: Assignment) -> Assignment:
    return Assignment(assignment.key, None, assignment.origin) if assignment.value == "null" else assignment


def _read_list(assignment: Assignment) -> Value:
    """Where a list is due, text is a JSON array or comma-separated items."""
    text = assignment.value
    if not isinstance(text, str) or get_origin(FIELDS[assignment.key].annotation) is not tuple:
        return text
    if not text.startswith("["):
        return [item.strip() for item in text.split(",")]
    try:
        items: list[str] = json.loads(text)
    except ValueError:
        raise SettingsError(
            f'{assignment.origin}: {assignment.key} takes a list, written as a,b or as ["a", "b"].'
        ) from None
    return items


def _explain(fault: ErrorDetails, winners: Mapping[str, Assignment]) -> str:
    message = fault["msg"].removeprefix("Value error, ").rstrip(".")
    key = ".".join(part for part in fault["loc"] if isinstance(part, str))
    if key not in winners:
        return f"{message}."
    assignment = winners[key]
    if "SecretStr" in repr(FIELDS[key].annotation):
        found = ""
    else:
        found = ", but it is empty" if assignment.value in (None, "") else f", not {assignment.value!r}"
    return f"{assignment.origin}: {key}: {message[0].lower()}{message[1:]}{found}."
