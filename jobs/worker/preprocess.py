"""Validates and preprocesses a unit's rows into a shard."""

from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from shardwork.connectors.errors import FatalError, RowError, StoreError, describe
from shardwork.connectors.media import EmbeddedMedia, Media, StoredMedia, fetch
from shardwork.connectors.threads import prefetch
from shardwork.connectors.uris import LOCAL
from shardwork.inference.backends.base import ControlRow
from shardwork.inference.rows import RowInput, Spill, UnitPreprocessor, is_truncated
from shardwork.jobs.messages import ItemStore, RunContext, Shard, WorkItem
from shardwork.jobs.output.schema import input_columns
from shardwork.jobs.worker.batching import ShardItems
from shardwork.jobs.worker.isolation import Isolator, NeedsRestart, StageHealth
from shardwork.jobs.worker.items import ArrowItems, ObjectItems, RecordItems
from shardwork.jobs.worker.media_rows import Row, media_uris
from shardwork.jobs.worker.read import first_rows, gone_error, outage_probe, rows_to_run
from shardwork.jobs.worker.spill import UnitSpill
from shardwork.jobs.worker.watchdog import Watchdog
from shardwork.jobs.worker.write import with_errors

_OUT_OF_MEMORY = RowError("unavailable", "The worker ran out of memory while decoding.")


def preprocess(
    context: RunContext,
    work: WorkItem,
    watchdog: Watchdog | None,
    find_controls: Callable[[int], Iterable[ControlRow]] = lambda skip: (),
    *,
    spills: bool = False,
) -> Shard:
    """The shard of a work item. Raises UnreadFile if a record file is not as it was planned.

    If it `spills`, media that the shard cannot hold is stored decoded, and not decoded again.
    """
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
    decoded_bytes = 0
    truncated = []
    spill = UnitSpill(context, work.unit) if spills else None
    if not context.takes_records:
        all_rows = [row for some in data for row in some]
        encoder = _Encoder(context, work, all_rows, spill)
        if watchdog:
            watchdog.fit_plan(count)
            errors |= watchdog.plan.poison_rows
            errors |= _try_suspect(context, encoder, watchdog, find_controls)
        objects, sort_keys = encoder.encode_all(errors, watchdog)
        items, decoded_bytes = ObjectItems(objects), encoder.decoded_bytes
        truncated = [row for row, item in enumerate(objects) if is_truncated(item)]
    elif context.input_schema:
        items = ArrowItems(pa.Table.from_batches(data, context.input_schema))
    else:
        items = RecordItems(data)

    schema = input_columns(context.job.input.keep, context.full_schema)
    read = pa.schema([field for field in schema if field.name not in ("error", "error_message")])
    table = pa.Table.from_batches([rows.columns for rows in found], read)
    for name in ("error", "error_message"):
        table = table.add_column(schema.get_field_index(name), name, pa.nulls(count, pa.string()))
    return Shard(
        work,
        with_errors(context, table, errors),
        items,
        sort_keys,
        decoded_bytes=decoded_bytes,
        spilled=spill.uris if spill else (),
        truncated=truncated,
    )


