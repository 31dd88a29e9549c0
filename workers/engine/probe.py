"""The child process of `inspect_model`: a dry run of loading a model, reported as one line of JSON.

llama.cpp sets up the model and a context without allocating either, so what it would build is observed
rather than guessed from the architecture's name. Nothing is freed, since the process ends at once.
"""

import ctypes
import json
import os
import re
import resource
import sys
from pathlib import Path
from typing import Any

import llama_cpp

from workers.engine import library
from workers.model import ModelError

_PART = re.compile(r"(?P<stem>.*)-\d{5}-of-(?P<count>\d{5})\.gguf")
# The C API does not give the size of the KV cache; only this log line does.
_KV_LOG_LINE = re.compile(rb"llama_kv_cache: size = *(?P<mib>[\d.]+) MiB \( *(?P<cells>\d+) cells")
# Enough cells for that line's two decimals to give the bytes of one cell exactly.
_DRY_RUN_CELLS = 16384


def describe(path: Path) -> dict[str, Any]:
    parts = _parts(path)
    model = _load(path)
    architecture = _metadata(model, "general.architecture")

    def refusal(kind: str) -> ModelError:
        return ModelError(
            f"{path} is {kind} ({architecture}). "
            "Baton serves only plain attention models, such as Llama, Qwen3 and SmolLM."
        )

    if kind := _unsupported_kind(model, architecture):
        raise refusal(kind)
    caches = _kv_bytes_per_token_by_cache(model, path)
    if len(caches) != 1:
        raise refusal("a model with several KV caches" if caches else "a model with no KV cache")
    return {
        "architecture": architecture,
        "context_tokens": llama_cpp.llama_model_n_ctx_train(model),
        "kv_bytes_per_token": caches[0],
        "weights_bytes": llama_cpp.llama_model_size(model),
        "parts": [str(part) for part in (parts if int(_metadata(model, "split.count") or 1) > 1 else [path])],
    }


def _parts(path: Path) -> list[Path]:
    if not (name := _PART.fullmatch(path.name)):
        return [path]
    count = name["count"]
    parts = [path.with_name(f"{name['stem']}-{n:05}-of-{count}.gguf") for n in range(1, int(count) + 1)]
    if missing := next((part for part in parts if not part.exists()), None):
        raise ModelError(f"A part of the split model is missing: {missing}.")
    return parts


def _load(path: Path) -> llama_cpp.llama_model_p:
    parameters = library.model_parameters(gpu_layers=0)
    parameters.no_alloc = True
    parameters.load_mode = llama_cpp.LLAMA_LOAD_MODE_NONE
    model: llama_cpp.llama_model_p | None = llama_cpp.llama_model_load_from_file(
        os.fsencode(path), parameters
    )
    if not model:
        raise ModelError(f"{path} is damaged, or is not a model that llama.cpp knows: {library.last_error()}")
    return model


def _metadata(model: llama_cpp.llama_model_p, key: str) -> str:
    """A scalar value as text, or "" if the key is absent."""
    value = ctypes.create_string_buffer(256)
    llama_cpp.llama_model_meta_val_str(model, key.encode(), value, len(value))
    return value.value.decode(errors="replace")


def _unsupported_kind(model: llama_cpp.llama_model_p, architecture: str) -> str | None:
    is_pooled = _metadata(model, f"{architecture}.pooling_type") not in ("", "0")
    is_bidirectional = _metadata(model, f"{architecture}.attention.causal") == "false"
    kinds = {
        "a recurrent model": llama_cpp.llama_model_is_recurrent(model),
        "a hybrid model": llama_cpp.llama_model_is_hybrid(model),
        "a diffusion model": llama_cpp.llama_model_is_diffusion(model),
        "an encoder or encoder-decoder model": llama_cpp.llama_model_has_encoder(model),
        "an embedding model": is_pooled or is_bidirectional,
        "a sliding-window model": llama_cpp.llama_model_n_swa(model) > 0,
    }
    return next((kind for kind, applies in kinds.items() if applies), None)


def _kv_bytes_per_token_by_cache(model: llama_cpp.llama_model_p, path: Path) -> list[int]:
    parameters = llama_cpp.llama_context_default_params()
    parameters.n_ctx = _DRY_RUN_CELLS
    parameters.flash_attn_type = llama_cpp.LLAMA_FLASH_ATTN_TYPE_ENABLED
    parameters.type_k = parameters.type_v = llama_cpp.GGML_TYPE_F16

    lines: list[bytes] = []
    keep_line = llama_cpp.llama_log_callback(lambda _level, text, _user_data: lines.append(text))
    llama_cpp.llama_log_set(keep_line, ctypes.c_void_p())
    if not llama_cpp.llama_init_from_model(model, parameters):
        reason = b"".join(lines[-1:]).decode(errors="replace").strip()
        raise ModelError(f"llama.cpp cannot run {path}: {reason}")
    sizes = filter(None, map(_KV_LOG_LINE.match, lines))
    return [round(float(size["mib"]) * 2**20 / int(size["cells"])) for size in sizes]


def main() -> None:
    # An abort is an expected outcome here: it should neither start a debugger nor leave a core file.
    os.environ["GGML_NO_BACKTRACE"] = "1"
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    try:
        report = describe(Path(sys.argv[1]))
    except ModelError as error:
        report = {"error": str(error)}
    print(json.dumps(report))


if __name__ == "__main__":
    main()
