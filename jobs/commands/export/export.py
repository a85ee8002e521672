"""Copies an output's rows into another format, in any store."""

from typing import Literal, get_args

from shardwork.connectors.errors import SetupError
from shardwork.jobs.commands.export import formats, parquet, transcripts
from shardwork.jobs.commands.export.cues import Layout
from shardwork.jobs.commands.export.names import repeated_names
from shardwork.jobs.commands.export.nemo import nemo_lines
from shardwork.jobs.commands.export.parquet import DEFAULT_SIZES, ExportSizes
from shardwork.jobs.commands.export.selection import SelectedRows, Selection
from shardwork.jobs.commands.export.target import (
    SUBTITLE_FORMATS,
    ExportResult,
    ExportTarget,
    extension_of,
)
from shardwork.jobs.commands.review.registry import reviewer_for
from shardwork.jobs.commands.scoring.coco import CocoAnnotations
from shardwork.jobs.output.reader import UNIT, OutputReader

ExportFormat = Literal["parquet", "jsonl", "csv", "srt", "vtt", "rttm", "coco", "nemo"]

_TABLE_FORMATS = ("parquet", "jsonl", "csv")
_NO_SELECTION = Selection()


def export(
    location: str,
    to: str,
    *,
    format: ExportFormat | None = None,
    reference: str | None = None,
    overwrite: bool = False,
    layout: Layout | None = None,
    selection: Selection = _NO_SELECTION,
    sizes: ExportSizes = DEFAULT_SIZES,
) -> ExportResult:
    """Export an output. With no `format`, the extension of `to` decides."""
    reader = OutputReader(location, sizes.batch_rows)
    extension = extension_of(to)
    by_extension = "coco" if extension == "json" else extension
    chosen = format or ("parquet" if selection.partition_by else by_extension)
    if chosen not in get_args(ExportFormat):
        raise SetupError(f"Give --format: one of {', '.join(get_args(ExportFormat))}.")
    allowed = reviewer_for(reader.task_columns).export_formats
    if chosen not in allowed:
        dropped = ", ".join(reader.stored_job.settings.get("drop", ()))
        raise SetupError(
            f"--format {chosen} does not apply to task: {reader.task_name}"
            f"{dropped and ' without '}{dropped}. Use one of "
            f"{', '.join(allowed)}."
        )
    if reference and chosen not in ("coco", "nemo"):
        raise SetupError("--reference gives the ids for --format coco, or the text for nemo.")
    if chosen not in _TABLE_FORMATS and (
        selection.explode or (selection.columns and chosen != "nemo")
    ):
        raise SetupError("--explode and --columns are for --format parquet, jsonl and csv.")
    if selection.partition_by and (chosen != "parquet" or extension == "parquet"):
        raise SetupError("--partition-by writes a folder, with --format parquet.")
    if layout and chosen not in SUBTITLE_FORMATS:
        raise SetupError("--max-line-chars and --max-lines are for --format srt and vtt.")
    rows = SelectedRows(reader, selection)
    target = ExportTarget(reader, rows, to, chosen, overwrite=overwrite)
    if chosen in SUBTITLE_FORMATS:
        transcripts.write_subtitles(target, layout or Layout())
    elif chosen == "rttm":
        transcripts.write_rttm(target)
    elif chosen == "nemo":
        _write_nemo(target, reference and reader.kept_column("--reference", reference), selection)
    elif selection.partition_by:
        parquet.write_partitions(target, selection.partition_by)
    elif chosen == "parquet":
        parquet.write_files(target, sizes)
    elif chosen == "coco":
        _write_coco(target, CocoAnnotations(reference) if reference else None)
    else:
        _write_text(target)
    target.result.left_out = dict(+rows.left_out)
    return target.result


def _write_nemo(target: ExportTarget, reference: str | None, selection: Selection) -> None:
    tables = target.tables([*target.reader.schema.names, UNIT])
    lines = nemo_lines(target.reader, tables, reference, selection.columns, target.rows.left_out)
    with target.staged() as path, path.open("wb") as file:
        formats.write_lines(lines, file)


def _write_text(target: ExportTarget) -> None:
    with target.staged() as path, path.open("wb") as file:
        if target.format == "csv":
            formats.write_csv(target.tables(), target.rows.schema, file)
        else:
            formats.write_jsonl(target.tables(), file)


def _write_coco(target: ExportTarget, annotations: CocoAnnotations | None) -> None:
    # With no annotations, an image's id is the number in its name, unless those repeat.
    by_number = False
    if not annotations:
        by_number = next(repeated_names(target.reader, formats.image_number), None) is None
    tables = target.tables(["id", "source", "error", "detections"])
    with target.staged() as path, path.open("wb") as file:
        skipped = formats.write_coco(tables, annotations, file, by_number=by_number)
    target.rows.left_out.update(skipped)
