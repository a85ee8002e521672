"""Joins the rows of two outputs by id, in DuckDB."""

from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa

from shardwork.jobs.commands.compare import column_encoding
from shardwork.jobs.output.database import RowFile, TempDatabase

# A small join keeps the order of A, so its examples are A's first rows. Sorting a large one would
# take several times the memory.
_MAX_SORTED_BYTES = 64 << 20
_WIDE_ROW_BYTES = 2048

# Numbers the rows of each id. A shorter source has a smaller offset, so length sorts first.
_NUMBERED = """(
    SELECT *, row_number() OVER (PARTITION BY id ORDER BY strlen(source), source, position) AS nth
    FROM {}
)"""


class IdJoin:
    """An inner join of two streams of rows. Rows that share an id are paired in order of source."""

    def __init__(self, database: TempDatabase, a: Iterable[pa.Table], b: Iterable[pa.Table]):
        self._database = database
        self._a = _JoinInput(database, "a", a)
        self._b = _JoinInput(database, "b", b)
        self._joined = 0
        self.has_repeated_ids = self._a.has_repeated_ids() or self._b.has_repeated_ids()

    def pairs(self) -> Iterator[tuple[pa.Table, pa.Table]]:
        """Yield tables of A's rows and of their partners in B."""
        if not (self._a.rows and self._b.rows):
            return
        joined = "a JOIN b ON a.id = b.id"
        if self.has_repeated_ids:
            a, b = _NUMBERED.format("a"), _NUMBERED.format("b")
            joined = f"{a} AS a JOIN {b} AS b ON a.id = b.id AND a.nth = b.nth"
        columns = ", ".join([*self._a.select_list(), *self._b.select_list()])
        sql = f"SELECT {columns} FROM {joined}"
        if self._a.bytes + self._b.bytes <= _MAX_SORTED_BYTES:
            sql += " ORDER BY a.position"
        pair_bytes = self._a.bytes // self._a.rows + self._b.bytes // self._b.rows
        for batch in self._database.query(sql, row_bytes=pair_bytes):
            self._joined += len(batch)
            yield self._a.decode(batch), self._b.decode(batch)

    def unmatched(self) -> tuple[int, int]:
        """How many rows of A and of B have no partner, once `pairs` has ended."""
        return self._a.rows - self._joined, self._b.rows - self._joined


class _JoinInput:
    """One side of the join. Its columns are stored under numbers, so no user's name reaches SQL.

    DuckDB holds thousands of rows in memory at once, which for long transcripts is gigabytes. So
    wide rows wait in a `RowFile`, and DuckDB gets only their keys and their `file_row`.
    """

    def __init__(self, database: TempDatabase, name: str, tables: Iterable[pa.Table]) -> None:
        self._database = database
        self._name = name
        self._schema = pa.schema([])
        self._wide_rows: RowFile | None = None
        self._wide_count = 0
        self.rows = 0
        self.bytes = 0
        for table in tables:
            self._insert(table)

    def has_repeated_ids(self) -> bool:
        return next(self._database.repeated_values(self._name, "id"), None) is not None

    def select_list(self) -> list[str]:
        names = [*self._stored_names(), "file_row"]
        return [f"{self._name}.{name} AS {self._name}_{name}" for name in names]

    def decode(self, joined: pa.Table) -> pa.Table:
        """This side's columns of the joined rows, with their own names and types."""
        stored = joined.select([f"{self._name}_{name}" for name in self._stored_names()])
        file_rows = joined[f"{self._name}_file_row"]
        if not self._wide_rows or file_rows.null_count == len(joined):
            return self._decode(stored)
        is_wide = file_rows.is_valid().to_numpy()
        narrow = self._decode(stored.filter(~is_wide))
        wide = self._decode(self._wide_rows.take(file_rows.drop_null().to_pylist()))
        narrow_first = np.argsort(is_wide, kind="stable")
        return pa.concat_tables([narrow, wide]).take(np.argsort(narrow_first))

    def _decode(self, stored: pa.Table) -> pa.Table:
        columns = map(column_encoding.decode, stored.columns, self._schema.types)
        return pa.table(list(columns), self._schema.names)

    def _insert(self, table: pa.Table) -> None:
        self._schema = table.schema
        stored = pa.table(list(map(column_encoding.encode, table.columns)), self._stored_names())
        if table.nbytes > _WIDE_ROW_BYTES * len(table):
            stored = self._move_to_file(stored)
        else:
            stored = stored.append_column("file_row", pa.nulls(len(table), pa.int64()))
        positions = pa.array(np.arange(self.rows, self.rows + len(table)))
        self._database.insert(self._name, stored.append_column("position", positions))
        self.rows += len(table)
        self.bytes += table.nbytes

    def _move_to_file(self, stored: pa.Table) -> pa.Table:
        """Append rows to the `RowFile`, and return them with nulls in all but their keys."""
        if not self._wide_rows:
            self._wide_rows = self._database.row_file(f"{self._name}-rows", stored.schema)
        self._wide_rows.append(stored)
        columns = {
            name: column if name in ("id", "source") else pa.nulls(len(stored), column.type)
            for name, column in zip(stored.column_names, stored.columns, strict=True)
        }
        file_rows = np.arange(self._wide_count, self._wide_count + len(stored))
        self._wide_count += len(stored)
        return pa.table(columns | {"file_row": file_rows})

    def _stored_names(self) -> list[str]:
        names = enumerate(self._schema.names)
        return [name if name in ("id", "source") else f"c{number}" for number, name in names]
