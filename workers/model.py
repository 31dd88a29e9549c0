"""What a cluster knows about its model without loading the weights."""

from dataclasses import dataclass
from pathlib import Path


class ModelError(Exception):
    """The model cannot be fetched, converted or served. The message says why and what to do."""


@dataclass(frozen=True, slots=True)
class ModelInfo:
    path: Path
    """The GGUF file, or the first part of a split one."""
    architecture: str
    context_tokens: int
    """The context length that the model was trained for."""
    kv_bytes_per_token: int
    """At f16."""
    weights_bytes: int
    fingerprint: str
    """Equal for equal metadata and weights, wherever the file lies."""
    further_parts: tuple[Path, ...] = ()

    @property
    def parts(self) -> list[Path]:
        return [self.path, *self.further_parts]
