"""One log format for all processes, and the pipe that carries the actors' lines to the terminal.

Ray's log monitor would poll files ten times a second. A named pipe costs nothing while it is quiet, and
still delivers the last words of a worker that crashes in native code.
"""

import logging
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_END = b"\0\n"


class _Formatter(logging.Formatter):
    def __init__(self, source: str) -> None:
        super().__init__(datefmt="%Y-%m-%d %H:%M:%S")
        self._source = source

    def format(self, record: logging.LogRecord) -> str:
        prefix = f"[{self.formatTime(record, self.datefmt)} {self._source}] "
        level = f"{record.levelname}: " if record.levelno >= logging.WARNING else ""
        return "\n".join(prefix + line for line in (level + super().format(record)).split("\n"))


def configure_logging(source: str, level: int) -> None:
    """Send Baton's records from `level` up, and other libraries' warnings, to stderr."""
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_Formatter(source))
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.getLogger("baton").setLevel(level)
    logging.captureWarnings(True)


def send_stderr_to(pipe: Path) -> None:
    descriptor = os.open(pipe, os.O_WRONLY)
    os.dup2(descriptor, 2)
    os.close(descriptor)


@contextmanager
def relay_logs(pipe: Path) -> Iterator[Path]:
    """Make the named pipe, and copy what arrives on it to this process's stderr."""
    os.mkfifo(pipe, 0o600)
    # Also open for writing, so that the reader sees no end of file between one actor and the next.
    descriptor = os.open(pipe, os.O_RDWR)
    thread = threading.Thread(target=_copy_lines, args=(os.dup(descriptor),), name="logs", daemon=True)
    thread.start()
    with open(descriptor, "wb", buffering=0) as writer:
        try:
            yield pipe
        finally:
            # If nobody reads our stderr, the pipe may be full. That must not keep us from exiting.
            os.set_blocking(descriptor, False)
            writer.write(_END)
            thread.join(timeout=1)


def _copy_lines(descriptor: int) -> None:
    with open(descriptor, "rb") as lines:
        for line in lines:
            if line != _END:
                _write(line.replace(_END, b"\n"))
            if line.endswith(_END):
                return


def _write(data: bytes) -> None:
    # With stderr closed the pipe must still be emptied, or the workers would block on it.
    with suppress(OSError):
        while data:
            data = data[os.write(2, data) :]
