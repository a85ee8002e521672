"""Compares record files with an output row by row, for `on_change: by_id` and `input.output`.

A row is known by its id or, in a chained job, by its source. DuckDB joins the two sides on disk.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from itertools import groupby

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardwork.connectors import tables, uris
from shardwork.connectors.errors import FatalError
from shardwork.connectors.formats.base import Split
from shardwork.connectors.formats.batches import RowBatch
from shardwork.connectors.formats.registry import read_split, split_file
from shardwork.connectors.formats.selection import pack_positions
from shardwork.connectors.stores.client import Stores
from shardwork.connectors.text import storable
from shardwork.connectors.threads import thread_map
from shardwork.jobs.config.input import Input
from shardwork.jobs.output import source_column
from shardwork.jobs.output.database import DatabaseLimits, TempDatabase
from shardwork.jobs.output.state import OutputFolder, OutputState
from shardwork.jobs.worker import chained_rows, fields

_RANGE_BYTES = 16 << 20
_PREFETCH_PARTS = 4
_LIMITS = DatabaseLimits(memory_bytes=96 << 20)


@dataclass
class RowDifferences:
    """How some files' records differ from an output's rows."""

    new: list[Split] = field(default_factory=list)
    """Each holds `only` records that have no row."""
    withdrawn: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))
    """By unit, the sources of rows that stand for nothing in the input any more."""
    blocked: set[str] = field(default_factory=set)
    """The files that have lost records for which there are results."""


def keyed_batches(
    stores: Stores, given: Input, file: Split
) -> Iterator[tuple[Split, RowBatch, pa.Array]]:
    """A file's records, each batch with its range of the file and its keys.

    A record that has no id has a null key.
    """
    wanted = frozenset([given.id]) if given.id else chained_rows.KEY_FIELDS
    for split in split_file(stores, file, stores.tuning.compared_rows, _RANGE_BYTES):
        with closing(read_split(stores, split, wanted)) as batches:
            for batch in batches:
                if given.id:
                    yield split, batch, fields.given_ids(given, batch)
                else:
                    yield split, batch, chained_rows.sources(split, batch)
    current = stores.stat(file.uri)
    if not current or current.version != file.version:
        raise FatalError(f"{uris.display(file.uri)} changed while being read. Run again.")


def compare_rows(
    output: OutputFolder,
    state: OutputState,
    given: Input,
    files: Sequence[Split],
    gone: Collection[str],
) -> RowDifferences:
    """Read these files whole. Those that are `gone` have no records."""
    with TempDatabase(_LIMITS) as database:
        comparison = _RowComparison(database, output, state, given)
        names = {*gone, *(file.uri for file in files)}
        return comparison.by_id(files, names) if given.id else comparison.by_source(files, names)


class _RowComparison:
    """The tables `records` and `written`, and the queries on them."""

    def __init__(
        self, database: TempDatabase, output: OutputFolder, state: OutputState, given: Input
    ) -> None:
        self._database = database
        self._output = output
        self._state = state
        self._given = given
        self._ranges: dict[Split, int] = {}
        self._found = RowDifferences()

    def by_id(self, files: Sequence[Split], names: set[str]) -> RowDifferences:
        """A failed row that has no id stays for as long as its file has as many such records."""
        without_id: dict[str, list[tuple[str, str]]] = defaultdict(list)
        for unit, part in self._parts(list(self._state.parts), ["id", "source", "error"]):
            self._database.insert("written", pa.table({"key": part["id"]}))
            if self._state.parts[unit].failed:
                file_of = source_column.file_finder(self._state.plan.splits(unit))
                for row in tables.where(part, part["error"].is_valid()).to_pylist():
                    file = file_of(row["source"])
                    if file and file in names and self._is_default_id(row["id"], file):
                        without_id[file].append((unit, row["source"]))
        counts = Counter[str]()
        for whole in files:
            for split, batch, keys in keyed_batches(self._output.own_stores, self._given, whole):
                counts[whole.uri] += keys.null_count
                self._add_records(split, batch, keys)
        same = {file for file, rows in without_id.items() if len(rows) == counts[file]}
        for name in without_id.keys() - same:
            for unit, source in without_id[name]:
                self._found.withdrawn[unit].add(source)
        ranges = [number for split, number in self._ranges.items() if split.uri in same]
        self._select_new("key IS NOT NULL OR NOT list_contains(?::INTEGER[], split)", [ranges])
        return self._found

    def by_source(self, files: Sequence[Split], names: set[str]) -> RowDifferences:
        """A row's key is its part, its source, and the cause with which it failed there."""
        plan, database = self._state.plan, self._database
        file_of = {unit: splits[0].uri for unit, splits in plan.units_holding(names)}
        units = [unit for unit in file_of if unit in self._state.parts]
        for unit, part in self._parts(units, ["source", "error", "error_message"]):
            causes = chained_rows.passed_causes(part)
            rows = {
                "key": _joined(file_of[unit], causes, part["source"]),
                "unit": pa.repeat(unit, len(part)),
                "source": part["source"],
                "has_failed": part["error"].is_valid(),
            }
            database.insert("written", pa.table(rows))
        for file in files:
            for split, batch, keys in keyed_batches(self._output.own_stores, self._given, file):
                self._add_records(split, batch, _joined(file.uri, chained_rows.causes(batch), keys))
        self._select_new("true", [])
        if not database.has_table("written"):
            return self._found
        lacking = "ANTI JOIN records USING (key)" if database.has_table("records") else ""
        for table in database.query(f"SELECT unit, source, has_failed FROM written {lacking}"):
            for row in table.to_pylist():
                self._found.withdrawn[row["unit"]].add(row["source"])
                if not row["has_failed"]:
                    self._found.blocked.add(file_of[row["unit"]])
        return self._found

    def _is_default_id(self, id: str, file: str) -> bool:
        name = fields.default_id(self._given, storable(file))
        return id == name or id.startswith(f"{name}#")

    def _parts(self, units: list[str], columns: list[str]) -> Iterator[tuple[str, pa.Table]]:
        def read(unit: str) -> tuple[str, pa.Table]:
            return unit, self._output.read_part(unit, columns)

        return thread_map(read, sorted(units), _PREFETCH_PARTS)

    def _add_records(self, split: Split, batch: RowBatch, keys: pa.Array) -> None:
        number = self._ranges.setdefault(split, len(self._ranges))
        numbers = np.full(len(batch), number, np.int32)
        self._database.insert(
            "records", pa.table({"split": numbers, "position": batch.positions, "key": keys})
        )

    def _select_new(self, condition: str, parameters: Sequence[object]) -> None:
        database = self._database
        if not database.has_table("records"):
            return
        unwritten = "ANTI JOIN written USING (key)" if database.has_table("written") else ""
        sql = f"SELECT split, position FROM records {unwritten} WHERE {condition} ORDER BY ALL"

        def runs() -> Iterator[tuple[int, np.ndarray]]:
            for table in database.query(sql, parameters):
                numbers, starts = np.unique(table["split"].to_numpy(), return_index=True)
                positions = np.split(table["position"].to_numpy(), starts[1:])
                yield from zip(numbers.tolist(), positions, strict=True)

        ranges = list(self._ranges)
        for number, some in groupby(runs(), lambda run: run[0]):
            positions = np.concatenate([positions for _, positions in some])
            split = ranges[number]._replace(rows=len(positions), only=pack_positions(positions))
            self._found.new.append(split)


def _joined(file: str, causes: pa.Array, sources: pa.Array) -> pa.Array:
    return pc.binary_join_element_wise(storable(file), causes.fill_null(""), sources, "\0")
