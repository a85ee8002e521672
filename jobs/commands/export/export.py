"""Copies an output's rows into another format, in any store."""

import re
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import chain, count
from pathlib import Path
from typing import Literal, get_args

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import BaseModel

from shardwork.connectors import uris
from shardwork.connectors.errors import FatalError, SetupError
from shardwork.connectors.threads import thread_map
from shardwork.jobs.commands.buckets import repeated
from shardwork.jobs.commands.export import formats, subtitles
from shardwork.jobs.commands.review.pages import destination
from shardwork.jobs.commands.scoring.coco import Annotations
from shardwork.jobs.output.reader import UNIT, OutputReader

Format = Literal["parquet", "jsonl", "csv", "srt", "vtt", "coco"]

FILE_BYTES = 512 << 20
_GROUP_BYTES = 64 << 20
_TASKS = {"srt": "transcribe", "vtt": "transcribe", "coco": "detect"}


class Exported(BaseModel):
    destination: str
    format: str
    rows: int = 0
    files: int = 0
    left_out: dict[str, int] = {}
    warnings: list[str] = []


def export(
    location: str, to: str, format: Format | None, reference: str | None, overwrite: bool
) -> Exported:
    landed, extension = (
        OutputReader(location),
        uris.name(uris.redact(to)).rpartition(".")[2].lower(),
    )
    chosen = format or ("coco" if extension == "json" else extension)
    if chosen not in get_args(Format):
        raise SetupError(f"Give --format: one of {', '.join(get_args(Format))}.")
    if landed.task != _TASKS.get(chosen, landed.task):
        raise SetupError(f"--format {chosen} is for task: {_TASKS[chosen]}.")
    if reference and chosen != "coco":
        raise SetupError("--reference gives the ids for --format coco.")
    job = _Export(landed, to, chosen, extension, overwrite)
    if chosen in ("srt", "vtt"):
        job.write_subtitles()
    elif chosen == "parquet":
        job.write_parquet()
    else:
        job.write_text(Annotations(reference) if reference else None)
    return job.result


