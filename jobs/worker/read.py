"""Reads the rows of a work item, by columns."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardwork.connectors import tables, uris
from shardwork.connectors.blame import needs_control
from shardwork.connectors.errors import FatalError, RowError, StoreError
from shardwork.connectors.field_paths import field_value
from shardwork.connectors.formats.base import Split
from shardwork.connectors.formats.batches import Indices, RowBatch, errors_among, failed_row
from shardwork.connectors.formats.registry import read_split
from shardwork.connectors.stores.client import Stores
from shardwork.connectors.stores.driver import Entry
from shardwork.connectors.stores.outage import OutageProbe
from shardwork.connectors.threads import prefetch
from shardwork.inference.columns import input_batch
from shardwork.inference.rows import kept_column
from shardwork.jobs.messages import RunContext, WorkItem
from shardwork.jobs.output import source_column
from shardwork.jobs.worker import chained_rows, fields, media_rows
from shardwork.jobs.worker.media_rows import Row

T = TypeVar("T")


class UnreadFile(Exception):
    """A record file that is not there as it was planned. Its unit stays pending."""

    def __init__(self, uri: str, reason: str = "") -> None:
        self.uri = uri
        self.reason = reason


@dataclass(frozen=True)
class Rows:
    """Some rows of a unit that have been read."""

    columns: pa.RecordBatch
    """`id`, `source` and the kept columns."""
    errors: dict[int, RowError]
    data: list[Row] | RowBatch | pa.RecordBatch
    """Rows to preprocess, or records that the backend takes as they are, or its input columns."""

    def __len__(self) -> int:
        return len(self.columns)

    def with_sources(self, others: Mapping[str, str]) -> "Rows":
        sources = [others.get(source, source) for source in self.columns["source"].to_pylist()]
        place = self.columns.schema.get_field_index("source")
        return replace(self, columns=self.columns.set_column(place, "source", pa.array(sources)))

    def take(self, indices: Indices) -> "Rows":
        if len(indices) == len(self):
            return self
        data = self.data
        if isinstance(data, list):
            data = [data[index] for index in indices]
        else:
            data = data.take(indices) if isinstance(data, RowBatch) else tables.take(data, indices)
        return Rows(tables.take(self.columns, indices), errors_among(self.errors, indices), data)


def rows_to_run(context: RunContext, work: WorkItem) -> list[Rows]:
    """A work item's rows, without those that its part already holds for good."""
    redo = pa.array(list(work.redo), pa.string())
    written = pa.array([], pa.string())
    splits = work.splits
    if work.has_part:
        written = context.output.read_part(work.unit, ["source"])["source"].combine_chunks()
        written = written.filter(pc.invert(pc.is_in(written, redo)))
        # A split whose placeholder row stays is not read, or its records would be there twice.
        stays = pc.is_in(pa.array(map(source_column.of_split, splits), pa.string()), written)
        splits = [split for split, skip in zip(splits, stays.to_pylist(), strict=True) if not skip]
    found = _Reader(context, work).read(splits)
    if work.earlier_sources:
        found = [rows.with_sources(work.earlier_sources) for rows in found]
    if len(written):
        found = _where(found, pc.invert(pc.is_in(_sources(found), written)))
    if work.redo and not work.is_complete:
        found = _where(found, pc.is_in(_sources(found), redo))
    return found


def outage_probe(
    context: RunContext, work: WorkItem, others: Callable[[], Sequence[str]], *, of_media: bool
) -> OutageProbe:
    """The reader of a unit's files or media, which knows what this process has read before."""
    output = context.output
    if work.is_control:
        return _NoWaiting(output.stores, others)

    @cache
    def has_success() -> bool:
        counts = output.load().counts
        return counts.rows > counts.failed

    are_listed = not (of_media and context.job.reads_records)
    # A record file stands for many rows, so it is never blamed without a control.
    fail_fast = context.job.limits.fail_fast or not of_media
    return OutageProbe(
        output.stores,
        others,
        are_listed=are_listed,
        has_success=has_success,
        fail_fast=fail_fast,
        known_good=_known_good(context.claim, are_listed),
    )


