"""The `shardwork` command. Heavy imports wait until a command needs them."""

import os
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Annotated

import typer

from shardwork.jobs.cli import deploy, inspect, run
from shardwork.jobs.cli.stdout import ReaderLeft, Stdout
from shardwork.jobs.errors import Stopped
from shardwork.jobs.monitoring.streams import lossy, standard_descriptors, unbuffered
from shardwork.version import __version__

app = typer.Typer(
    help="Batch inference on Ray Data: one Parquet row per input row, whatever crashes.",
    epilog="Exit status: 0 done; 1 stopped, and resumable; 2 a mistake in the command or job; "
    "3 too many rows failed.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

_COMMANDS: list[Callable[..., None]] = [
    run.plan,
    run.run,
    run.transcribe,
    run.detect,
    run.embed,
    run.classify,
    run.retry,
    run.prepare,
    inspect.status,
    inspect.failures,
    inspect.verify,
    inspect.report,
    inspect.compare,
    inspect.export,
    deploy.submit,
    deploy.render,
    deploy.serve,
]
for command in _COMMANDS:
    app.command()(command)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"shardwork {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Print the version."
        ),
    ] = False,
) -> None:
    pass


def main() -> None:
    with standard_descriptors():
        stdout = Stdout()
        sys.stdout, sys.stderr = stdout.text(), lossy(sys.stderr or unbuffered(2))
        status: int | str | None = 0
        try:
            app(prog_name="shardwork")
        except SystemExit as end:
            status = end.code
        with suppress(ReaderLeft):
            sys.stdout.flush()
    if stdout.error:
        print(f"Cannot write to standard output: {stdout.error.strerror}.", file=sys.stderr)
        status = status or Stopped.exit_status
    if status == Stopped.exit_status:
        # Python would wait for any thread that is still retrying a store.
        os._exit(Stopped.exit_status)
    sys.exit(status)
