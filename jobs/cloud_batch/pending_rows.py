"""Stages a shard's requests in the bucket, and keeps in the output a ticket to land its rows by.

A ticket is the shard without its items. Ids and kept fields stay in it, and are never staged.
"""

import json
import pickle
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import pyarrow as pa

from shardwork.connectors import uris
from shardwork.connectors.cloud_batch.service import KEY
from shardwork.connectors.endpoints.calls import Call
from shardwork.connectors.errors import RowError
from shardwork.connectors.media import StoredMedia
from shardwork.connectors.parts import read_part, write_part
from shardwork.connectors.stores.client import Stores
from shardwork.connectors.threads import thread_map
from shardwork.inference.endpoints.requests import Chunk, RequestEncoder, RowRequest
from shardwork.inference.tasks.base import RowInput
from shardwork.jobs.messages import RunContext, Shard, UnitResult
from shardwork.jobs.output.counts import RowCounts

_ASKED = "asked"


class StagedRow(NamedTuple):
    """A row's requests, without their bytes."""

    upload: RowRequest
    chunks: list[Chunk]
    keys: list[str]


@dataclass(frozen=True)
class PendingRows:
    table: pa.Table
    rows: dict[int, StagedRow]
    is_complete: bool
    redo: frozenset[str]

    @classmethod
    def read(cls, stores: Stores, uri: str) -> "PendingRows":
        table = read_part(stores, uri)
        work = json.loads(table.schema.metadata[b"order"])
        cells = enumerate(table[_ASKED].to_pylist())
        rows = {row: _asked(json.loads(cell)) for row, cell in cells if cell}
        return cls(table, rows, work["closes"], frozenset(work["redo"]))

    @property
    def keys(self) -> list[str]:
        return [key for asked in self.rows.values() for key in asked.keys]


def lines_file(folder: str, name: str) -> str:
    return f"{folder}/in/{name}.jsonl"


def stage_requests(context: RunContext, task: RequestEncoder, shard: Shard) -> UnitResult:
    """Its receipt names the ticket."""
    assert context.cloud_folder
    stores, unit, table = context.output.stores, shard.work.unit, shard.table
    asked: list[str | None] = [None] * len(table)
    causes, messages = table["error"].to_pylist(), table["error_message"].to_pylist()

    def stage(row: int) -> list[bytes]:
        try:
            upload, lines = pickle.loads(table["item"][row].as_py()), list[bytes]()
            chunks = list(_staged(context, task, upload, f"{unit}-{row}", lines))
        except RowError as error:
            causes[row], messages[row] = error.cause, context.message(error)
            return []
        language = upload.request and upload.request.language
        asked[row] = json.dumps({"known": upload.known, "language": language, "portions": chunks})
        return lines

    good = [row for row, cause in enumerate(causes) if not cause]
    each = thread_map(stage, good) if task.wire.request.encoding == "raw" else map(stage, good)
    if data := b"".join(line for lines in each for line in lines):
        stores.write(lines_file(context.cloud_folder, unit), data)
    columns = {name: table[name] for name in table.column_names if name not in ("item", "effort")}
    texts = {"error": causes, "error_message": messages, _ASKED: asked}
    columns |= {name: pa.array(values, pa.string()) for name, values in texts.items()}
    work = json.dumps({"closes": shard.work.is_complete, "redo": sorted(shard.work.redo)})
    ticket = f"{context.staging}/{uuid.uuid4().hex}"
    write_part(stores, ticket, pa.table(columns, metadata={"order": work}))
    return UnitResult(unit, ticket, False, RowCounts(), RowCounts())


def _staged(
    context: RunContext, task: RequestEncoder, upload: RowRequest, name: str, lines: list[bytes]
) -> Iterator[list[Any]]:
    """A request that is a whole object has its URI as its key."""
    assert context.cloud_folder
    chunks = task.chunks(upload, task.max_bytes) if upload.chunks is None else upload.chunks
    for number, chunk in enumerate(chunks):
        key, body = f"{name}-{number}", chunk.entry.body
        if task.wire.request.encoding != "raw":
            if b"\n" in body:
                message = "The request holds a line break, and a batch service reads one a line."
                raise RowError("invalid_record", message)
            lines.append(
                (_keyed(key, body) if context.job.backend.type == "vertex-batch" else body) + b"\n"
            )
        elif chunk.original and (uri := _reusable_uri(upload, context.cloud_folder)):
            key = uri
        else:
            context.output.stores.write(key := f"{context.cloud_folder}/in/{key}", body)
        yield [key, chunk.entry.content_type, chunk.start, chunk.seconds, *chunk.size]


def _reusable_uri(upload: RowRequest, folder: str) -> str | None:
    """The media's URI, if it is in the staging bucket under a name that a list can hold."""
    uri = upload.media.uri if isinstance(upload.media, StoredMedia) else ""
    same = (uris.scheme(uri), uris.split(uri)[0]) == (uris.scheme(folder), uris.split(folder)[0])
    plain = uri.isprintable() and not any(mark in uri for mark in "*?[")
    return uri if same and plain and "//" not in uris.split(uri)[1] else None


def _keyed(key: str, body: bytes) -> bytes:
    if not body.startswith(b"{"):
        message = "Vertex needs an object to carry the row's key. Let request.body give one."
        raise RowError("invalid_record", message)
    # Last, so that it wins over a field of the same name.
    return b'%s%s"%s":"%s"}' % (body[:-1], b"," * (body != b"{}"), KEY.encode(), key.encode())


def _asked(stored: dict[str, Any]) -> StagedRow:
    upload = RowRequest(None, stored["known"], RowInput({}, language=stored["language"]))
    chunks = [
        Chunk(Call(b"", content_type), start, seconds, (width, height))
        for _, content_type, start, seconds, width, height in stored["portions"]
    ]
    return StagedRow(upload, chunks, [chunk[0] for chunk in stored["portions"]])