@lru_cache(4)
def _known_good(run: str, are_listed: bool) -> dict[str, str]:
    return {}


class _NoWaiting(OutageProbe):
    """The reader of a control row. If that cannot be read, another is taken."""

    def read(self, uri: str, read: Callable[[Stores], T]) -> T:
        return read(self._limited.with_credentials(uri))


def gone_error(uri: str) -> StoreError:
    return StoreError("missing", f"{uris.display(uri)}: It was removed before it had been read.")


def first_rows(found: Sequence[Rows], count: int) -> list[Rows]:
    return _where(found, np.arange(sum(map(len, found))) < count)


def _sources(found: Sequence[Rows]) -> pa.ChunkedArray:
    return pa.chunked_array([rows.columns["source"] for rows in found], pa.string())


def _where(found: Sequence[Rows], mask: Any) -> list[Rows]:
    masks = np.split(np.asarray(mask, bool), np.cumsum([len(rows) for rows in found], dtype=int))
    pairs = zip(found, masks, strict=False)
    return [rows.take(np.flatnonzero(wanted)) for rows, wanted in pairs if wanted.any()]


class _Reader:
    """Turns the splits of one work item into `Rows`."""

    def __init__(self, context: RunContext, work: WorkItem) -> None:
        self._context = context
        self._work = work
        self._given = given = context.job.input
        schema = context.full_schema
        self._kept = {name: schema.field(kept_column(name, schema.names)) for name in given.keep}
        self._takes_records = context.takes_records
        self._fields = media_rows.wanted_fields(context.job)
        if self._takes_records and context.input_schema:
            names = [*context.input_schema.names, given.id, *given.keep]
            names += chained_rows.KEY_FIELDS if given.output else ()
            self._fields = frozenset(filter(None, names))
        others = (*work.splits, *context.probe_splits)
        self._probe = outage_probe(
            context, work, lambda: [split.uri for split in others], of_media=False
        )

    def read(self, splits: Sequence[Split]) -> list[Rows]:
        if self._context.job.reads_records:
            is_local = all(split.uri.startswith(uris.LOCAL) for split in splits)
            by_split = prefetch(self._read_record_file, splits, is_local=is_local)
            return [rows for some in by_split for rows in some]
        return [self._of_files(splits, [media_rows.file_row(self._given, one) for one in splits])]

    def _read_record_file(self, split: Split) -> list[Rows]:
        """A split's rows or, if its file is at fault, one failed row in their place."""
        context, work = self._context, self._work

        def read(stores: Stores) -> list[Rows]:
            try:
                with closing(read_split(stores, split, self._fields)) as batches:
                    rows = [self._of_batch(split, batch) for batch in batches]
            except StoreError:
                _check_version(stores, split, must_exist=False)
                raise
            _check_version(stores, split, must_exist=True)
            return rows

        def read_empty(stores: Stores) -> list[Rows]:
            """A dangling link has no size either, nor has a file whose store does not know it."""
            has_content = stores.read(split.uri, 0, 1) and stores.read(split.uri, 0, 1)
            rows = read(stores)
            if has_content:
                name = uris.display(split.uri)
                raise StoreError("corrupt", f"{name} is listed as empty, but is not.")
            return rows

        try:
            if split.uri in work.gone:
                raise gone_error(split.uri)
            if not split.size:
                # It has no records to lose, so it needs no control.
                return read_empty(context.output.stores.with_attempts(10))
            rows = self._probe.read(split.uri, read)
            # With no valid record, the bytes may have been a proxy's and not the file's.
            is_doubtful = all(len(some.errors) == len(some) for some in rows)
            return self._probe.read(split.uri, read) if is_doubtful else rows
        except StoreError as failure:
            error = failure
        source = source_column.of_split(split)
        if work.redo and source not in work.redo:
            raise FatalError(f"The failed rows cannot be read again. {error}") from error
        # Only a later listing shows that a file is gone. And one that was split has been readable.
        is_unread = split.size and (error.cause == "missing" or source != split.source_name)
        if is_unread and needs_control(error.cause) and split.uri not in work.gone:
            raise UnreadFile(split.uri, context.message(error))
        no_data = self._of_batch(split, failed_row(0, error)).data
        return [replace(self._of_files([split], [Row(source, error)]), data=no_data)]

    def _of_files(self, splits: Sequence[Split], rows: list[Row]) -> Rows:
        """Rows that each stand for a whole split."""
        places = (
            split._replace(planned_uri=None) if split.planned_uri else split for split in splits
        )
        ids = [fields.default_id(self._given, source_column.of_split(split)) for split in places]
        folders = [uris.partitions(split.uri) for split in splits] if self._kept else []
        return self._of_rows(rows, ids, folders)

    def _of_batch(self, split: Split, batch: RowBatch) -> Rows:
        given = self._given
        if given.prepared:
            return self._of_prepared(split, batch)
        schema = self._context.input_schema
        data: list[Row] | RowBatch | pa.RecordBatch
        unfit: dict[int, RowError] = {}
        if not self._takes_records:
            data = [media_rows.record_row(self._given, split, record) for record in batch.rows()]
            unfit = _errors_of(data)
        elif schema:
            data, unfit = input_batch(schema, batch.records, batch.column)
        else:
            data = batch
            batch.records()
        if given.output:
            ids, sources = chained_rows.ids(split, batch), chained_rows.sources(split, batch)
            unfit |= chained_rows.passed_errors(batch)
        else:
            ids = fields.record_ids(given, split, batch, unfit)
            sources = source_column.of_records(split.source_name, batch.positions)
        kept = fields.kept_from_batch(self._kept, split, batch, unfit)
        columns = {"id": ids, "source": sources, **kept}
        return Rows(pa.record_batch(columns), unfit | batch.errors, data)

    def _of_prepared(self, split: Split, batch: RowBatch) -> Rows:
        """A prepared row keeps its id, its source and its kept fields."""
        rows = [media_rows.record_row(self._given, split, record) for record in batch.rows()]
        ids, kept = [], []
        for row, stored in zip(rows, batch.records(), strict=True):
            ids.append(stored["id"] if stored else fields.default_id(self._given, row.source))
            values: dict[str, Any] = {}
            if stored and self._kept:
                values = uris.partitions(row.source) | media_rows.prepared_record(stored)
                values = {
                    name: stored.get(kept_column(name, stored), field_value(values, name))
                    for name in self._kept
                }
            kept.append(values)
        return self._of_rows(rows, ids, kept)

    def _of_rows(self, rows: list[Row], ids: list[str], kept: Sequence[dict[str, Any]]) -> Rows:
        errors = _errors_of(rows)
        columns = {
            "id": pa.array(ids, pa.string()),
            "source": pa.array([row.source for row in rows], pa.string()),
        }
        for name, field in self._kept.items():
            values = [one.get(name) for one in kept]
            columns[field.name] = fields.kept_from_values(name, field.type, values, errors)
        return Rows(pa.record_batch(columns), errors, rows)


def _check_version(stores: Stores, split: Split, *, must_exist: bool) -> None:
    current = stores.stat(split.uri) if must_exist else _stat_once(stores, split.uri)
    if current and current.version != split.version:
        current = stores.stat(split.uri)
        if current and current.version != split.version:
            raise UnreadFile(split.uri)
    if must_exist and not current:
        raise StoreError("missing", f"{uris.display(split.uri)}: No such file")


def _stat_once(stores: Stores, uri: str) -> Entry | None:
    with suppress(StoreError):
        return stores.with_attempts(1).stat(uri)
    return None


def _errors_of(rows: Sequence[Row]) -> dict[int, RowError]:
    return {index: row.input for index, row in enumerate(rows) if isinstance(row.input, RowError)}
