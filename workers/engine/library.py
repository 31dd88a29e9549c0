"""Process-wide set-up of llama.cpp. Its log is kept off stderr; errors are kept for our own messages."""

import ctypes
import functools
from collections import deque

import llama_cpp

_GGML_LOG_LEVEL_ERROR = 4
_errors: deque[str] = deque(maxlen=3)


def _keep_errors(level: int, text: bytes, _user_data: object) -> None:
    if level == _GGML_LOG_LEVEL_ERROR:
        _errors.append(text.decode(errors="replace").strip())


# Module-level, because llama.cpp keeps only the raw pointer.
_log_callback = llama_cpp.llama_log_callback(_keep_errors)


@functools.cache
def initialize() -> None:
    llama_cpp.llama_log_set(_log_callback, ctypes.c_void_p())
    llama_cpp.llama_backend_init()


def last_error() -> str:
    """What llama.cpp has reported since the previous call."""
    message = "; ".join(_errors)
    _errors.clear()
    return message or "llama.cpp gave no reason"
