"""How a command ends: its summary, its error and its exit status."""

import json
import signal
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import Any

import typer
from pydantic import BaseModel

from shardwork.connectors.errors import describe
from shardwork.jobs.cli.stdout import ReaderLeft
from shardwork.jobs.errors import ENDINGS, JobError, ShardworkError, Stopped, public_error
from shardwork.jobs.monitoring.logs import printable
from shardwork.jobs.summary import Summary


def interrupt(number: int, frame: FrameType | None) -> None:
    """Shut down gracefully on the first signal. A second ends the process, which is safe too."""
    signal.signal(number, signal.SIG_DFL)
    raise KeyboardInterrupt


@contextmanager
def plain_errors(as_json: bool) -> Iterator[None]:
    try:
        yield
        return
    except ShardworkError as error:
        failure = error
    except ENDINGS as error:
        failure = public_error(error)
    except KeyboardInterrupt:
        failure = Stopped("Interrupted.")
    except typer.Exit:
        raise
    except Exception as error:
        # A bug keeps its traceback, and a program that reads the summary still gets one.
        if as_json:
            show(Summary(error=describe(error)), as_json)
        raise
    summary = failure.summary
    if as_json or (not isinstance(failure, JobError) and (summary.rows or summary.pending)):
        show(summary, as_json)
    print(*map(printable, str(failure).split("\n")), sep="\n", file=sys.stderr)
    raise typer.Exit(failure.exit_status)


def show(summary: Summary, as_json: bool) -> None:
    if as_json:
        _print(json.dumps(summary.model_dump()))
        return
    from shardwork.jobs.monitoring.summary_text import summary_text

    _print(summary_text(summary))


def show_result(result: BaseModel | dict[str, Any], lines: Iterable[str], as_json: bool) -> None:
    if as_json:
        _print(json.dumps(result if isinstance(result, dict) else result.model_dump()))
    else:
        _print("\n".join(map(printable, lines)))


def _print(text: str) -> None:
    """Print what a command has found. Its exit status does not depend on anyone reading that."""
    with suppress(ReaderLeft):
        print(text, flush=True)
