"""The request bodies. Limits that depend on the model or the settings are checked in `intake`."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Discriminator,
    Field,
    Tag,
    ValidationError,
    model_validator,
)
from pydantic_core import PydanticCustomError

from router.gateway import unsupported
from router.gateway.errors import ApiError, invalid

MAX_LOGIT_BIASES = 1024

# Tags tell pydantic which side of a union to report on. They are no part of a field's path.
_STRING, _LIST, _NUMBER = "<string>", "<list>", "<number>"


def _json_type(value: object) -> str | None:
    return {str: _STRING, list: _LIST, int: _NUMBER}.get(type(value))


def _either(expected: str) -> Discriminator:
    return Discriminator(
        _json_type, custom_error_type="type", custom_error_message=f"Input should be {expected}"
    )


def _encodable(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise PydanticCustomError("unicode", "Input holds a lone surrogate, which is not text") from None
    return text


def _allow_null(schema: dict[str, Any]) -> None:
    for name, field in schema["properties"].items():
        if name not in schema.get("required", ()) and {"type": "null"} not in field.get("anyOf", ()):
            notes = {key: field.pop(key) for key in ("title", "description", "default") if key in field}
            schema["properties"][name] = {"anyOf": [field, {"type": "null"}], **notes}


Text = Annotated[str, AfterValidator(_encodable)]
TokenIds = Annotated[list[Annotated[int, Field(ge=0)]], Field(fail_fast=True)]
Stop = Annotated[
    Annotated[Text, Tag(_STRING)] | Annotated[list[Text], Field(fail_fast=True), Tag(_LIST)],
    _either("a string or a list of strings"),
]
Priority = Annotated[
    Annotated[Literal["high", "normal", "low"], Tag(_STRING)]
    | Annotated[int, Field(ge=-(2**31), lt=2**31), Tag(_NUMBER)],
    _either("'high', 'normal', 'low' or an integer"),
]


class _Object(BaseModel):
    """A JSON object in which null means the default and unknown fields are passed over."""

    model_config = ConfigDict(
        strict=True, allow_inf_nan=False, use_attribute_docstrings=True, json_schema_extra=_allow_null
    )

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, fields: object) -> object:
        if not isinstance(fields, dict):
            raise PydanticCustomError("type", "Input should be an object")
        return {name: fields[name] for name in cls.model_fields if fields.get(name) is not None}


class StreamOptions(_Object):
    include_usage: bool = False
    """End the stream with a chunk that has no choices and the usage."""
    continuous_usage_stats: bool = False
    """Put the usage so far on every chunk."""


class GenerationBody(_Object):
    _UNSUPPORTED: ClassVar[unsupported.NeutralValues]

    model: Text = ""
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    """Wins over `max_tokens`."""
    min_tokens: int = Field(0, ge=0)
    ignore_eos: bool = False
    stop: Stop = ""
    seed: int | None = None
    temperature: float = Field(1, ge=0, le=2)
    top_p: float = Field(1, ge=0, le=1)
    top_k: int = Field(0, ge=-1)
    """0 and -1 keep every token."""
    min_p: float = Field(0, ge=0, le=1)
    presence_penalty: float = Field(0, ge=-2, le=2)
    frequency_penalty: float = Field(0, ge=-2, le=2)
    repetition_penalty: float = Field(1, ge=0.01, le=100)
    logit_bias: Annotated[dict[str, Annotated[float, Field(ge=-100, le=100)]], Field(fail_fast=True)] = Field(
        {}, max_length=MAX_LOGIT_BIASES
    )
    """From token ids to what is added to their logits."""
    priority: Priority | None = None
    """Lower goes first. `high`, `normal` and `low` are -1, 0 and 1."""
    slo_ms: float | None = Field(None, gt=0, le=1e9)
    """The deadline for the first token."""
    offline: bool | None = None
    """Use only what online requests leave."""
    service_tier: Literal["auto", "default", "scale", "priority", "flex"] = "auto"
    """`priority` stands for `priority: high`, and `flex` for `offline: true`."""
    cache_salt: Text = Field("", max_length=256)
    """Only requests with the same salt share cached prefixes."""

    @classmethod
    def parse(cls, fields: dict[str, Any]) -> Self:
        unsupported.refuse_unsupported(fields, cls._UNSUPPORTED)
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            raise _first_problem(error) from None


class TextPart(_Object):
    type: Literal["text"]
    text: Text


class Message(_Object):
    role: Literal["system", "developer", "user", "assistant"]
    content: (
        Annotated[
            Annotated[Text, Tag(_STRING)] | Annotated[list[TextPart], Field(fail_fast=True), Tag(_LIST)],
            _either("a string or a list of text parts"),
        ]
        | None
    ) = None
    """Only an assistant's message may go without."""
    name: Text | None = None


class ChatBody(GenerationBody):
    _UNSUPPORTED = unsupported.CHAT

    messages: Annotated[list[Message], Field(fail_fast=True)] = Field(min_length=1)

    @classmethod
    def parse(cls, fields: dict[str, Any]) -> Self:
        unsupported.refuse_unsupported_messages(fields.get("messages"))
        return super().parse(fields)


def _prompt_form(value: object) -> str | None:
    if isinstance(value, list) and value and isinstance(value[0], str | list):
        return _PROMPTS
    return _json_type(value)


_PROMPTS = "<prompts>"
_TextPrompt = Annotated[Text, Tag(_STRING)]
_TokenPrompt = Annotated[TokenIds, Tag(_LIST)]
_Prompt = Annotated[_TextPrompt | _TokenPrompt, _either("a string or a list of token ids")]


class CompletionBody(GenerationBody):
    _UNSUPPORTED = unsupported.COMPLETION

    prompt: Annotated[
        _TextPrompt
        | _TokenPrompt
        | Annotated[list[_Prompt], Field(fail_fast=True), Field(min_length=1), Tag(_PROMPTS)],
        Discriminator(
            _prompt_form,
            custom_error_type="type",
            custom_error_message="Input should be a string or a list of token ids",
        ),
    ]
    """A string or token ids, by itself or as the only item of a list."""

    def prompts(self) -> list[str | list[int]]:
        prompt: Any = self.prompt
        return list(prompt) if _prompt_form(prompt) == _PROMPTS else [prompt]


def _first_problem(error: ValidationError) -> ApiError:
    problem = error.errors(include_url=False, include_input=False)[0]
    steps = [step for step in problem["loc"] if step not in (_STRING, _LIST, _NUMBER, _PROMPTS)]
    path = "".join(f"[{step}]" if isinstance(step, int) else f".{step[:40]}" for step in steps)
    return invalid(path.removeprefix("."), f"{problem['msg']}.")