class _Export:
    def __init__(
        self, landed: OutputReader, to: str, format: str, extension: str, overwrite: bool
    ) -> None:
        self._landed, self._format = landed, format
        self._stores, self._uri = destination(to, landed)
        self._is_folder = format in ("srt", "vtt") or (format == "parquet" != extension)
        self._had_files = next(self._stores.list(self._uri + "/"), None) is not None
        is_folder = to.endswith("/") or self._had_files or self._is_local_folder()
        if is_folder and not self._is_folder:
            self._uri += f"/results.{'json' if format == 'coco' else format}"
        exists = self._stores.stat(self._uri) is not None
        if exists and self._is_folder:
            raise SetupError(f"{to} is a file, and --format {format} writes a folder.")
        if (exists or (self._is_folder and self._had_files)) and not overwrite:
            raise SetupError(
                f"{uris.display(self._uri)} exists. Choose another, or use --overwrite."
            )
        if overwrite:
            self._refuse_harm()
        self.result = Exported(
            destination=uris.display(self._uri), format=format, warnings=landed.caveat
        )

    def write_text(self, annotations: Annotations | None) -> None:
        with self._staged(self._uri) as path, path.open("wb") as file:
            if self._format == "coco":
                tables = self._tables(["id", "source", "error", "detections"])
                numbered = not (annotations or next(self._clashing(formats.image_number), None))
                self.result.left_out = dict(formats.write_coco(tables, annotations, numbered, file))
            elif self._format == "csv":
                formats.write_csv(self._tables(), self._landed.schema, file)
            else:
                formats.write_jsonl(self._tables(), file)

    def write_parquet(self) -> None:
        schema, groups = self._landed.schema.remove_metadata(), self._groups()
        first, written = next(groups, schema.empty_table()), set()
        for number in count():
            uri = f"{self._uri}/data-{number:05}.parquet" if self._is_folder else self._uri
            with (
                self._staged(uri) as path,
                pq.ParquetWriter(path, schema, compression="zstd") as file,
            ):
                for group in chain([first], groups):
                    file.write_table(group)
                    if self._is_folder and path.stat().st_size >= FILE_BYTES:
                        break
            written.add(uri)
            if (first := next(groups, None)) is None:
                break
        # Those of an earlier, larger export would double their rows.
        for old in list(self._stores.list(f"{self._uri}/data-")) if self._is_folder else ():
            if old.uri not in written and re.fullmatch(
                r"data-\d{5,}\.parquet", uris.below(self._uri, old.uri)
            ):
                self._stores.delete(old.uri)

    def write_subtitles(self) -> None:
        result, seen = self.result, Counter[str]()
        clashes = _Hashes(
            key for key, _ in self._clashing(lambda id: subtitles.key(subtitles.stem(id)))
        )

        def files() -> Iterator[tuple[str, bytes]]:
            for table in self._tables(["id", "source", "error", "text", "duration", "segments"]):
                for row in (row for batch in table.to_batches(256) for row in batch.to_pylist()):
                    seen["failed" if row["error"] else "untimed"] += bool(
                        row["error"] or (row["text"] and not row["segments"])
                    )
                    if not row["error"]:
                        name = subtitles.file_name(row, clashes, self._format)
                        yield f"{self._uri}/{name}", subtitles.subtitles(row, self._format).encode()

        result.files = sum(1 for _ in thread_map(lambda file: self._stores.write(*file), files()))
        result.left_out = {"failed row": seen["failed"]} if seen["failed"] else {}
        if seen["untimed"]:
            result.warnings.append(
                f"{seen['untimed']:,} of the rows have no segments, so each is one subtitle. "
                "For times, run the job with backend.timestamps: true."
            )
        if self._had_files:
            result.warnings.append(
                "Files of an earlier export stay, where no row has replaced them."
            )
        if clashes:
            result.warnings.append("Rows whose files would share a name got a suffix.")

    def _clashing(self, name: Callable[[str], object]) -> Iterator[tuple[str, int]]:
        ids = (table["id"].to_pylist() for table in self._landed.tables(["id"]))
        keys = (pa.table({"key": [str(name(id)) for id in some]}) for some in ids)
        return repeated(keys, "key", self._landed.summary.rows)

    def _refuse_harm(self) -> None:
        """Even --overwrite replaces no input, and puts nothing among an output's parts."""
        shown, plan = uris.display(self._uri), self._landed.state.plan
        if self._is_folder and uris.holds(self._uri, self._landed.output.uri):
            raise SetupError(f"{shown} holds the output. Choose a folder of its own.")
        place = (
            f"{self._uri}/data-"
            if self._format == "parquet" and self._is_folder
            else self._uri + "\n"
        )
        if any(
            (split.uri + "\n").startswith(place)
            for unit in plan.rows
            for split in plan.splits(unit)
        ):
            raise SetupError(f"{shown} has the job's own input. Choose another place.")

    def _tables(self, columns: list[str] | None = None) -> Iterator[pa.Table]:
        for table in self._landed.tables(columns):
            self.result.rows += len(table)
            yield table.drop_columns(UNIT)

    def _groups(self) -> Iterator[pa.Table]:
        waiting: list[pa.Table] = []
        for table in self._tables():
            waiting.append(table)
            if sum(one.nbytes for one in waiting) >= _GROUP_BYTES:
                yield pa.concat_tables(waiting)
                waiting = []
        if waiting:
            yield pa.concat_tables(waiting)

    @contextmanager
    def _staged(self, uri: str) -> Iterator[Path]:
        """A file appears whole, or not at all."""
        with tempfile.TemporaryDirectory(prefix="shardwork-") as folder:
            try:
                yield Path(folder, "export")
            except OSError as error:
                raise FatalError(f"{folder} cannot hold the file. Set TMPDIR. {error}") from error
            self._stores.upload(Path(folder, "export"), uri)
        self.result.files += 1

    def _is_local_folder(self) -> bool:
        return (
            uris.scheme(self._uri) == "file" and Path(self._uri.removeprefix(uris.LOCAL)).is_dir()
        )


class _Hashes:
    """A set of millions of names. One that is taken for another only gets a needless suffix."""

    def __init__(self, names: Iterable[str]) -> None:
        self._hashes = np.sort(np.fromiter(map(hash, names), np.int64))

    def __len__(self) -> int:
        return len(self._hashes)

    def __contains__(self, name: object) -> bool:
        at = self._hashes.searchsorted(hash(name))
        return bool(at < len(self) and self._hashes[at] == hash(name))
