"""What `export` prints without `--json`."""

from collections.abc import Iterator

from shardwork.connectors.text import counted
from shardwork.jobs.commands.export.target import ExportResult


def export_lines(result: ExportResult) -> Iterator[str]:
    files, rows = counted(result.files, "file"), counted(result.rows, "row")
    yield f"Wrote {files} from {rows} to {result.destination}."
    for reason, count in result.left_out.items():
        yield f"Skipped: {count:,} ({reason})."
    for warning in result.warnings:
        yield f"Warning: {warning}"
