"""The `baton` command. Each subcommand imports what it needs when it runs, so that all start quickly."""

import os
import sys

import typer

from cluster.cli import operating, serving
from cluster.errors import BatonError
from cluster.runtime.environment import SINGLE_THREADED_LIBRARIES
from workers.model import ModelError

app = typer.Typer(
    help="Serve GGUF models behind the OpenAI API, with prefill and decode on separate workers.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (serving.serve, serving.run, serving.pull, operating.status, operating.drain):
    app.command()(command)


def main() -> None:
    os.environ.update(SINGLE_THREADED_LIBRARIES)
    try:
        app(prog_name="baton")
    except (BatonError, ModelError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(1)
