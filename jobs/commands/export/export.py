"""Copies an output's rows into another format, in any store."""

import os
import re
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, Literal, get_args

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import BaseModel

from shardwork.connectors import uris
from shardwork.connectors.errors import FatalError, SetupError
from shardwork.connectors.text import counted
from shardwork.connectors.threads import thread_map
from shardwork.jobs.commands.destination import destination
from shardwork.jobs.commands.export import formats, subtitles
from shardwork.jobs.commands.export.cues import Layout
from shardwork.jobs.commands.export.nemo import nemo_lines
from shardwork.jobs.commands.export.selection import SelectedRows, Selection
from shardwork.jobs.commands.review.registry import reviewer_for
from shardwork.jobs.commands.scoring.coco import CocoAnnotations
from shardwork.jobs.output.database import repeated_keys
from shardwork.jobs.output.reader import BATCH_ROWS, UNIT, OutputReader

ExportFormat = Literal["parquet", "jsonl", "csv", "srt", "vtt", "rttm", "coco", "nemo"]

_SUBTITLE_FORMATS = ("srt", "vtt")
_PARQUET_FILE_NAME = re.compile(r"(?:[^/=]+=[^/]*/)*data-\d{5,}\.parquet")
_TABLE_FORMATS = ("parquet", "jsonl", "csv")
_MAX_PARTITIONS = 100_000
_NO_SELECTION = Selection()


@dataclass(frozen=True)
class ExportSizes:
    """The sizes in which an export reads rows and writes Parquet."""

    batch_rows: int = BATCH_ROWS
    row_group_bytes: int = 64 << 20
    file_bytes: int = 512 << 20


DEFAULT_SIZES = ExportSizes()


class ExportResult(BaseModel):
    """The result of `export`, as `--json` prints it."""

    destination: str
    format: str
    rows: int = 0
    files: int = 0
    left_out: dict[str, int] = {}
    warnings: list[str] = []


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
    extension = _extension(to)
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
    if layout and chosen not in _SUBTITLE_FORMATS:
        raise SetupError("--max-line-chars and --max-lines are for --format srt and vtt.")
    exporter = _Exporter(reader, selection, to, chosen, sizes, overwrite=overwrite)
    if chosen in _SUBTITLE_FORMATS:
        exporter.write_subtitles(layout or Layout())
    elif chosen == "rttm":
        exporter.write_rttm()
    elif chosen == "nemo":
        exporter.write_nemo(reference and reader.kept_column("--reference", reference))
    elif selection.partition_by:
        exporter.write_partitions(selection.partition_by)
    elif chosen == "parquet":
        exporter.write_parquet()
    elif chosen == "coco":
        exporter.write_coco(CocoAnnotations(reference) if reference else None)
    else:
        exporter.write_text()
    return exporter.finish()


