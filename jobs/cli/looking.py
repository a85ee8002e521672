"""The commands that read an output."""

import json
import sys
from itertools import islice
from typing import Annotated

import typer

from shardwork.jobs.cli.ending import plain_errors, show
from shardwork.jobs.cli.options import (
    Causes,
    Json,
    OutputArgument,
)
from shardwork.jobs.terminal import printable


def status(output: OutputArgument, as_json: Json = False) -> None:
    """Show how far an output has come, also while it is being written."""
    from shardwork.jobs import inspection

    with plain_errors(as_json):
        show(inspection.status(output), as_json)


def failures(
    output: OutputArgument,
    causes: Causes = None,
    limit: Annotated[int | None, typer.Option(min=1, help="List at most this many rows.")] = None,
    as_json: Json = False,
) -> None:
    """List the failed rows: id, cause and message, separated by tabs."""
    from shardwork.jobs.inspection import failed_rows

    with plain_errors(as_json):
        rows = islice(failed_rows(output, causes or ()), limit)
        if as_json:
            found = list(rows)
            print(json.dumps({"failed": len(found), "failures": found}))
            return
        count = 0
        for row in rows:
            print(*(printable(row[name]) for name in ("id", "error", "error_message")), sep="\t")
            count += 1
        if not count:
            print("No failed rows.", file=sys.stderr)
