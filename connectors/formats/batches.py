"""What a reader gives: batches of records, by column, in which a bad record is an error."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardwork.connectors import tables
from shardwork.connectors.bisection import bisect
from shardwork.connectors.errors import RowError
from shardwork.connectors.field_paths import field_value, top_key

Indices = NDArray[np.int64]

# The first batch is small, since some callers want only a file's first records.
_FIRST_BATCH_ROWS = 64
_MAX_BATCH_ROWS = 4096
_MAX_BATCH_BYTES = 2 << 20


class Record(NamedTuple):
    """One record of a file: its fields, or the reason why they cannot be read."""

    position: int
    """Its byte offset in plain JSONL; otherwise its row number, from 0."""
    fields: dict[str, Any] | RowError
    size: int = 0
    """Its bytes in the file, where a reader gives them so that `batched` can bound a batch."""
    key: str | None = None
    """The name that its format has for it, even if it cannot be read."""


class RowBatch(ABC):
    """Consecutive records of a file. A record is known by its index in the batch."""

    def __init__(self, positions: Indices, errors: dict[int, RowError]) -> None:
        self.positions = positions
        self.errors = errors
        """Of the records that cannot be read. `records` may find more."""
        self._records: list[dict[str, Any]] | None = None

    def __len__(self) -> int:
        return len(self.positions)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_records": None}

    @abstractmethod
    def column(self, name: str) -> pa.Array | None:
        """A field in the type that the file gives it. None if it must be taken from `records`."""

    def records(self) -> list[dict[str, Any]]:
        """Each record as a dict, which is empty for one that has an error. They are made once."""
        if self._records is None:
            self._records = self._convert()
        return self._records

    def values(self, path: str, default: Any = None) -> list[Any]:
        """A field of each record."""
        if "." not in path:
            return [record.get(path, default) for record in self.records()]
        return [field_value(record, path, default) for record in self.records()]

    @abstractmethod
    def take(self, indices: Indices) -> Self:
        """A batch of some of the records. It makes its own dicts."""

    def may_have(self, name: str) -> bool:
        """False if no record has this field."""
        return True

    def keys(self) -> list[str | None]:
        """Each record's `Record.key`."""
        return [None] * len(self)

    def spelling(self, index: int, name: str) -> str | None:
        """A field as the file spells it, where parsing loses that: 1.10 is not 1.1."""
        return None

    def rows(self) -> list[Record]:
        pairs = enumerate(zip(self.positions.tolist(), self.records(), strict=True))
        return [Record(at, self.errors.get(index, fields)) for index, (at, fields) in pairs]

    @abstractmethod
    def _convert(self) -> list[dict[str, Any]]: ...


class TableRows(RowBatch):
    """Records that are Arrow columns. No Python object is made of one until it is asked for."""

    def __init__(
        self, positions: Indices, table: pa.RecordBatch, errors: dict[int, RowError] | None = None
    ) -> None:
        super().__init__(positions, errors or {})
        self._table = table

    @classmethod
    def of(cls, records: Sequence[Record]) -> Self:
        """A batch of records that all have the same fields, of the same types."""
        errors = {
            i: one.fields for i, one in enumerate(records) if isinstance(one.fields, RowError)
        }
        dicts = [{} if isinstance(one.fields, RowError) else one.fields for one in records]
        names = next(filter(None, dicts), {})
        table = pa.record_batch({name: [one.get(name) for one in dicts] for name in names})
        return cls(np.array([one.position for one in records], np.int64), table, errors)

    def column(self, name: str) -> pa.Array | None:
        places = self._table.schema.get_all_field_indices(name)
        if not places:
            return None if self.may_have(name) else pa.nulls(len(self))
        if len(places) > 1 or self.errors:
            return None
        column = self._table.column(places[0])
        try:
            column.validate(full=True)
        except pa.ArrowInvalid:
            return None
        return column

    def take(self, indices: Indices) -> Self:
        table = tables.take(self._table, indices) if self._table.num_columns else self._table
        return type(self)(self.positions[indices], table, errors_among(self.errors, indices))

    def may_have(self, name: str) -> bool:
        return top_key(name, self._table.schema.names) is not None

    def _convert(self) -> list[dict[str, Any]]:
        """Bad UTF-8, or a date that Python cannot hold, fails its row."""
        if not self._table.num_columns:
            return [{} for _ in range(len(self))]
        records: list[dict[str, Any]] = []
        for _, outcome in bisect(
            pa.RecordBatch.to_pylist, self._table, (ValueError, OverflowError)
        ):
            if isinstance(outcome, Exception):
                message = f"A value cannot be read: {outcome}"
                self.errors[len(records)] = RowError("invalid_record", message)
                records.append({})
            else:
                records += outcome
        for index in self.errors:
            records[index] = {}
        return records


class DictRows(RowBatch):
    """Records whose fields differ from one to the next."""

    def __init__(self, some: Sequence[Record]) -> None:
        errors = {i: one.fields for i, one in enumerate(some) if isinstance(one.fields, RowError)}
        super().__init__(np.array([one.position for one in some], np.int64), errors)
        self._some = some

    def column(self, name: str) -> None:
        return None

    def keys(self) -> list[str | None]:
        return [one.key for one in self._some]

    def take(self, indices: Indices) -> Self:
        return type(self)([self._some[index] for index in indices.tolist()])

    def _convert(self) -> list[dict[str, Any]]:
        found = (one.fields for one in self._some)
        return [{} if isinstance(one, RowError) else copy.deepcopy(one) for one in found]


def batched(
    records: Iterable[Record], as_batch: Callable[[list[Record]], RowBatch] = TableRows.of
) -> Generator[RowBatch, None, None]:
    """For a format that reads one record at a time: its records, in batches."""
    some: list[Record] = []
    rows, size = _FIRST_BATCH_ROWS, 0
    for record in records:
        some.append(record)
        size += record.size
        if len(some) == rows or size >= _MAX_BATCH_BYTES:
            yield as_batch(some)
            some, rows, size = [], _MAX_BATCH_ROWS, 0
    if some:
        yield as_batch(some)


def failed_row(position: int, error: RowError) -> RowBatch:
    return TableRows.of([Record(position, error)])


def errors_among(errors: dict[int, RowError], indices: Indices) -> dict[int, RowError]:
    """The errors of some rows, by each one's place among them."""
    if not errors:
        return {}
    return {new: errors[old] for new, old in enumerate(indices.tolist()) if old in errors}
