"""A private Ray instance on this machine, which lasts as long as a `with` block."""

import atexit
import importlib
import logging
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, chdir, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, NoReturn
from unittest.mock import patch

from cluster.errors import BatonError
from cluster.logs import relay_logs
from cluster.runtime.environment import local_environment, make_private_home

_MAX_TEMP_ROOT_BYTES = 60
"""Ray's Unix sockets lie some 40 bytes below it, and their paths may have about 104."""

logger = logging.getLogger("baton.cluster")


@dataclass(frozen=True, slots=True)
class LocalRay:
    log_pipe: Path
    _reports: IO[str]

    def wait_for_failure(self) -> NoReturn:
        raise BatonError(f"Ray stopped: {_read_report(self._reports)[1]}.")


@contextmanager
def local_ray() -> Iterator[LocalRay]:
    """Start Ray and connect to it. Ray must not have been imported yet."""
    if "ray" in sys.modules:
        raise RuntimeError("Ray was imported before the settings that keep it on loopback were in place.")
    with ExitStack() as stack:
        folder = _make_folder()
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        stack.enter_context(_environment(local_environment(os.environ, make_private_home(folder))))
        log_pipe = stack.enter_context(relay_logs(folder / "log"))
        # Leaving a Popen closes its stdin, which is the keeper's signal, and waits for it.
        keeper = stack.enter_context(
            subprocess.Popen(
                [sys.executable, "-m", "cluster.runtime.keeper", str(folder)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
                cwd=folder,
                start_new_session=True,
            )
        )
        assert keeper.stdin and keeper.stdout
        # On KeyboardInterrupt a Popen waits only for a moment.
        stack.callback(keeper.wait)
        stack.callback(keeper.stdin.close)

        # Slow, and free while the keeper is busy.
        importlib.import_module("ray")
        kind, detail = _read_report(keeper.stdout)
        if kind != "address":
            raise BatonError(f"Ray did not start: {detail}.")
        stack.enter_context(_connection(detail, folder))
        yield LocalRay(log_pipe, keeper.stdout)


def _make_folder() -> Path:
    fits = len(os.fsencode(tempfile.gettempdir())) <= _MAX_TEMP_ROOT_BYTES
    return Path(tempfile.mkdtemp(prefix="baton-", dir=None if fits else "/tmp"))


@contextmanager
def _environment(variables: Mapping[str, str]) -> Iterator[None]:
    before = dict(os.environ)
    try:
        os.environ.clear()
        os.environ.update(variables)
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)


def _read_report(reports: IO[str]) -> tuple[str, str]:
    for line in reports:
        kind, _, detail = line.strip().partition(" ")
        if kind in ("address", "stopped"):
            return kind, detail
    return "stopped", "the process that keeps it was killed"


@contextmanager
def _connection(address: str, folder: Path) -> Iterator[None]:
    import ray
    from ray._private import utils, worker

    atexit.unregister(ray.shutdown)
    with patch.object(worker, "print_to_stdstream", _log_ray_error):
        try:
            # Ray would replace our SIGTERM handler. It would also put the current folder first on the
            # actors' path, where a user's router.py shadows ours.
            with patch.object(utils, "set_sigterm_handler"), chdir(folder):
                ray.init(address, namespace="baton", log_to_driver=False, logging_level=logging.ERROR)
            yield
        finally:
            ray.shutdown()


def _log_ray_error(report: Mapping[str, Any], ignore_prefix: bool) -> None:
    """Ray's own is a coloured page of advice, on the stdout that `baton run` keeps for answers."""
    for line in report["lines"]:
        logger.warning("Ray: %s.", line.partition(". ")[0].rstrip("."))
