"""The CPU stage: validates and encodes an order's rows into a shard."""

import pickle
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import pyarrow as pa

from shardwork.connectors.errors import FatalError, RowError, describe
from shardwork.connectors.media import Embedded, Media, fetch
from shardwork.connectors.stores.outage import Witnesses
from shardwork.connectors.threads import overlapped
from shardwork.inference.tasks.base import Request
from shardwork.jobs.messages import Order, Shard, Work
from shardwork.jobs.output.schema import kept_array, kept_column
from shardwork.jobs.worker.jsonl_fast_path import encode_sound
from shardwork.jobs.worker.read import Row, media_uris, rows_to_run
from shardwork.jobs.worker.watchdog import Guard

SHARD_BYTES = 256 << 20
"""Past this, items refer to their media, and the model's worker reads it."""


def encode(work: Work, order: Order, guard: Guard | None) -> Shard:
    if shard := encode_sound(work, order):
        return shard
    rows = rows_to_run(work, order)
    if order.take is not None and order.take < len(rows):
        rows, order = rows[: order.take], replace(order, closes=False)
    kept = _kept_columns(work, rows)
    task, room = work.task, SHARD_BYTES
    items: list[bytes | None] = [None] * len(rows)
    efforts = [0] * len(rows)
    for index, error in guard.verdict.condemned.items() if guard else ():
        rows[index].request = error
    for index, media in _with_media(work, rows):
        row = rows[index]
        assert isinstance(row.request, Request)
        if isinstance(media, RowError):
            row.request = media
            continue
        try:
            if media is None or guard is None:
                item, efforts[index] = task.encode(row.request, media, room)
            else:
                with guard.holding([index]):
                    item, efforts[index] = task.encode(row.request, media, room)
            items[index] = packed = pickle.dumps(item, pickle.HIGHEST_PROTOCOL)
            room = max(room - len(packed), 0)
        except RowError as error:
            row.request = error
        except (FatalError, ImportError):
            raise
        except MemoryError:
            row.request = RowError("unavailable", "The worker ran out of memory while decoding.")
        except Exception as error:
            # Decoders raise all manner of errors on damaged files.
            row.request = RowError("corrupt", describe(error))
    errors = [row.request if isinstance(row.request, RowError) else None for row in rows]
    columns = {
        "id": pa.array([row.id for row in rows], pa.string()),
        "source": pa.array([row.source for row in rows], pa.string()),
        "error": pa.array([error and error.cause for error in errors], pa.string()),
        "error_message": pa.array([error and work.message(error) for error in errors], pa.string()),
        **kept,
        "item": pa.array(items, pa.large_binary()),
        "effort": pa.array(efforts, pa.int64()),
    }
    return Shard(order, pa.table(columns))


def _kept_columns(work: Work, rows: Sequence[Row]) -> dict[str, Any]:
    """A row with a value that does not fit its declared type fails."""
    columns = {}
    for position, name in enumerate(work.job.input.keep):
        column = work.schema.field(kept_column(name))
        values = [row.kept[position] for row in rows]
        columns[column.name], unfit = kept_array(values, column.type)
        for index in unfit:
            message = f"The kept field {name!r} is not {column.type}: {str(values[index])[:40]!r}."
            if isinstance(rows[index].request, Request):
                rows[index].request = RowError("invalid_record", message)
    return columns


def _with_media(work: Work, rows: Sequence[Row]) -> Iterator[tuple[int, Media | RowError | None]]:
    """Each good row with its media. Slices of one recording share one fetch."""
    by_uri: dict[str, list[int]] = defaultdict(list)
    for index, row in enumerate(rows):
        if isinstance(row.request, RowError):
            continue
        if isinstance(row.media, str):
            by_uri[row.media].append(index)
        else:
            yield index, None if row.media is None else Embedded(row.media)

    def witnesses() -> list[str]:
        return [
            *by_uri,
            *(u for piece in work.witnesses for u in media_uris(stores, work.job, piece)),
        ]

    stores = work.output.stores
    fetched = overlapped(partial(fetch, stores, Witnesses(stores, witnesses)), by_uri)
    for indices, media in zip(by_uri.values(), fetched, strict=True):
        yield from ((index, media) for index in indices)
