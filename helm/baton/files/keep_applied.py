"""Keeps a deployment applied: `keep_applied.py SETTINGS_FILE GATEWAY_PORT COMMAND...`.

Runs the command until it succeeds, and again when the file changes or the gateway is gone, as it is after
Ray's head restarts. It does not run it otherwise, because applying hashes the whole model.

What `baton scale` or the autoscaler has made of a role stays, until the file gives it other `replicas`.
"""

import os
import signal
import subprocess
import sys
import time
from http.client import HTTPConnection, HTTPException
from pathlib import Path

POLL_S = 1
MISSES_UNTIL_GONE = 5
"""Ray restarts a router that dies, and should get the time to."""
FIRST_RETRY_S = 2
LAST_RETRY_S = 120
FINAL_OUTCOMES = {
    0: "The settings are applied.",
    3: "The settings were rolled back. Another try would interrupt the service again, so change them.",
}
"""By the command's exit code."""


def log(message: str) -> None:
    print(f"deployer: {message}", file=sys.stderr, flush=True)


def is_live(port: int) -> bool:
    connection = HTTPConnection("127.0.0.1", port, timeout=5)
    try:
        connection.request("GET", "/live")
        return connection.getresponse().status == 200
    except (OSError, HTTPException):
        return False
    finally:
        connection.close()


def apply(command: list[str], settings: Path) -> bytes:
    """Returns the settings that were tried. They are read first, so a change meanwhile is not missed."""
    retry_s = FIRST_RETRY_S
    while True:
        wanted = settings.read_bytes()
        if outcome := FINAL_OUTCOMES.get(subprocess.run(command).returncode):
            log(outcome)
            return wanted
        log(f"Applying failed. The next try is in {retry_s} s, or when the settings change.")
        deadline = time.monotonic() + retry_s
        while time.monotonic() < deadline and settings.read_bytes() == wanted:
            time.sleep(POLL_S)
        retry_s = min(2 * retry_s, LAST_RETRY_S) if settings.read_bytes() == wanted else FIRST_RETRY_S


def wait_for_drift(applied: bytes, settings: Path, port: int) -> str:
    misses = 0
    while misses < MISSES_UNTIL_GONE:
        time.sleep(POLL_S)
        if settings.read_bytes() != applied:
            return "The settings changed."
        misses = 0 if is_live(port) else misses + 1
    return "The gateway does not answer."


def main(settings: Path, port: int, command: list[str]) -> None:
    # Unwinding through `subprocess.run` also ends the command, which must not race the head's shutdown.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    os.environ.setdefault("BATON_KEEP_SCALE", "true")
    while True:
        log(wait_for_drift(apply(command, settings), settings, port))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3:])
