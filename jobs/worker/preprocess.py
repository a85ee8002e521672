"""Validates and preprocesses a unit's rows into a shard."""

from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from shardwork.connectors.errors import FatalError, RowError, describe
from shardwork.connectors.media import EmbeddedMedia, Media, fetch
from shardwork.connectors.stores.outage import OutageProbe
from shardwork.connectors.threads import prefetch
from shardwork.connectors.uris import LOCAL
from shardwork.inference.rows import RowInput
from shardwork.jobs.messages import ItemStore, RunContext, Shard, WorkItem
from shardwork.jobs.output.schema import input_columns
from shardwork.jobs.worker.items import ArrowItems, ObjectItems, RecordItems
from shardwork.jobs.worker.media_rows import Row, media_uris
from shardwork.jobs.worker.read import first_rows, rows_to_run
from shardwork.jobs.worker.watchdog import Watchdog
from shardwork.jobs.worker.write import with_errors


def preprocess(context: RunContext, work: WorkItem, watchdog: Watchdog | None) -> Shard:
    """The shard of a work item. Raises FileChanged if a record file is not as it was planned."""
    found = rows_to_run(context, work)
    if work.limit is not None and work.limit < sum(map(len, found)):
        found = first_rows(found, work.limit)
        work = replace(work, is_complete=False)
    errors: dict[int, RowError] = {}
    count = 0
    for rows in found:
        errors |= {count + index: error for index, error in rows.errors.items()}
        count += len(rows)

    data: list[Any] = [rows.data for rows in found]
    items: ItemStore
    sort_keys = None
    if not context.takes_records:
        if watchdog:
            errors |= watchdog.plan.poison_rows
        all_rows = [row for some in data for row in some]
        objects, sort_keys = _encode_items(context, all_rows, errors, watchdog)
        items = ObjectItems(objects)
    elif context.input_schema:
        items = ArrowItems(pa.Table.from_batches(data, context.input_schema))
    else:
        items = RecordItems(data)

    schema = input_columns(context.job, context.schema)
    read = pa.schema([field for field in schema if field.name not in ("error", "error_message")])
    table = pa.Table.from_batches([rows.columns for rows in found], read)
    for name in ("error", "error_message"):
        table = table.add_column(schema.get_field_index(name), name, pa.nulls(count, pa.string()))
    return Shard(work, with_errors(context, table, errors), items, sort_keys)


def _encode_items(
    context: RunContext, rows: Sequence[Row], errors: dict[int, RowError], watchdog: Watchdog | None
) -> tuple[list[Any], np.ndarray]:
    """Each row's item and sort key. A row that cannot be encoded is added to `errors`."""
    encode = context.backend.preprocessor(context.pin).encode
    byte_budget = context.output.stores.tuning.shard_bytes
    items: list[Any] = [None] * len(rows)
    sort_keys = np.zeros(len(rows), np.int64)
    for index, media in _with_media(context, rows, errors):
        input = rows[index].input
        assert isinstance(input, RowInput)
        if isinstance(media, RowError):
            errors[index] = media
            continue
        try:
            if media is None or watchdog is None:
                item, sort_keys[index] = encode(input, media, byte_budget)
            else:
                with watchdog.watch([index]):
                    item, sort_keys[index] = encode(input, media, byte_budget)
            items[index] = item
            byte_budget = max(byte_budget - item.nbytes, 0)
        except RowError as error:
            # Its traceback would keep the row's media.
            errors[index] = RowError(error.cause, error.message)
        except (FatalError, ImportError):
            raise
        except MemoryError:
            errors[index] = RowError("unavailable", "The worker ran out of memory while decoding.")
        except Exception as error:
            # Decoders raise all manner of errors on damaged files.
            errors[index] = RowError("corrupt", describe(error))
    return items, sort_keys


def _with_media(
    context: RunContext, rows: Sequence[Row], failed: Container[int]
) -> Iterator[tuple[int, Media | RowError | None]]:
    """Each good row's position, with its prefetched media. Slices of one file share one fetch."""
    stores = context.output.stores
    by_uri: dict[str, list[int]] = defaultdict(list)
    for index, row in enumerate(rows):
        if index in failed:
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

    fetch_one = partial(fetch, stores, OutageProbe(stores, other_objects))
    is_local = all(uri.startswith(LOCAL) for uri in by_uri)
    fetched = prefetch(fetch_one, by_uri, is_local=is_local)
    for indices, media in zip(by_uri.values(), fetched, strict=True):
        for index in indices:
            yield index, media
