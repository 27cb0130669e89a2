"""The `kvell` command. Commands import what they need when they run, so that `--help` is quick."""

from __future__ import annotations

import logging
import os
import sys
from typing import Annotated

import typer

from kvell.cli import cache
from kvell.cli.bench import bench
from kvell.cli.flags import with_engine_flags
from kvell.cli.fleet import fleet
from kvell.cli.inspect import inspect
from kvell.cli.route import route
from kvell.cli.serve import serve
from kvell.cli.simulate import simulate
from kvell.cli.talk import chat, generate
from kvell.cli.verify import verify
from kvell.errors import KvellError

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for command in (serve, chat, generate, verify, bench):
    app.command()(with_engine_flags(command))
app.command()(inspect)
app.command()(route)
app.command()(simulate)
app.command()(with_engine_flags(fleet))
app.add_typer(cache.app, name="cache")


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print("kvell", version("kvell"))
        raise typer.Exit


@app.callback()
def _about(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Kvell: an LLM server built around its KV cache."""


def main() -> None:
    # We multiply nothing in NumPy, and the threads of its BLAS would spin on our cores as it loads.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    logging.basicConfig(format="kvell: %(message)s")
    try:
        app(prog_name="kvell")
    except KvellError as error:
        sys.exit(f"kvell: {error}")
