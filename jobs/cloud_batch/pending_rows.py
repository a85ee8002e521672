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
from shardwork.connectors.media import Stored
from shardwork.connectors.parts import read_part, write_part
from shardwork.connectors.stores import Stores
from shardwork.connectors.threads import overlapped
from shardwork.inference.endpoints.requests import Portion, Upload, Uploading
from shardwork.inference.tasks.base import Request
from shardwork.jobs.messages import Receipt, Shard, Work
from shardwork.jobs.output.counts import Tally

_ASKED = "asked"


class Asked(NamedTuple):
    """A row's requests, without their bytes."""

    upload: Upload
    portions: list[Portion]
    keys: list[str]


@dataclass(frozen=True)
class Ticket:
    table: pa.Table
    rows: dict[int, Asked]
    closes: bool
    redo: frozenset[str]

    @classmethod
    def read(cls, stores: Stores, uri: str) -> "Ticket":
        table = read_part(stores, uri)
        order = json.loads(table.schema.metadata[b"order"])
        cells = enumerate(table[_ASKED].to_pylist())
        rows = {row: _asked(json.loads(cell)) for row, cell in cells if cell}
        return cls(table, rows, order["closes"], frozenset(order["redo"]))

    @property
    def keys(self) -> list[str]:
        return [key for asked in self.rows.values() for key in asked.keys]


def lines_file(folder: str, name: str) -> str:
    return f"{folder}/in/{name}.jsonl"


def stage_requests(work: Work, task: Uploading, shard: Shard) -> Receipt:
    """Its receipt names the ticket."""
    assert work.cloud_folder
    stores, unit, table = work.output.stores, shard.order.unit, shard.table
    asked: list[str | None] = [None] * len(table)
    causes, messages = table["error"].to_pylist(), table["error_message"].to_pylist()

    def stage(row: int) -> list[bytes]:
        try:
            upload, lines = pickle.loads(table["item"][row].as_py()), list[bytes]()
            portions = list(_staged(work, task, upload, f"{unit}-{row}", lines))
        except RowError as error:
            causes[row], messages[row] = error.cause, work.message(error)
            return []
        language = upload.request and upload.request.language
        asked[row] = json.dumps({"known": upload.known, "language": language, "portions": portions})
        return lines

    good = [row for row, cause in enumerate(causes) if not cause]
    each = overlapped(stage, good) if task.wire.request.encoding == "raw" else map(stage, good)
    if data := b"".join(line for lines in each for line in lines):
        stores.write(lines_file(work.cloud_folder, unit), data)
    columns = {name: table[name] for name in table.column_names if name not in ("item", "effort")}
    texts = {"error": causes, "error_message": messages, _ASKED: asked}
    columns |= {name: pa.array(values, pa.string()) for name, values in texts.items()}
    order = json.dumps({"closes": shard.order.closes, "redo": sorted(shard.order.redo)})
    ticket = f"{work.staging}/{uuid.uuid4().hex}"
    write_part(stores, ticket, pa.table(columns, metadata={"order": order}))
    return Receipt(unit, ticket, False, Tally(), Tally())


def _staged(
    work: Work, task: Uploading, upload: Upload, name: str, lines: list[bytes]
) -> Iterator[list[Any]]:
    """A request that is a whole object has its URI as its key."""
    assert work.cloud_folder
    portions = (
        task.portions(upload, task.most_bytes) if upload.portions is None else upload.portions
    )
    for number, portion in enumerate(portions):
        key, body = f"{name}-{number}", portion.entry.body
        if task.wire.request.encoding != "raw":
            if b"\n" in body:
                message = "The request holds a line break, and a batch service reads one a line."
                raise RowError("invalid_record", message)
            lines.append(
                (_keyed(key, body) if work.job.backend.type == "vertex-batch" else body) + b"\n"
            )
        elif portion.original and (uri := _at_hand(upload, work.cloud_folder)):
            key = uri
        else:
            work.output.stores.write(key := f"{work.cloud_folder}/in/{key}", body)
        yield [key, portion.entry.content_type, portion.start, portion.seconds, *portion.size]


def _at_hand(upload: Upload, folder: str) -> str | None:
    """The media's URI, if it is in the staging bucket under a name that a list can hold."""
    uri = upload.media.uri if isinstance(upload.media, Stored) else ""
    same = (uris.scheme(uri), uris.split(uri)[0]) == (uris.scheme(folder), uris.split(folder)[0])
    plain = uri.isprintable() and not any(mark in uri for mark in "*?[")
    return uri if same and plain and "//" not in uris.split(uri)[1] else None


def _keyed(key: str, body: bytes) -> bytes:
    if not body.startswith(b"{"):
        message = "Vertex needs an object to carry the row's key. Let request.body give one."
        raise RowError("invalid_record", message)
    # Last, so that it wins over a field of the same name.
    return b'%s%s"%s":"%s"}' % (body[:-1], b"," * (body != b"{}"), KEY.encode(), key.encode())


def _asked(stored: dict[str, Any]) -> Asked:
    upload = Upload(None, stored["known"], Request({}, language=stored["language"]))
    portions = [
        Portion(Call(b"", content_type), start, seconds, (width, height))
        for _, content_type, start, seconds, width, height in stored["portions"]
    ]
    return Asked(upload, portions, [portion[0] for portion in stored["portions"]])
