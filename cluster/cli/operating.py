"""`baton status` and `drain`."""

import json
import time
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from cluster.cli import options
from cluster.errors import BatonError

if TYPE_CHECKING:
    from cluster.client import Client

_DRAIN_POLL_S = 0.1


def status(
    url: options.Url = options.DEFAULT_URL,
    api_key: options.ApiKey = None,
    admin_key: options.AdminKey = None,
    as_json: Annotated[bool, Option("--json", help="Print the body of GET /v1/cluster.")] = False,
) -> None:
    """Show a running cluster's workers and queue."""
    from cluster.client import Client

    with Client(url, api_key or admin_key) as client:
        body = client.status()
    if as_json:
        print(json.dumps(body, indent=2))
    else:
        _print_table(body)


def drain(
    worker: Annotated[str, Argument(metavar="WORKER", help="An id from `baton status`, such as decode-0.")],
    undo: Annotated[bool, Option("--undo", help="Put the worker back in service.")] = False,
    url: options.Url = options.DEFAULT_URL,
    admin_key: options.AdminKey = None,
) -> None:
    """Move a worker's requests to the others while they go on, and send it no more."""
    from cluster.client import Client

    with Client(url, admin_key) as client:
        if undo:
            client.undrain(worker)
            print(f"{worker} is back in service.")
        else:
            client.drain(worker)
            _wait_until_drained(client, worker)
            print(f"{worker} is drained.")


def _wait_until_drained(client: "Client", worker_id: str) -> None:
    while True:
        states = {worker["id"]: worker["state"] for worker in client.status()["workers"]}
        state = states.get(worker_id, "gone")
        if state == "drained":
            return
        if state != "draining":
            raise BatonError(f"The drain did not finish: {worker_id} is {state}.")
        time.sleep(_DRAIN_POLL_S)


def _print_table(body: dict[str, Any]) -> None:
    from rich.console import Console
    from rich.table import Column, Table

    counts = ("pid", "running", "waiting", "reserved", "paused")
    names = ("id", "role", "state", "node")
    table = Table(
        *(name.upper() for name in names),
        *(Column(name.upper(), justify="right") for name in (*counts, "KV used", "KV cached")),
        box=None,
        pad_edge=False,
    )
    for worker in body["workers"]:
        table.add_row(
            *(str(worker[name]) for name in (*names, *counts)),
            f"{worker['kv_used']}/{worker['kv_total']}",
            str(worker["kv_cached"]),
            style=None if worker["state"] == "ready" else "yellow",
        )
    # Wide enough that Rich never shortens an id or a figure.
    console = Console(width=1000, markup=False, highlight=False)
    console.print(table)
    console.print(f"\nQueued: {body['queued']}" + (" (overloaded)" if body["overloaded"] else ""))
