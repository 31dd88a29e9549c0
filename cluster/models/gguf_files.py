"""Pick one model among the GGUF files of a repository or folder, going by their names."""

import re
from collections.abc import Iterable

from workers.model import ModelError

_PART = re.compile(r"(?P<stem>.*)-\d{5}-of-(?P<count>(?!00000)\d{5})\.gguf")
_COMPANION = re.compile(r"(^|[-_./])mmproj|imatrix(_\w+)?\.gguf$", re.IGNORECASE)
_PREFERRED_QUANTIZATIONS = ("Q4_K_M", "Q8_0")


def is_model_file(name: str) -> bool:
    """Vision projectors and importance matrices are GGUF files too, but not models."""
    return name.lower().endswith(".gguf") and not _COMPANION.search(name)


def parts_of(name: str) -> list[str]:
    """The names of all files of the model that this file belongs to, in order."""
    if not (part := _PART.fullmatch(name)):
        return [name]
    return [f"{part['stem']}-{n:05}-of-{part['count']}.gguf" for n in range(1, int(part["count"]) + 1)]


def choose_model(names: Iterable[str], quantization: str | None, *, advice: str) -> list[str]:
    """The parts of the one model that `quantization`, which may also be a file name, selects."""
    models = sorted({parts_of(name)[0] for name in names if is_model_file(name)})
    if quantization:
        matches = _matching(models, quantization)
    else:
        matches = next(filter(None, (_matching(models, each) for each in _PREFERRED_QUANTIZATIONS)), models)
    if len(matches) == 1:
        return parts_of(matches[0])
    problem = "Several GGUF models fit" if matches else f"No GGUF file has the quantization {quantization}"
    choices = ", ".join(name.rpartition("/")[2] for name in matches or models)
    raise ModelError(f"{problem}. {advice}: {choices}")


def fits(name: str, quantization: str) -> bool:
    return bool(_matching([name], quantization))


def _matching(models: list[str], quantization: str) -> list[str]:
    if named := [name for name in models if name.rpartition("/")[2].lower() == quantization.lower()]:
        return named
    # The bounds keep F16 from matching BF16, and Q4_K from matching Q4_K_M.
    word = re.compile(rf"(^|[-_./]){re.escape(quantization)}[-./]", re.IGNORECASE)
    return [name for name in models if word.search(name)]
