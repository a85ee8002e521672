"""Stores a DataFrame, a table or a Ray Dataset inside its job's output, as a Parquet manifest.

Each is written once, to a folder of its own with the digest of its rows. The stored job names the
folder that counts, so a frame takes another's place in one step.
"""

import hashlib
import logging
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec
import pyarrow as pa

from shardwork.connectors import tables, uris
from shardwork.connectors.errors import FatalError, SetupError, describe
from shardwork.connectors.parts import FRAMES, write_part
from shardwork.connectors.stores.client import Stores
from shardwork.jobs.config.job import Job, with_absolute_paths
from shardwork.jobs.config.stores import stores_for
from shardwork.jobs.errors import ENDINGS
from shardwork.jobs.output import deletion
from shardwork.jobs.output.state import OutputFolder

_DIGEST = ".digest"
_FILE_BYTES = 256 << 20
_HASHED_ROWS = 4096
_DIGEST_BYTES = 16

_log = logging.getLogger(__name__)


class FrameJob(NamedTuple):
    """A job that reads a stored frame."""

    job: Job
    replaces: bool
    """Whether the output's rows are of another frame, and are to be redone."""


@contextmanager
def stored_frame(job: Job, frame: Any, *, overwrite: bool) -> Iterator[FrameJob]:
    """Store a frame, unless the output has it. Afterwards, only the one in use is kept."""
    if job.has_media and not job.input.media:
        raise SetupError("input.media must name the frame's column of paths or bytes.")
    if job.partition_by:
        raise SetupError("output.partition_by is for folders. Use `export --partition-by`.")
    output = _output_folder(job)
    output.check_no_foreign_files()
    earlier = _folder_in_use(output)
    has_rows = not overwrite and bool(output.part_versions())
    if has_rows and not earlier:
        raise SetupError("The output was made from files. Use another, or overwrite=True.")
    new = folder = f"{output.uri}/{FRAMES}/{uuid.uuid4().hex[:12]}"
    try:
        old_digest = earlier and output.own_stores.read_if_present(f"{earlier}/{_DIGEST}")
        store = _store_dataset if type(frame).__module__.startswith("ray.") else _store_table
        is_same = store(
            _FrameWriter(output.stores, new, job.input.id, job.input.allow_empty), frame, old_digest
        )
        is_changed = has_rows and not is_same
        if is_changed and job.input.on_change == "stop":
            raise FatalError(
                "The frame has changed since its rows were written. Set input.on_change to "
                "`by_id` to run only new ids, to `replace` to redo all rows, or to `keep`."
            )
        is_kept = is_changed and job.input.on_change == "keep"
        if is_kept:
            _log.warning("Warning: the frame has changed, and the output keeps to the earlier one.")
        if earlier and (is_same or is_kept):
            folder = earlier
        yield FrameJob(_reading(job, folder), is_changed and job.input.on_change == "replace")
    finally:
        with suppress(*ENDINGS):
            in_use = _folder_in_use(output)
            # Only a job.json that names another frame proves the earlier one unused.
            for unused in {new, in_use and earlier} - {None, in_use}:
                deletion.unused_frame(output.stores, str(unused))


def with_earlier_frame(job: Job) -> Job:
    """The job, reading the frame that its output was made from."""
    output = _output_folder(job)
    if not (folder := _folder_in_use(output)):
        raise SetupError("input.uri is missing, and the output was not made from a frame.")
    return _reading(job, folder)


def _output_folder(job: Job) -> OutputFolder:
    job = with_absolute_paths(job)
    return OutputFolder(stores_for(job, Stores()), uris.redact(job.output))


def _reading(job: Job, folder: str) -> Job:
    """A default id is relative to the root, and must not have the folder's random name."""
    given = job.input
    update = {
        "uri": [folder],
        "root": uris.parent(folder) if given.id else folder,
        "media_root": given.media_root or os.getcwd(),
    }
    return job.model_copy(update={"input": given.model_copy(update=update)})


def _folder_in_use(output: OutputFolder) -> str | None:
    stored = output.read_job_file()
    folder: str = stored.settings["input.uri"][0] if stored else ""
    is_frame = uris.name(uris.parent(folder)) == FRAMES
    return f"{output.uri}/{FRAMES}/{uris.name(folder)}" if is_frame else None


