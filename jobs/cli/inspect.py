"""The commands that read an output."""

import json
import sys
from itertools import islice
from typing import Annotated, Literal

import typer

from shardwork.jobs.cli.options import Causes, ExistingOutput, Json
from shardwork.jobs.cli.output import plain_errors, show, show_result
from shardwork.jobs.monitoring.logs import printable

Reference = Annotated[
    str | None,
    typer.Option(
        metavar="FIELD|FILE", help="A kept field with the true text or label, or a COCO file."
    ),
]
Raw = Annotated[bool, typer.Option("--raw", help="Count case and punctuation as errors.")]
NoMedia = Annotated[
    bool, typer.Option("--no-media", help="Leave clips and photos out of the page.")
]


def status(
    output: ExistingOutput,
    watch: Annotated[
        bool, typer.Option("--watch", help="Follow it until no run is writing it.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Show the progress of an output, also while it is being written."""
    from shardwork.jobs.commands import status as command
    from shardwork.jobs.commands.watch import while_running
    from shardwork.jobs.monitoring.summary_text import rate_text

    with plain_errors(as_json):
        for summary in while_running(lambda: command.status(output)):
            if not (watch and summary.running):
                show(summary, as_json)
                return
            done = f"{summary.rows:,}/{summary.rows + summary.pending:,} rows"
            line = f"{done}, {summary.failed:,} failed, {rate_text(summary)}"
            print(line, file=sys.stderr if as_json else sys.stdout, flush=True)


def failures(
    output: ExistingOutput,
    causes: Causes = None,
    limit: Annotated[int | None, typer.Option(min=1, help="List at most this many rows.")] = None,
    as_json: Json = False,
) -> None:
    """List the failed rows: id, cause and message, separated by tabs."""
    from shardwork.jobs.commands.status import failed_rows

    with plain_errors(as_json):
        rows = islice(failed_rows(output, causes or ()), limit)
        if as_json:
            listed = list(rows)
            print(json.dumps({"failed": len(listed), "failures": listed}))
            return
        count = 0
        for row in rows:
            print(*(printable(row[name]) for name in ("id", "error", "error_message")), sep="\t")
            count += 1
        if not count:
            print("No failed rows.", file=sys.stderr)


def verify(
    output: ExistingOutput,
    repair: Annotated[
        bool, typer.Option("--repair", help="Move damaged parts and stray files aside.")
    ] = False,
    quick: Annotated[
        bool, typer.Option("--quick", help="Do not read record files to find missing rows.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Check that each row of the corpus is in the output exactly once. Exits 1 on any fault."""
    from shardwork.jobs.commands.verify import text, verify

    with plain_errors(as_json):
        result = verify.verify(output, repair=repair, quick=quick)
    show_result(result, text.verify_lines(result), as_json)
    raise typer.Exit(0 if result.ok else 1)


def report(
    output: ExistingOutput,
    to: Annotated[
        str | None,
        typer.Option(
            metavar="FILE", help="The HTML file. [default: OUTPUT/_shardwork/report.html]"
        ),
    ] = None,
    reference: Reference = None,
    by: Annotated[
        str | None, typer.Option(metavar="FIELD", help="Also score by this kept field.")
    ] = None,
    raw: Raw = False,
    no_media: NoMedia = False,
    as_json: Json = False,
) -> None:
    """Write one HTML page about an output, also while it is being written."""
    from shardwork.jobs.commands.report import report, text

    with plain_errors(as_json):
        result = report.report(
            output, to=to, reference=reference, by=by, raw=raw, media=not no_media
        )
    show_result(result, text.report_lines(result), as_json)


def compare(
    first: Annotated[str, typer.Argument(metavar="A", help="The earlier output.")],
    second: Annotated[str, typer.Argument(metavar="B", help="The later one.")],
    to: Annotated[str | None, typer.Option(metavar="FILE", help="Also write an HTML page.")] = None,
    reference: Reference = None,
    raw: Raw = False,
    no_media: NoMedia = False,
    as_json: Json = False,
) -> None:
    """Join two outputs by id, and show how they differ."""
    from shardwork.jobs.commands.compare import compare, text

    with plain_errors(as_json):
        result = compare.compare(
            first, second, reference=reference, raw=raw, to=to, media=not no_media
        )
    show_result(result, text.comparison_lines(result), as_json)


def export(
    output: ExistingOutput,
    destination: Annotated[str, typer.Argument(metavar="DEST", help="A file or a folder.")],
    format: Annotated[
        Literal["parquet", "jsonl", "csv", "srt", "vtt", "rttm", "coco", "nemo"] | None,
        typer.Option(help="The format to write. [default: by the extension of DEST]"),
    ] = None,
    reference: Annotated[
        str | None,
        typer.Option(
            metavar="FILE|FIELD", help="COCO annotations, whose ids to use, or NeMo's kept text."
        ),
    ] = None,
    where: Annotated[
        str | None, typer.Option(metavar="SQL", help="Only the rows for which this is true.")
    ] = None,
    columns: Annotated[
        str, typer.Option(metavar="A,B", help="Only these columns.", show_default=False)
    ] = "",
    explode: Annotated[
        Literal["segments", "words", "detections"] | None,
        typer.Option(help="Write one row for each of these."),
    ] = None,
    partition_by: Annotated[
        str,
        typer.Option(
            metavar="COLUMN", help="Write Parquet in key=value folders.", show_default=False
        ),
    ] = "",
    max_line_chars: Annotated[
        int | None, typer.Option(min=10, max=500, help="Of a subtitle. [default: 42]")
    ] = None,
    max_lines: Annotated[
        int | None, typer.Option(min=1, max=10, help="Of a subtitle. [default: 2]")
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace what is there.")] = False,
    as_json: Json = False,
) -> None:
    """Copy an output's rows into another format."""
    from shardwork.jobs.commands.export import cues, export, selection, text

    given = {"max_line_chars": max_line_chars, "max_lines": max_lines}
    limits = {name: limit for name, limit in given.items() if limit}
    layout = cues.Layout(**limits) if limits else None
    with plain_errors(as_json):
        result = export.export(
            output,
            destination,
            format=format,
            reference=reference,
            overwrite=overwrite,
            layout=layout,
            selection=selection.Selection(where, _names(columns), explode, _names(partition_by)),
        )
    show_result(result, text.export_lines(result), as_json)


def _names(text: str) -> list[str]:
    return list(dict.fromkeys(filter(None, map(str.strip, text.split(",")))))
