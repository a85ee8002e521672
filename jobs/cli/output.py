"""How a command ends: its summary, its error and its exit status."""

import json
import signal
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

import typer
from pydantic import BaseModel

from shardwork.jobs.errors import EXPECTED, JobError, ShardworkError, Stopped, public_error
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
    except EXPECTED as error:
        failure = public_error(error)
    except KeyboardInterrupt:
        failure = Stopped("Interrupted.")
    summary = failure.summary
    if as_json or (not isinstance(failure, JobError) and (summary.rows or summary.pending)):
        show(summary, as_json)
    print(*map(printable, str(failure).split("\n")), sep="\n", file=sys.stderr)
    raise typer.Exit(failure.exit_status)


def show(summary: Summary, as_json: bool) -> None:
    if as_json:
        print(json.dumps(summary.model_dump()), flush=True)
        return
    from shardwork.jobs.monitoring.summary_text import summary_text

    print(summary_text(summary), flush=True)


def show_result(result: BaseModel | dict[str, Any], lines: Iterable[str], as_json: bool) -> None:
    if as_json:
        print(json.dumps(result if isinstance(result, dict) else result.model_dump()), flush=True)
    else:
        print(*map(printable, lines), sep="\n", flush=True)
