"""`baton serve`, `run` and `pull`."""

import logging
import os
import sys
import time
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from cluster.cli import options
from cluster.cli.signals import stop_on_signals
from cluster.errors import BatonError
from cluster.logs import configure_logging

if TYPE_CHECKING:
    from cluster.settings.schema import Settings

logger = logging.getLogger("baton.cluster")


def serve(
    model: options.Model = None,
    prefill: options.Prefill = None,
    decode: options.Decode = None,
    host: Annotated[str | None, Option(help="The address to listen on.", show_default="127.0.0.1")] = None,
    port: Annotated[
        int | None, Option(help="The HTTP port. 0 picks a free one.", show_default="8000")
    ] = None,
    config: options.Config = None,
    overrides: options.Overrides = None,
) -> None:
    """Serve a model until stopped. SIGTERM lets running requests finish; Ctrl-C does not."""
    started = time.monotonic()
    with stop_on_signals(terminated_exit_code=0) as signals:
        configure_logging("baton", logging.INFO)

        from cluster.settings.loading import load_settings

        flags = {"model": model, "prefill": prefill, "decode": decode, "host": host, "port": port}
        settings = load_settings(config, overrides or [], flags)
        _warn_of_client_keys(settings)

        from cluster.serving import local_cluster

        with local_cluster(settings) as cluster:
            try:
                signals.check()
                name, elapsed_s = cluster.deployment.model_name, time.monotonic() - started
                print(f"Baton is ready at {cluster.url} ({name}, started in {elapsed_s:.1f} s)", flush=True)
                cluster.wait_for_failure()
            except KeyboardInterrupt:
                if signals.terminated:
                    logger.info("Shutting down. Running requests have %g s.", settings.shutdown_grace_s)
                    cluster.shut_down(settings.shutdown_grace_s)


def run(
    prompts: Annotated[list[str], Argument(metavar="PROMPT...", help="Each one is a chat of its own.")],
    url: Annotated[
        str | None,
        Option("--url", metavar="URL", envvar="BATON_URL", help="A running cluster. Default: start one."),
    ] = None,
    api_key: options.ApiKey = None,
    max_tokens: Annotated[int | None, Option(min=1, metavar="N", help="The longest answer.")] = None,
    temperature: Annotated[float | None, Option(min=0, metavar="T", help="0 is greedy.")] = None,
    model: options.Model = None,
    prefill: options.Prefill = None,
    decode: options.Decode = None,
    config: options.Config = None,
    overrides: options.Overrides = None,
) -> None:
    """Answer prompts and exit, on a running cluster or on a temporary one."""
    with stop_on_signals() as signals:
        from cluster.cli.answers import print_answers
        from cluster.client import Client

        parameters = {"max_tokens": max_tokens, "temperature": temperature}
        if url:
            given = {"--prefill": prefill, "--decode": decode, "--config": config, "--set": overrides or None}
            if names := [name for name, value in given.items() if value is not None]:
                raise BatonError(f"{', '.join(names)} would set up a new cluster, but {url} is to answer.")
            with Client(url, api_key) as client:
                print_answers(client, prompts, parameters | {"model": model})
            return

        configure_logging("baton", logging.WARNING)

        from cluster.settings.loading import load_settings

        # The address in a file or variable belongs to `baton serve`, which may be running on it.
        private = ["host=127.0.0.1", "port=0", *(overrides or [])]
        settings = load_settings(config, private, {"model": model, "prefill": prefill, "decode": decode})
        print(f"Starting a temporary cluster for {settings.model} ...", file=sys.stderr)

        from cluster.serving import local_cluster

        api_key = api_key or next((key.get_secret_value() for key in settings.gateway.api_keys), None)
        with local_cluster(settings) as cluster, Client(cluster.url, api_key) as client:
            signals.check()
            print_answers(client, prompts, parameters)


def pull(
    model: Annotated[str, Argument(metavar="MODEL", help="What `serve --model` takes.")],
) -> None:
    """Fetch or convert a model, and print the path of its GGUF file."""
    with stop_on_signals():
        configure_logging("baton", logging.INFO)

        from cluster import models
        from workers.engine.inspection import inspect_model

        print(inspect_model(models.pull(model).absolute()).path)


def _warn_of_client_keys(settings: "Settings") -> None:
    for variable, name in (("BATON_API_KEY", "api_keys"), ("BATON_ADMIN_KEY", "admin_key")):
        if os.environ.get(variable) and not getattr(settings.gateway, name):
            logger.warning(
                "%s is read by clients only and does not protect this server. Set BATON_GATEWAY__%s.",
                variable,
                name.upper(),
            )
