"""Fields of OpenAI, vLLM and llama-server that would change the answer and that Baton does not honour.

Each is listed with the values, besides null, that ask for what Baton does anyway. To honour a field,
take it out of here and declare it in `schema`.
"""

import json
from collections.abc import Iterator, Mapping

from router.gateway.errors import unsupported

NeutralValues = Mapping[str, tuple[object, ...]]

_BOTH: NeutralValues = {
    "best_of": (1,),
    "use_beam_search": (False,),
    "length_penalty": (1,),
    "prompt_logprobs": (),
    "suffix": ("",),
    "guided_grammar": (),
    "guided_whitespace_pattern": (),
    "grammar": ("",),
    "json_schema": (),
    "n_predict": (-1,),
    "repeat_penalty": (1,),
    "allowed_token_ids": (),
    "bad_words": ([],),
    "logits_processors": ([],),
    "include_stop_str_in_output": (False,),
    "skip_special_tokens": (True,),
    "truncate_prompt_tokens": (),
    "prompt_embeds": (),
    "return_token_ids": (False,),
}

COMPLETION: NeutralValues = {**_BOTH, "top_logprobs": (0,)}

TEMPLATE: NeutralValues = {"documents": ([],), "chat_template": (), "continue_final_message": (False,)}

CHAT: NeutralValues = {
    **_BOTH,
    **TEMPLATE,
    "echo": (False,),
    "functions": ([],),
    "function_call": ("none", "auto"),
    "modalities": (["text"],),
    "audio": (),
    "prediction": (),
    "verbosity": ("medium",),
    "web_search_options": (),
    "store": (False,),
    "add_special_tokens": (False,),
}

STRUCTURED_OUTPUTS: NeutralValues = {"grammar": (), "structural_tag": (), "whitespace_pattern": ()}

_MESSAGE: NeutralValues = {"function_call": (), "audio": ()}


def refuse_unsupported(fields: Mapping[str, object], table: NeutralValues, path: str = "") -> None:
    for name, neutral_values in table.items():
        value = fields.get(name)
        if value is not None and not any(_same(value, neutral) for neutral in neutral_values):
            others = "".join(f", or send {json.dumps(neutral)}" for neutral in neutral_values)
            raise unsupported(path + name, f"not supported. Leave it out{others}.")


def refuse_unsupported_messages(messages: object) -> None:
    """Runs before validation, which would call these merely invalid. Wrong shapes are left to it."""
    for index, message in _objects_in(messages):
        path = f"messages[{index}]."
        refuse_unsupported(message, _MESSAGE, path)
        if message.get("role") == "function":
            raise unsupported(path + "role", "the role 'function' is not supported. Use 'tool'.")
        for part_index, part in _objects_in(message.get("content")):
            if part.get("type") not in ("text", "refusal", None):
                raise unsupported(
                    f"{path}content[{part_index}].type",
                    "only text parts are supported, not images, audio or files.",
                )


def _objects_in(items: object) -> Iterator[tuple[int, dict[str, object]]]:
    if isinstance(items, list):
        yield from ((index, item) for index, item in enumerate(items) if isinstance(item, dict))


def _same(value: object, neutral: object) -> bool:
    # Python has 0 == False, and JSON does not.
    return value == neutral and isinstance(value, bool) == isinstance(neutral, bool)
