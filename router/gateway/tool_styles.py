"""How a model is told of tools and of earlier calls, and how its own calls are read."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from router.gateway.parsing import hermes
from router.gateway.parsing.base import Parser
from router.gateway.parsing.calls import CallReader
from router.gateway.parsing.hermes import HermesParser
from router.gateway.parsing.llama3 import Llama3Parser
from router.gateway.template import ChatTemplate

Turn = dict[str, Any]
Tool = dict[str, Any]

_INSTRUCTIONS = f"""You can call the functions below. Each line is one, with a JSON schema for its arguments.
{{tools}}
Write each call in this form. Its result then comes back to you.
{hermes.OPEN}
{{{{"name": "the function", "arguments": {{{{"an argument": "its value"}}}}}}}}
{hermes.CLOSE}"""


@dataclass(frozen=True, slots=True)
class ToolStyle:
    parser: Callable[[CallReader], Parser]
    is_native: bool
    """The template writes tools, calls and results itself. If not, `spell_out` does."""
    has_one_call_a_turn: bool = False


def detect_style(template: ChatTemplate) -> ToolStyle:
    """By what the template makes of a call. A format that no parser reads is not asked of the model."""
    properties = {"city": {"type": "string", "description": "Where."}}
    parameters = {"type": "object", "properties": properties, "required": ["city"]}
    tools = [
        {"type": "function", "function": {"name": "offered", "description": "A.", "parameters": parameters}}
    ]
    call = {
        "id": "123456789",
        "type": "function",
        "function": {"name": "called", "arguments": {"city": "Rome"}},
    }
    turns: list[Turn] = [
        {"role": "user", "content": "Hello"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "resulted", "tool_call_id": call["id"]},
    ]
    text = template.attempt(turns, tools=tools)
    if "offered" in text and "resulted" in text:
        if re.search(hermes.OPEN + r'\s*\{\s*"name": ?"called"', text):
            return ToolStyle(HermesParser, is_native=True)
        if re.search(r'<\|end_header_id\|>\s*\{"name": "called", "parameters"', text):
            return ToolStyle(Llama3Parser, is_native=True, has_one_call_a_turn=True)
    return ToolStyle(HermesParser, is_native=False)


def one_call_a_turn(turns: Sequence[Turn]) -> list[Turn]:
    """Llama 3's template refuses parallel calls."""
    return [
        {**turn, "tool_calls": [call]} if call else turn
        for turn in turns
        for call in turn.get("tool_calls", [None])
    ]


def spell_out(turns: Sequence[Turn], tools: Sequence[Tool]) -> list[Turn]:
    """The conversation in plain turns, with the tools in its first one."""
    plain: list[Turn] = []
    follows_result = False
    for turn in turns:
        if is_result := turn["role"] == "tool":
            turn = {"role": "user", "content": f"<tool_response>\n{turn['content']}\n</tool_response>"}
        elif calls := turn.get("tool_calls"):
            written = [f"{hermes.OPEN}\n{_json(call['function'])}\n{hermes.CLOSE}" for call in calls]
            turn = {"role": "assistant", "content": "\n".join(filter(None, [turn["content"], *written]))}
        # Many templates insist that users and the assistant take turns.
        if follows_result and turn["role"] == "user":
            plain[-1]["content"] += f"\n{turn['content']}"
        else:
            plain.append(dict(turn))
        follows_result = is_result
    if tools:
        # Not a system turn of its own, which some templates refuse and others put in place of their default.
        instructions = _INSTRUCTIONS.format(tools="\n".join(_json(tool["function"]) for tool in tools))
        parts = [plain[0]["content"], instructions]
        plain[0]["content"] = "\n\n".join(parts if plain[0]["role"] == "system" else reversed(parts))
    return plain


def without_system_turns(turns: Sequence[Turn]) -> list[Turn]:
    """For a template that has no such role, as Gemma 2's: the user says it first."""
    merged: list[Turn] = []
    follows_system = False
    for turn in turns:
        if is_system := turn["role"] == "system":
            turn = {**turn, "role": "user"}
        if (follows_system or is_system) and merged and merged[-1]["role"] == turn["role"]:
            merged[-1]["content"] += f"\n\n{turn['content']}"
        else:
            merged.append(dict(turn))
        follows_system = is_system
    return merged


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
