"""Check a GGUF model and describe it, without loading its weights."""

import json
import subprocess
import sys
from pathlib import Path
from typing import Any

import xxhash

from workers.model import ModelError, ModelInfo

_READ_BYTES = 1 << 20


def inspect_model(path: Path) -> ModelInfo:
    """Raise ModelError unless this is a whole, plain attention model that llama.cpp can load."""
    path = path.absolute()
    try:
        with path.open("rb") as file:
            if file.read(4) != b"GGUF":
                raise ModelError(
                    f"{path} is not a GGUF file. Download it again; in a git clone, run `git lfs pull`."
                )
        report = _probe(path)
        fingerprint = _fingerprint([Path(part) for part in report.pop("parts")])
    except OSError as error:
        raise ModelError(f"Cannot read the model {error.filename or path}: {error.strerror}.") from error
    return ModelInfo(path=path, fingerprint=fingerprint, **report)


def _probe(path: Path) -> dict[str, Any]:
    # On some damaged files llama.cpp aborts instead of reporting an error, so it gets a process of its own.
    probe = subprocess.run(
        [sys.executable, "-m", "workers.engine.probe", path],
        cwd=Path(__file__).parents[2],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
    )
    if probe.returncode != 0:
        last_words = probe.stderr.strip().rpartition("\n")[2] or f"exit status {probe.returncode}"
        raise ModelError(
            f"llama.cpp crashed on {path} ({last_words}). "
            "Either the file is damaged, or the engine is broken or was compiled for another CPU."
        )
    report: dict[str, Any] = json.loads(probe.stdout.splitlines()[-1])
    if "error" in report:
        raise ModelError(report["error"])
    return report


def _fingerprint(parts: list[Path]) -> str:
    digest = xxhash.xxh3_128()
    for part in parts:
        with part.open("rb") as file:
            while block := file.read(_READ_BYTES):
                digest.update(block)
    return digest.hexdigest()
