"""A temporary DuckDB database, for joins, group-bys and sorts that do not fit in memory.

Tables and query results are Arrow files in a temporary folder. So DuckDB never reads from a store,
and holds memory only while a query runs. All of its configuration is here.
"""

import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Self

import numpy as np
import pyarrow as pa

from shardwork.connectors.errors import FatalError, SetupError

if TYPE_CHECKING:
    import duckdb

_POSITION = "_shardwork_position"
_IPC_OPTIONS = pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)
_IPC_READ_OPTIONS = pa.ipc.IpcReadOptions(use_threads=False)


@dataclass(frozen=True)
class DatabaseLimits:
    """How much memory a `TempDatabase` uses."""

    memory_bytes: int = 192 << 20
    """DuckDB spills to disk beyond this."""
    max_memory_bytes: int = 4 << 30
    """DuckDB needs thousands of rows in memory at once, so very long ids may take up to this."""
    threads: int = 1
    batch_rows: int = 16_384
    batch_bytes: int = 4 << 20


DEFAULT_LIMITS = DatabaseLimits()
# A single column of keys needs far less than a join.
_KEY_LIMITS = DatabaseLimits(memory_bytes=48 << 20)


class RowFile:
    """A temporary file of rows that are read back by position, once all have been appended."""

    def __init__(self, path: str, schema: pa.Schema) -> None:
        self._path = path
        self._writer = pa.ipc.new_file(path, schema, options=_IPC_OPTIONS)
        self._reader: pa.RecordBatchFileReader | None = None

    def append(self, rows: pa.Table) -> None:
        with _translate_disk_errors():
            self._writer.write_table(rows, max_chunksize=1)

    def take(self, positions: Iterable[int]) -> pa.Table:
        with _translate_disk_errors():
            if self._reader is None:
                self._writer.close()
                self._reader = pa.ipc.open_file(pa.OSFile(self._path), options=_IPC_READ_OPTIONS)
            return pa.Table.from_batches(map(self._reader.get_batch, positions))