@dataclass(frozen=True)
class _FrameWriter:
    """Writes one frame's files. With ids, the order of its rows makes no difference."""

    stores: Stores
    folder: str
    id: str | None
    may_be_empty: bool

    def check_rows(self, has_rows: object) -> None:
        if not (has_rows or self.may_be_empty):
            raise SetupError("The frame has no rows. If that may be, set input.allow_empty.")

    def digest(self, table: pa.Table) -> int:
        """The sum of the rows' hashes, so that blocks can be hashed apart."""
        encode = msgspec.msgpack.Encoder(enc_hook=_plain_value, order="deterministic").encode
        rows = (row for batch in table.to_batches(_HASHED_ROWS) for row in batch.to_pylist())
        hashed = map(encode, rows if self.id else enumerate(rows))
        return sum(int.from_bytes(hashlib.sha256(row).digest()[:_DIGEST_BYTES]) for row in hashed)

    def write(self, table: pa.Table, name: str) -> None:
        write_part(self.stores, f"{self.folder}/{name}.pq", table)

    def write_block(self, block: pa.Table) -> pa.Table:
        """A task of Ray Data, which may run more than once."""
        self.write(block, name := uuid.uuid4().hex)
        return pa.table({"name": [name], "digest": [str(self.digest(block))]})


def _plain_value(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _store_table(writer: _FrameWriter, frame: Any, old_digest: object) -> bool:
    """Returns whether it is the frame that the output has, which is not written again."""
    try:
        table = _with_integer_ids(_as_table(frame), writer.id)
        writer.check_rows(len(table))
        digest = str(writer.digest(table)).encode()
        if digest == old_digest:
            return True
        for number, some in enumerate(tables.bounded_slices(table, _FILE_BYTES)):
            writer.write(some, f"frame-{number:05}" if number else "frame")
    except (pa.ArrowException, OverflowError, ValueError, TypeError) as error:
        raise SetupError(
            f"input: the frame cannot be stored as Parquet. Each column needs one type. "
            f"{describe(error)[:300]}"
        ) from None
    writer.stores.write(f"{writer.folder}/{_DIGEST}", digest)
    return False


def _store_dataset(writer: _FrameWriter, dataset: Any, old_digest: object) -> bool:
    """As `_store_table`. Ray's workers write the blocks, and the driver gets only their names."""
    if not writer.id:
        raise SetupError("A Ray Dataset needs input.id, since the order of its rows is not stable.")
    blocks = dataset.map_batches(writer.write_block, batch_size=None, batch_format="pyarrow")
    digests = {
        f"{writer.folder}/{row['name']}.pq": int(row["digest"]) for row in blocks.iter_rows()
    }
    found = {file.uri for file in writer.stores.list(f"{writer.folder}/")}
    if digests.keys() - found:
        raise SetupError(
            "output: for a Ray Dataset, use a bucket or a path that every node mounts."
        )
    writer.check_rows(any(digests.values()))
    deletion.spilled(writer.stores, found - digests.keys())
    digest = str(sum(digests.values())).encode()
    writer.stores.write(f"{writer.folder}/{_DIGEST}", digest)
    return digest == old_digest


def _with_integer_ids(table: pa.Table, id: str | None) -> pa.Table:
    """One missing id makes pandas hold all as floats, and 1.0 would be another id than 1."""
    if id in table.column_names and pa.types.is_floating(table[id].type):
        with suppress(pa.ArrowInvalid):
            return table.set_column(table.column_names.index(id), id, table[id].cast(pa.int64()))
    return table


def _as_table(frame: Any) -> pa.Table:
    package = type(frame).__module__.partition(".")[0]
    if isinstance(frame, list | tuple) and all(isinstance(row, dict) for row in frame):
        names = dict.fromkeys(name for row in frame for name in row)
        return pa.table({name: _column(name, frame) for name in names})
    if package == "pandas" and hasattr(frame, "columns"):
        return pa.Table.from_pandas(frame, preserve_index=any(frame.index.names))
    if package == "polars" and hasattr(frame, "to_arrow"):
        return frame.to_arrow()
    if hasattr(frame, "__arrow_c_stream__"):
        return pa.table(frame)
    raise SetupError(
        "input must be a pandas or Polars DataFrame, an Arrow table, a Ray Dataset or a list of "
        f"dicts, not {type(frame).__name__}. A path goes in the job's input.uri."
    )


def _column(name: str, rows: Any) -> pa.Array:
    values = (row.get(name) for row in rows)
    try:
        paths_as_text = [os.fspath(one) if isinstance(one, os.PathLike) else one for one in values]
        return pa.array(paths_as_text, from_pandas=True)
    except pa.ArrowException as error:
        raise ValueError(f"In {name!r}: {error}") from None