class _Encoder:
    """Fetches the media of a unit's rows, and makes their items."""

    def __init__(
        self, context: RunContext, work: WorkItem, rows: Sequence[Row], spill: Spill | None
    ) -> None:
        self.rows = rows
        self._stores = context.output.stores
        self._work = work
        preprocessor = context.backend.preprocessor(context.pin)
        self._unit = None
        if isinstance(preprocessor, UnitPreprocessor):
            self._unit = preprocessor.for_unit(spill)
        self._encode = (self._unit or preprocessor).encode
        self._byte_budget = self._stores.tuning.shard_bytes
        self._listed_sizes = {split.uri: split.size for split in work.splits}

        def other_objects() -> list[str]:
            found = [row.media for row in rows if isinstance(row.media, str)]
            for split in context.probe_splits:
                found += media_uris(self._stores, context.job, split)
            return found

        self._probe = outage_probe(context, work, other_objects, of_media=True)

    @property
    def decoded_bytes(self) -> int:
        return self._unit.decoded_bytes if self._unit else 0

    def encode_all(
        self, errors: dict[int, RowError], watchdog: Watchdog | None
    ) -> tuple[list[Any], np.ndarray]:
        """Each row's item and sort key. A row that cannot be encoded is added to `errors`."""
        items: list[Any] = [None] * len(self.rows)
        sort_keys = np.zeros(len(self.rows), np.int64)
        for index, media in self._with_media(errors):
            try:
                if isinstance(media, RowError):
                    raise media
                with watchdog.watch([index]) if media and watchdog else nullcontext():
                    item, sort_keys[index] = self._encode_confirmed(index, media)
                items[index] = item
                self._byte_budget = max(self._byte_budget - item.nbytes, 0)
            except RowError as error:
                # Its traceback would keep the row's media.
                errors[index] = RowError(error.cause, error.message)
            except MemoryError:
                raise NeedsRestart([index], _OUT_OF_MEMORY) from None
        if self._unit:
            self._unit.finish()
        return items, sort_keys

    def encode_one(self, index: int) -> None:
        """Only find out whether a row gets through its decoder."""
        for _, media in self._with_media(set(range(len(self.rows))) - {index}):
            with suppress(RowError):
                if not isinstance(media, RowError):
                    self._encode_row(index, media)

    def _encode_confirmed(self, index: int, media: Media | None) -> tuple[Any, int]:
        """A stored object is blamed only once the store has given the same bytes again."""
        try:
            return self._encode_row(index, media)
        except RowError as error:
            if not isinstance(media, StoredMedia):
                raise
            if media.is_local and not isinstance(error, StoreError):
                raise
            again = self._fetch(str(self.rows[index].media))
            if isinstance(again, RowError):
                raise again from None
            if again.head == media.head and again.is_whole and not isinstance(error, StoreError):
                raise
        return self._probe.read(media.uri, lambda stores: self._encode_row(index, again))

    def _encode_row(self, index: int, media: Media | None) -> tuple[Any, int]:
        input = self.rows[index].input
        assert isinstance(input, RowInput)
        try:
            return self._encode(input, media, self._byte_budget)
        except (RowError, FatalError, ImportError, MemoryError):
            raise
        except Exception as error:
            # Decoders raise all manner of errors on damaged files.
            raise RowError("corrupt", describe(error)) from None

    def _fetch(self, location: str) -> StoredMedia | RowError:
        if location in self._work.gone:
            return gone_error(location)
        return fetch(self._stores, self._probe, location, self._listed_sizes.get(location))

    def _with_media(self, failed: Container[int]) -> Iterator[tuple[int, Media | RowError | None]]:
        """Each good row's position, with its prefetched media. Slices of a file share one fetch."""
        by_uri: dict[str, list[int]] = defaultdict(list)
        for index, row in enumerate(self.rows):
            if index in failed:
                continue
            if isinstance(row.media, str):
                by_uri[row.media].append(index)
            else:
                yield index, None if row.media is None else EmbeddedMedia(row.media)
        is_local = all(uri.startswith(LOCAL) for uri in by_uri)
        fetched = prefetch(self._fetch, by_uri, is_local=is_local)
        for indices, media in zip(by_uri.values(), fetched, strict=True):
            for index in indices:
                yield index, media


def _try_suspect(
    context: RunContext,
    encoder: _Encoder,
    watchdog: Watchdog,
    find_controls: Callable[[int], Iterable[ControlRow]],
) -> dict[int, RowError]:
    """The error of the row whose decoding has killed the last worker, if it is at fault."""
    suspect = watchdog.plan.suspect
    if not suspect:
        return {}

    def decode(rows: list[object]) -> None:
        # A control from elsewhere has been decoded in order to be found.
        if isinstance(rows[0], int):
            encoder.encode_one(rows[0])

    has_media = np.array([row.media is not None for row in encoder.rows])
    positions = ObjectItems(list(range(len(has_media))))
    items = ShardItems("", positions, has_media, watchdog.plan)
    results = Isolator(context, watchdog, StageHealth(), find_controls).try_suspect(decode, items)
    return {rows[0]: result for rows, result in results if isinstance(result, RowError)}
