"""Validates and preprocesses a unit's rows into a shard."""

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
from shardwork.inference.rows import RowInput
from shardwork.jobs.messages import RunContext, Shard, WorkItem
from shardwork.jobs.output.schema import kept_array, kept_column
from shardwork.jobs.worker.jsonl_fast_path import preprocess_valid_lines
from shardwork.jobs.worker.read import Row, media_uris, rows_to_run
from shardwork.jobs.worker.watchdog import Watchdog


def preprocess(context: RunContext, work: WorkItem, watchdog: Watchdog | None) -> Shard:
    """The shard of a work item. Raises FileChanged if a record file is not as it was planned."""
    if shard := preprocess_valid_lines(context, work):
        return shard
    rows = rows_to_run(context, work)
    if work.limit is not None and work.limit < len(rows):
        rows = rows[: work.limit]
        work = replace(work, is_complete=False)
    kept = _kept_columns(context, rows)
    if watchdog:
        for index, error in watchdog.plan.poison_rows.items():
            rows[index].input = error
    items, sort_keys = _encode_items(context, rows, watchdog)
    errors = [row.input if isinstance(row.input, RowError) else None for row in rows]
    messages = [error and context.message(error) for error in errors]
    columns = {
        "id": pa.array([row.id for row in rows], pa.string()),
        "source": pa.array([row.source for row in rows], pa.string()),
        "error": pa.array([error and error.cause for error in errors], pa.string()),
        "error_message": pa.array(messages, pa.string()),
        **kept,
        "item": pa.array(items, pa.large_binary()),
        "sort_key": pa.array(sort_keys, pa.int64()),
    }
    return Shard(work, pa.table(columns))


def _encode_items(
    context: RunContext, rows: Sequence[Row], watchdog: Watchdog | None
) -> tuple[list[bytes | None], list[int]]:
    """Each row's pickled item and sort key. A row that cannot be encoded gets its error."""
    encode = context.backend.preprocessor(context.pin).encode
    byte_budget = context.output.stores.tuning.shard_bytes
    items: list[bytes | None] = [None] * len(rows)
    sort_keys = [0] * len(rows)
    for index, media in _with_media(context, rows):
        row = rows[index]
        assert isinstance(row.input, RowInput)
        if isinstance(media, RowError):
            row.input = media
            continue
        try:
            if media is None or watchdog is None:
                item, sort_keys[index] = encode(row.input, media, byte_budget)
            else:
                with watchdog.watch([index]):
                    item, sort_keys[index] = encode(row.input, media, byte_budget)
            items[index] = pickled = pickle.dumps(item, pickle.HIGHEST_PROTOCOL)
            byte_budget = max(byte_budget - len(pickled), 0)
        except RowError as error:
            row.input = error
        except (FatalError, ImportError):
            raise
        except MemoryError:
            row.input = RowError("unavailable", "The worker ran out of memory while decoding.")
        except Exception as error:
            # Decoders raise all manner of errors on damaged files.
            row.input = RowError("corrupt", describe(error))
    return items, sort_keys


def _kept_columns(context: RunContext, rows: Sequence[Row]) -> dict[str, Any]:
    """The `input_*` columns. A row with a value that does not fit its declared type fails."""
    columns = {}
    for position, name in enumerate(context.job.input.keep):
        column = context.schema.field(kept_column(name))
        values = [row.kept[position] for row in rows]
        columns[column.name], unfit = kept_array(values, column.type)
        for index in unfit:
            message = f"The kept field {name!r} is not {column.type}: {str(values[index])[:40]!r}."
            if isinstance(rows[index].input, RowInput):
                rows[index].input = RowError("invalid_record", message)
    return columns


def _with_media(
    context: RunContext, rows: Sequence[Row]
) -> Iterator[tuple[int, Media | RowError | None]]:
    """Each good row's position, with its prefetched media. Slices of one file share one fetch."""
    stores = context.output.stores
    by_uri: dict[str, list[int]] = defaultdict(list)
    for index, row in enumerate(rows):
        if isinstance(row.input, RowError):
            continue
        if isinstance(row.media, str):
            by_uri[row.media].append(index)
        else:
            yield index, None if row.media is None else EmbeddedMedia(row.media)

    def other_objects() -> list[str]:
        found = list(by_uri)
        for split in context.probe_splits:
            found += media_uris(stores, context.job, split)
        return found

    fetched = thread_map(partial(fetch, stores, OutageProbe(stores, other_objects)), by_uri)
    for indices, media in zip(by_uri.values(), fetched, strict=True):
        for index in indices:
            yield index, media