class _Exporter:
    """Checks the destination of one export, and writes its files."""

    def __init__(
        self,
        reader: OutputReader,
        selection: Selection,
        to: str,
        format: str,
        sizes: ExportSizes,
        *,
        overwrite: bool,
    ) -> None:
        self._reader = reader
        self._selection = selection
        self._rows = SelectedRows(reader, selection)
        self._format = format
        self._sizes = sizes
        self._stores, self._uri = destination(to, reader)
        if format == "parquet":
            self._writes_folder = _extension(to) != "parquet"
        else:
            self._writes_folder = format in _SUBTITLE_FORMATS
        self._had_files = next(self._stores.list(self._uri + "/"), None) is not None
        names_folder = to.endswith("/") or self._had_files or self._is_local_folder()
        if names_folder and not self._writes_folder:
            self._uri += "/results.json" if format in ("coco", "nemo") else f"/results.{format}"
        is_file = self._stores.stat(self._uri) is not None
        if is_file and self._writes_folder:
            raise SetupError(f"{to} is a file, and --format {format} writes a folder.")
        name = uris.display(self._uri)
        if overwrite:
            self._check_safe_to_overwrite()
        elif is_file or (self._writes_folder and self._had_files):
            raise SetupError(f"{name} exists. Choose another, or use --overwrite.")
        self.result = ExportResult(destination=name, format=format, warnings=reader.warnings)

    def finish(self) -> ExportResult:
        self.result.left_out |= +self._rows.left_out
        return self.result

    def write_nemo(self, reference: str | None) -> None:
        tables = self._tables([*self._reader.schema.names, UNIT])
        lines = nemo_lines(
            self._reader, tables, reference, self._selection.columns, self._rows.left_out
        )
        with self._staged(self._uri) as path, path.open("wb") as file:
            formats.write_lines(lines, file)

    def write_partitions(self, keys: Sequence[str]) -> None:
        import pyarrow.dataset as ds

        schema, written = self._rows.schema, set()
        if nested := [key for key in keys if pa.types.is_nested(schema.field(key).type)]:
            raise SetupError(f"--partition-by: {nested[0]} has lists, and not single values.")
        if len(keys) == len(schema):
            raise SetupError("--partition-by leaves no column for the files. Add one to --columns.")
        with tempfile.TemporaryDirectory(prefix="shardwork-") as folder:
            parts = (batch for table in self._tables() for batch in table.to_batches())
            try:
                ds.write_dataset(
                    pa.RecordBatchReader.from_batches(schema, parts),
                    folder,
                    format="parquet",
                    partitioning=list(keys),
                    partitioning_flavor="hive",
                    file_options=ds.ParquetFileFormat().make_write_options(compression="zstd"),
                    max_partitions=_MAX_PARTITIONS,
                    max_open_files=128,
                )
            except (pa.ArrowException, OSError) as error:
                raise FatalError(
                    f"--partition-by: the folders cannot be written. {error}"
                ) from error
            for place, _, names in os.walk(folder):
                for number, name in enumerate(sorted(names)):
                    uri = f"{self._uri}{place.removeprefix(folder)}/data-{number:05}.parquet"
                    self._stores.upload(Path(place, name), uri)
                    written.add(uri)
        self.result.files = len(written)
        self._delete_stale_parquet(written, keys)

    def write_text(self) -> None:
        with self._staged(self._uri) as path, path.open("wb") as file:
            if self._format == "csv":
                formats.write_csv(self._tables(), self._rows.schema, file)
            else:
                formats.write_jsonl(self._tables(), file)

    def write_coco(self, annotations: CocoAnnotations | None) -> None:
        # With no annotations, an image's id is the number in its name, unless those repeat.
        by_number = False
        if not annotations:
            by_number = next(self._repeated_names(formats.image_number), None) is None
        tables = self._tables(["id", "source", "error", "detections"])
        with self._staged(self._uri) as path, path.open("wb") as file:
            skipped = formats.write_coco(tables, annotations, file, by_number=by_number)
        self.result.left_out = dict(skipped)

    def write_parquet(self) -> None:
        schema = self._rows.schema
        groups = self._row_groups()
        first_group = next(groups, schema.empty_table())
        written: set[str] = set()
        while first_group is not None:
            uri = self._uri
            if self._writes_folder:
                uri += f"/data-{len(written):05}.parquet"
            with (
                self._staged(uri) as path,
                pq.ParquetWriter(path, schema, compression="zstd") as file,
            ):
                for group in chain([first_group], groups):
                    file.write_table(group)
                    if self._writes_folder and path.stat().st_size >= self._sizes.file_bytes:
                        break
            written.add(uri)
            first_group = next(groups, None)
        if self._writes_folder:
            self._delete_stale_parquet(written)

    def write_rttm(self) -> None:
        collisions = self._collisions(subtitles.recording_name)
        unlabelled = lines = 0
        with self._staged(self._uri) as path, path.open("w", encoding="utf-8") as file:
            for row in self._transcripts():
                name = subtitles.unique(subtitles.recording_name(row["id"]), row, collisions)
                turns = list(subtitles.rttm_lines(row, name))
                file.writelines(turns)
                lines += len(turns)
                unlabelled += bool(row["text"] and not turns)
            if unlabelled and not lines:
                raise SetupError(
                    "No row has speakers. Run the job with backend.channels: split, or with a "
                    "speakers step."
                )
        if unlabelled:
            self.result.left_out["row without speakers"] = unlabelled

    def write_subtitles(self, layout: Layout) -> None:
        result = self.result
        counts = Counter[str]()
        collisions = self._collisions(subtitles.stem)

        def files() -> Iterator[tuple[str, bytes]]:
            for row in self._transcripts():
                if row["text"] and not row["segments"]:
                    counts["untimed"] += 1
                name = subtitles.unique(subtitles.stem(row["id"]), row, collisions)
                text = subtitles.render(row, self._format, layout)
                yield f"{self._uri}/{name}.{self._format}", text.encode()

        result.files = sum(1 for _ in thread_map(lambda file: self._stores.write(*file), files()))
        if counts["untimed"]:
            result.warnings.append(
                f"{counts['untimed']:,} of the rows have no segments, so their times are guessed. "
                "For true ones, run the job with backend.timestamps: true."
            )
        if self._had_files:
            result.warnings.append("Files of an earlier export stay, unless a row replaced them.")

    def _transcripts(self) -> Iterator[dict[str, Any]]:
        """The rows that have succeeded."""
        columns = ["id", "source", "error", "text", "duration", "segments"]
        tables = self._tables([name for name in columns if name in self._reader.schema.names])
        for row in formats.iter_rows(tables, batch_rows=256):
            if row["error"]:
                self._rows.left_out["failed row"] += 1
            else:
                yield row

    def _collisions(self, name_of: Callable[[str], str]) -> "_NameSet":
        names = _NameSet(self._repeated_names(lambda id: subtitles.collision_key(name_of(id))))
        if names:
            self.result.warnings.append("Rows that would share a name got a suffix.")
        return names

    def _repeated_names(self, name_of: Callable[[str], object]) -> Iterator[str]:
        """Yield the names that `name_of` gives to the ids of more than one row."""

        def names(table: pa.Table) -> pa.Array:
            return pa.array([str(name_of(id)) for id in table["id"].to_pylist()], pa.string())

        return (name for name, _ in repeated_keys(map(names, self._reader.tables(["id"]))))

    def _delete_stale_parquet(self, written: set[str], keys: Sequence[str] = ()) -> None:
        """Delete the extra files of an earlier, larger export, which would duplicate rows.

        Those in folders of other `keys` may be an export of their own.
        """
        others = 0
        for file in list(self._stores.list(f"{self._uri}/")):
            name = uris.below(self._uri, file.uri)
            if file.uri in written or not _PARQUET_FILE_NAME.fullmatch(name):
                continue
            if [folder.partition("=")[0] for folder in name.split("/")[:-1]] in ([], list(keys)):
                self._stores.delete(file.uri)
            else:
                others += 1
        if others:
            self.result.warnings.append(
                f"{counted(others, 'file')} of another export, in key=value folders, stayed there."
            )

    def _check_safe_to_overwrite(self) -> None:
        """Refuse, even with --overwrite, to replace an input or to write around the output."""
        name = uris.display(self._uri)
        if self._writes_folder and uris.holds(self._uri, self._reader.output.uri):
            raise SetupError(f"{name} holds the output. Choose a folder of its own.")
        plan = self._reader.state.plan
        inputs = (split.uri for unit in plan.rows for split in plan.splits(unit))
        if self._format == "parquet" and self._writes_folder:
            replaces_input = any(
                uri.startswith(f"{self._uri}/data-")
                or _PARQUET_FILE_NAME.fullmatch(uris.below(self._uri, uri))
                for uri in inputs
            )
        else:
            replaces_input = self._uri in inputs
        if replaces_input:
            raise SetupError(f"{name} has the job's own input. Choose another place.")

    def _tables(self, columns: list[str] | None = None) -> Iterator[pa.Table]:
        for table in self._rows.tables(columns):
            self.result.rows += len(table)
            yield table

    def _row_groups(self) -> Iterator[pa.Table]:
        buffered: list[pa.Table] = []
        for table in self._tables():
            buffered.append(table)
            if sum(table.nbytes for table in buffered) >= self._sizes.row_group_bytes:
                yield pa.concat_tables(buffered)
                buffered = []
        if buffered:
            yield pa.concat_tables(buffered)

    @contextmanager
    def _staged(self, uri: str) -> Iterator[Path]:
        """Yield a local path and upload it afterwards, so that the file appears atomically."""
        with tempfile.TemporaryDirectory(prefix="shardwork-") as folder:
            path = Path(folder, "export")
            try:
                yield path
            except OSError as error:
                raise FatalError(f"{folder} cannot hold the file. Set TMPDIR. {error}") from error
            self._stores.upload(path, uri)
        self.result.files += 1

    def _is_local_folder(self) -> bool:
        is_local = uris.scheme(self._uri) == "file"
        return is_local and Path(self._uri.removeprefix(uris.LOCAL)).is_dir()


class _NameSet:
    """A set of millions of names, held as hashes. A false match only adds a needless suffix."""

    def __init__(self, names: Iterable[str]) -> None:
        self._hashes = np.sort(np.fromiter(map(hash, names), np.int64))

    def __len__(self) -> int:
        return len(self._hashes)

    def __contains__(self, name: object) -> bool:
        index = self._hashes.searchsorted(hash(name))
        return bool(index < len(self) and self._hashes[index] == hash(name))


def _extension(location: str) -> str:
    return uris.name(uris.redact(location)).rpartition(".")[2].lower()
