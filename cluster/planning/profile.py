"""A machine's measured speed with one model, and the file that keeps it."""

import json
from dataclasses import astuple
from itertools import pairwise
from pathlib import Path
from typing import Literal, Self

from pydantic import Field, ValidationError, model_validator

from cluster.errors import BatonError
from cluster.settings.text_file import read_text_file
from workers.engine.step_times import StepTimes
from workers.model import ModelInfo
from workers.settings import KvType, Role, Section

_LONGEST_STEP_S = 3600


class ModelShape(Section):
    """What planning needs of a `ModelInfo`, so that it can do without the model."""

    architecture: str
    context_tokens: int = Field(ge=2)
    kv_bytes_per_token: int = Field(ge=0)
    window_tokens: int = Field(ge=0)
    window_bytes_per_token: int = Field(ge=0)
    state_bytes: int = Field(ge=0)

    @classmethod
    def of(cls, model: ModelInfo) -> Self:
        return cls(**{name: getattr(model, name) for name in cls.model_fields})

    def as_model(self) -> ModelInfo:
        return ModelInfo(path=Path(), weights_bytes=0, fingerprint="", **dict(self))


class MeasuredWorker(Section):
    threads: int = Field(ge=1)
    gpu_layers: int = Field(ge=-1)
    times: StepTimes

    @model_validator(mode="after")
    def _has_times_that_pass(self) -> Self:
        table, *terms = astuple(self.times)
        counts = [streams for streams, _ in table]
        if counts[:2] != [0, 1] or any(fewer >= more for fewer, more in pairwise(counts)):
            raise ValueError("streams_s must begin with 0 and 1 streams, and go upwards")
        if not all(0 <= seconds <= _LONGEST_STEP_S for seconds in (*terms, *(each for _, each in table))):
            raise ValueError(f"every time must be from 0 to {_LONGEST_STEP_S} s")
        if not all(seconds for _, seconds in table[1:]):
            raise ValueError("a step with streams must take some time")
        return self


class Profile(Section):
    version: Literal[1] = 1
    machine: str
    """For people to read."""
    model: str
    """As the `model` setting named it."""
    shape: ModelShape
    kv_type: KvType
    deterministic: bool
    prefill: MeasuredWorker
    decode: MeasuredWorker

    def worker(self, role: Role) -> MeasuredWorker:
        return self.prefill if role is Role.PREFILL else self.decode

    def conditions(self) -> dict[str, object]:
        """The settings that it holds for, by their keys."""
        keys: dict[str, object] = {
            "model": self.model,
            "engine.kv_type": self.kv_type.value,
            "engine.deterministic": self.deterministic,
        }
        for role in Role:
            keys |= {f"{role}.{name}": getattr(self.worker(role), name) for name in ("threads", "gpu_layers")}
        return keys


def read_profile(path: Path) -> Profile:
    try:
        body = json.loads(read_text_file(path))
    except (ValueError, RecursionError) as error:
        raise BatonError(f"{path} is not a profile that `baton plan` wrote: {error}.") from None
    if not isinstance(body, dict) or "version" not in body:
        raise BatonError(f"{path} is not a profile that `baton plan` wrote: it has no version.")
    if body["version"] != 1:
        raise BatonError(f"{path} has version {body['version']!r}, and this Baton reads version 1.")
    try:
        return Profile.model_validate(body)
    except ValidationError as error:
        fault = error.errors()[0]
        where, why = ".".join(map(str, fault["loc"])), fault["msg"].removeprefix("Value error, ")
        raise BatonError(f"{path}: {where}: {why}.") from None
