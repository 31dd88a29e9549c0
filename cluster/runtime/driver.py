"""Connects this process to Ray, without what `ray.init` would change in it."""

import atexit
import logging
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import chdir, contextmanager
from typing import Any
from unittest.mock import patch

logger = logging.getLogger("baton.cluster")


@contextmanager
def connection(address: str, name: str, *, relay_logs: bool) -> Iterator[None]:
    """Each deployment's name is a Ray namespace. `relay_logs` copies the actors' output to stderr."""
    import ray
    from ray._private import utils, worker

    atexit.unregister(ray.shutdown)
    with patch.object(worker, "print_to_stdstream", _print_output):
        try:
            # Ray would replace our SIGTERM handler. It would also put the current folder first on the
            # actors' path, where a user's files shadow the libraries.
            with (
                patch.object(utils, "set_sigterm_handler"),
                tempfile.TemporaryDirectory() as empty,
                chdir(empty),
            ):
                ray.init(
                    address, namespace=f"baton.{name}", log_to_driver=relay_logs, logging_level=logging.ERROR
                )
            yield
        finally:
            ray.shutdown()


def _print_output(report: Mapping[str, Any], ignore_prefix: bool) -> None:
    """Ray's own messages are coloured pages of advice, on the stdout that `baton run` keeps for answers."""
    for line in report["lines"]:
        if report.get("pid") == "raylet":
            logger.warning("Ray: %s.", line.partition(". ")[0].rstrip("."))
        elif report.get("pid") != "autoscaler":
            print(line, file=sys.stderr, flush=True)