class TempDatabase:
    """Tables that are filled from Arrow and queried with SQL. Use it as a context manager.

    Table and column names go into SQL as they are, so they must never come from a user.
    """

    def __init__(self, limits: DatabaseLimits = DEFAULT_LIMITS) -> None:
        self._limits = limits
        self._writers: dict[str, pa.RecordBatchStreamWriter] = {}
        self._queries = 0
        self._connection: duckdb.DuckDBPyConnection | None = None

    def __enter__(self) -> Self:
        with _translate_disk_errors():
            self._folder = tempfile.TemporaryDirectory(prefix="shardwork-")
        return self

    def __exit__(self, *error: object) -> None:
        for writer in self._writers.values():
            with suppress(OSError):
                writer.close()
        if self._connection:
            self._connection.close()
        self._folder.cleanup()

    def insert(self, name: str, rows: pa.Table) -> None:
        """Append rows to a table, which its first row creates."""
        if not len(rows):
            return
        row_bytes = rows.nbytes // len(rows)
        with _translate_disk_errors():
            if name not in self._writers:
                path = self._path(name)
                self._writers[name] = pa.ipc.new_stream(path, rows.schema, options=_IPC_OPTIONS)
            self._writers[name].write_table(rows, self._batch_rows(row_bytes))

    def row_file(self, name: str, schema: pa.Schema) -> RowFile:
        """Create a file in the database's folder, for rows that queries need not see."""
        with _translate_disk_errors():
            return RowFile(self._path(name), schema)

    def has_table(self, name: str) -> bool:
        return name in self._writers

    def query(
        self, sql: str, parameters: Sequence[object] = (), row_bytes: int = 0
    ) -> Iterator[pa.Table]:
        """Run a query, which may scan each table once, and yield its result in batches.

        `row_bytes` is the memory that a result row will take, and makes batches smaller.
        """
        self._queries += 1
        result = self._path(f"result-{self._queries}")
        with _translate_disk_errors():
            self._run_with_enough_memory(
                partial(self._run, sql, parameters, result, self._batch_rows(row_bytes))
            )
            with pa.OSFile(result) as file:
                for batch in pa.ipc.open_stream(file, options=_IPC_READ_OPTIONS):
                    yield pa.Table.from_batches([batch])
            Path(result).unlink()

    def matching(self, rows: pa.Table, condition: str) -> np.ndarray:
        """The positions of the rows for which a user's SQL condition is true."""
        import duckdb

        self._connection = self._connection or self._connect(self._limits.max_memory_bytes)
        numbered = rows.append_column(_POSITION, pa.array(np.arange(len(rows))))
        try:
            found = self._connection.from_arrow(numbered).filter(condition).project(_POSITION)
            return np.sort(found.to_arrow_table()[_POSITION].to_numpy())
        except (duckdb.Error, pa.ArrowException) as error:
            raise SetupError(f"--where: {str(error).strip()[:500]}") from None

    def repeated_values(self, table: str, column: str) -> Iterator[tuple[str, int]]:
        """Yield each value that a column holds more than once, with its count, in sorted order."""
        if not self.has_table(table):
            return
        sql = f"SELECT {column} AS value, count(*) AS n FROM {table} GROUP BY 1 HAVING n > 1"
        for batch in self.query(f"{sql} ORDER BY 1"):
            yield from zip(batch["value"].to_pylist(), batch["n"].to_pylist(), strict=True)

    def _run_with_enough_memory(self, run: Callable[[int], None]) -> None:
        """Call `run` with a memory limit, and with a higher one if DuckDB runs out."""
        import duckdb

        memory_bytes = self._limits.memory_bytes
        while True:
            # Arrow keeps the memory that it has freed, and DuckDB cannot use that.
            pa.default_memory_pool().release_unused()
            try:
                run(memory_bytes)
                return
            # DuckDB's errors lose their type if they pass through Arrow, so their text decides.
            except Exception as error:
                if "interrupted" in str(error).lower():
                    raise KeyboardInterrupt from error
                if isinstance(error, duckdb.IOException):
                    raise OSError(str(error)) from error
                if "Out of Memory" not in str(error):
                    raise
                if memory_bytes >= self._limits.max_memory_bytes:
                    raise FatalError(
                        f"The rows are too large to process in {memory_bytes >> 20:,} MiB."
                    ) from error
                memory_bytes = min(memory_bytes * 3 // 2, self._limits.max_memory_bytes)

    def _run(
        self,
        sql: str,
        parameters: Sequence[object],
        result: str,
        batch_rows: int,
        memory_bytes: int,
    ) -> None:
        with ExitStack() as stack:
            connection = stack.enter_context(self._connect(memory_bytes))
            for name in self._writers:
                file = stack.enter_context(pa.OSFile(self._path(name)))
                connection.register(name, pa.ipc.open_stream(file, options=_IPC_READ_OPTIONS))
            batches = connection.sql(sql, params=list(parameters)).to_arrow_reader(batch_rows)
            with batches, pa.ipc.new_stream(result, batches.schema, options=_IPC_OPTIONS) as writer:
                for batch in batches:
                    writer.write_batch(batch)

    def _connect(self, memory_bytes: int) -> "duckdb.DuckDBPyConnection":
        import duckdb

        connection = duckdb.connect(
            config={
                "memory_limit": f"{memory_bytes}B",
                "threads": self._limits.threads,
                "temp_directory": self._path("spill"),
                # DuckDB reports its own cap on the spill folder as a lack of memory.
                "max_temp_directory_size": "1000TB",
                "autoinstall_known_extensions": False,
                "autoload_known_extensions": False,
            }
        )
        # This comes last, since it freezes the spill folder too.
        connection.execute("SET enable_external_access = false")
        return connection

    def _batch_rows(self, row_bytes: int) -> int:
        fitting = self._limits.batch_bytes // max(row_bytes, 1)
        return max(min(self._limits.batch_rows, fitting), 1)

    def _path(self, name: str) -> str:
        return str(Path(self._folder.name, name))


def repeated_keys(keys: Iterable[pa.ChunkedArray]) -> Iterator[tuple[str, int]]:
    """Yield each key that occurs more than once, with its count."""
    with TempDatabase(_KEY_LIMITS) as database:
        for column in keys:
            database.insert("keys", pa.table({"key": column}))
        yield from database.repeated_values("keys", "key")


@contextmanager
def _translate_disk_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise FatalError(
            f"Cannot write temporary files. Set TMPDIR to a folder with more space. {error}"
        ) from error
