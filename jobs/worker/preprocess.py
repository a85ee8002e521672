"""The CPU stage: validates and encodes an order's rows into a shard."""

import pickle
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import pyarrow as pa

from shardwork.connectors.errors import FatalError, RowError, describe
from shardwork.connectors.media import EmbeddedMedia, Media, fetch
from shardwork.connectors.stores.outage import OutageProbe
from shardwork.connectors.threads import thread_map
from shardwork.inference.tasks.base import RowInput
from shardwork.jobs.messages import RunContext, Shard, WorkItem
from shardwork.jobs.output.schema import kept_array, kept_column
from shardwork.jobs.worker.jsonl_fast_path import encode_sound
from shardwork.jobs.worker.read import Row, media_uris, rows_to_run
from shardwork.jobs.worker.watchdog import Watchdog


def encode(context: RunContext, work: WorkItem, watchdog: Watchdog | None) -> Shard:
    if context.output.stores.tuning.jsonl_fast_path and (shard := encode_sound(context, work)):
        return shard
    rows = rows_to_run(context, work)
    if work.take is not None and work.take < len(rows):
        rows, work = rows[: work.take], replace(work, is_complete=False)
    kept = _kept_columns(context, rows)
    task, room = context.task, context.output.stores.tuning.shard_bytes
    items: list[bytes | None] = [None] * len(rows)
    efforts = [0] * len(rows)
    for index, error in watchdog.verdict.poison_rows.items() if watchdog else ():
        rows[index].request = error
    for index, media in _with_media(context, rows):
        row = rows[index]
        assert isinstance(row.request, RowInput)
        if isinstance(media, RowError):
            row.request = media
            continue
        try:
            if media is None or watchdog is None:
                item, efforts[index] = task.encode(row.request, media, room)
            else:
                with watchdog.watch([index]):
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
        "error_message": pa.array(
            [error and context.message(error) for error in errors], pa.string()
        ),
        **kept,
        "item": pa.array(items, pa.large_binary()),
        "effort": pa.array(efforts, pa.int64()),
    }
    return Shard(work, pa.table(columns))


def _kept_columns(context: RunContext, rows: Sequence[Row]) -> dict[str, Any]:
    """A row with a value that does not fit its declared type fails."""
    columns = {}
    for position, name in enumerate(context.job.input.keep):
        column = context.schema.field(kept_column(name))
        values = [row.kept[position] for row in rows]
        columns[column.name], unfit = kept_array(values, column.type)
        for index in unfit:
            message = f"The kept field {name!r} is not {column.type}: {str(values[index])[:40]!r}."
            if isinstance(rows[index].request, RowInput):
                rows[index].request = RowError("invalid_record", message)
    return columns


def _with_media(
    context: RunContext, rows: Sequence[Row]
) -> Iterator[tuple[int, Media | RowError | None]]:
    """Each good row with its media. Slices of one recording share one fetch."""
    by_uri: dict[str, list[int]] = defaultdict(list)
    for index, row in enumerate(rows):
        if isinstance(row.request, RowError):
            continue
        if isinstance(row.media, str):
            by_uri[row.media].append(index)
        else:
            yield index, None if row.media is None else EmbeddedMedia(row.media)

    def witnesses() -> list[str]:
        return [
            *by_uri,
            *(u for split in context.witnesses for u in media_uris(stores, context.job, split)),
        ]

    stores = context.output.stores
    fetched = thread_map(partial(fetch, stores, OutageProbe(stores, witnesses)), by_uri)
    for indices, media in zip(by_uri.values(), fetched, strict=True):
        yield from ((index, media) for index in indices)
