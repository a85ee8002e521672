"""Exports transcripts: a subtitle file for each row, or one RTTM file."""

from collections.abc import Callable, Iterator
from typing import Any

from shardwork.connectors.errors import SetupError
from shardwork.connectors.threads import thread_map
from shardwork.jobs.commands.export import formats, names, subtitles
from shardwork.jobs.commands.export.cues import Layout
from shardwork.jobs.commands.export.target import ExportTarget

_COLUMNS = ("id", "source", "error", "text", "duration", "segments")


def write_rttm(target: ExportTarget) -> None:
    unlabelled = lines = 0
    with target.staged() as path, path.open("w", encoding="utf-8") as file:
        for name, row in _named_rows(target, names.recording_name):
            turns = list(subtitles.rttm_lines(row, name))
            file.writelines(turns)
            lines += len(turns)
            unlabelled += bool(row["text"] and not turns)
        if unlabelled and not lines:
            raise SetupError(
                "No row has speakers. Run the job with backend.channels: split, or with a "
                "speakers step."
            )
    target.rows.left_out["row without speakers"] = unlabelled


def write_subtitles(target: ExportTarget, layout: Layout) -> None:
    result, untimed = target.result, 0

    def files() -> Iterator[tuple[str, bytes]]:
        nonlocal untimed
        for name, row in _named_rows(target, names.stem):
            untimed += bool(row["text"] and not row["segments"])
            text = subtitles.render(row, target.format, layout)
            yield f"{target.uri}/{name}.{target.format}", text.encode()

    result.files = sum(1 for _ in thread_map(lambda file: target.stores.write(*file), files()))
    if untimed:
        result.warnings.append(
            f"{untimed:,} of the rows have no segments, so their times are guessed. "
            "For true ones, run the job with backend.timestamps: true."
        )
    if target.had_files:
        result.warnings.append("Files of an earlier export stay, unless a row replaced them.")


def _named_rows(
    target: ExportTarget, name_of: Callable[[str], str]
) -> Iterator[tuple[str, dict[str, Any]]]:
    """The rows that have succeeded, each with a name of its own."""
    unique = names.UniqueNames(target.reader, name_of)
    if unique.has_collisions:
        target.result.warnings.append("Rows that would share a name got a suffix.")
    tables = target.tables([name for name in _COLUMNS if name in target.reader.schema.names])
    for row in formats.iter_rows(tables, batch_rows=256):
        if row["error"]:
            target.rows.left_out["failed row"] += 1
        else:
            yield unique.of(row["id"], row["source"]), row
