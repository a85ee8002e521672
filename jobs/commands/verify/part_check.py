"""Checks one part: that it is readable, belongs to this output, and has its unit's rows once."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from shardwork.connectors.errors import FatalError, SetupError, StoreError
from shardwork.connectors.formats.base import BREAKS_OFF, Split
from shardwork.connectors.formats.registry import format_of, read_records
from shardwork.connectors.formats.selection import unpack_positions
from shardwork.connectors.text import abbreviated_list, counted
from shardwork.connectors.threads import thread_map
from shardwork.jobs.output import source_column
from shardwork.jobs.output.format import IDENTITY
from shardwork.jobs.output.state import OutputFolder, OutputState

FaultKind = Literal[
    "missing", "unreadable", "schema", "foreign", "rows", "stray", "unfinished", "corpus"
]

_CHECKED_COLUMNS = ["id", "source", "error_message"]


class InvalidPart(NamedTuple):
    """Why a part's rows cannot be used. The message follows the part's name."""

    kind: FaultKind
    message: str


class PartChecker:
    """Reads an output's parts, and compares their rows with the plan."""

    def __init__(
        self, output: OutputFolder, state: OutputState, columns: pa.Schema, *, quick: bool
    ):
        self._output = output
        self._state = state
        self._quick = quick
        self._schema = _as_stored(columns)
        self.skipped_records = False
        """Whether `quick` has left any record file unread."""
        self.unreadable_inputs: set[str] = set()
        """Record files that could not be read in the version that was planned."""

    def read(self, unit: str) -> pa.Table | InvalidPart:
        """Read a part's key columns, after decoding every page and verifying its checksum."""
        try:
            data = self._output.own_stores.read(self._output.part(unit))
        except StoreError as error:
            if error.cause != "missing":
                raise
            return InvalidPart("missing", "has just been deleted.")
        try:
            file = pq.ParquetFile(pa.BufferReader(data), page_checksum_verification=True)
            schema = file.schema_arrow
            if not schema.equals(self._schema):
                names = abbreviated_list(schema.names)
                return InvalidPart("schema", f"has other columns than the output: {names}.")
            if (schema.metadata or {}).get(IDENTITY) != self._schema.metadata[IDENTITY]:
                return InvalidPart("foreign", "was not written for this output.")
            tables = [schema.empty_table().select(_CHECKED_COLUMNS)]
            for group in range(file.num_row_groups):
                tables.append(file.read_row_group(group).select(_CHECKED_COLUMNS))
            return pa.concat_tables(tables)
        except (pa.ArrowException, OSError, ValueError) as error:
            return InvalidPart("unreadable", f"cannot be read: {str(error).strip()[:200]}")

    def row_problem(self, unit: str, part: pa.Table) -> str | None:
        """What is wrong with a part's rows, if anything.

        Units share no row, so the output has each row exactly once if every part passes.
        """
        sources = part["source"].to_pylist()
        if None in sources or part["id"].null_count:
            return "has a row with no id or source."
        written = set(sources)
        if len(written) < len(sources):
            return f"has a row twice: {Counter(sources).most_common(1)[0][0]}"
        is_truncation = pc.starts_with(part["error_message"], BREAKS_OFF)
        truncations = set(part["source"].filter(is_truncation).to_pylist())
        expected, unchecked = self._expected_sources(unit, written, truncations)
        if foreign := _outside_splits(written - expected, unchecked):
            return f"has {counted(len(foreign), 'row')} of another unit, such as {min(foreign)}"
        missing = expected - written
        if missing and unit not in self._state.partial and unit not in self._state.plan.closed:
            return f"lacks {counted(len(missing), 'row')}, such as {min(missing)}"
        return None

    def _expected_sources(
        self, unit: str, written: set[str], truncations: set[str]
    ) -> tuple[set[str], list[Split]]:
        """The sources that a unit must have, and its splits whose sources are unknown."""

        def sources_of(split: Split) -> list[str] | None:
            return self._split_sources(split, written, truncations)

        splits = self._state.plan.splits(unit)
        if len(splits) > 1 and not format_of(splits[0]).is_one_row:
            results = thread_map(sources_of, splits)
        else:
            results = map(sources_of, splits)
        expected: set[str] = set()
        unchecked = []
        for split, sources in zip(splits, results, strict=True):
            if sources is None:
                unchecked.append(split)
            else:
                expected.update(sources)
        return expected, unchecked

    def _split_sources(
        self, split: Split, written: set[str], truncations: set[str]
    ) -> list[str] | None:
        """The sources of a split's rows, or None if that takes a read that is skipped or fails."""
        format = format_of(split)
        if format.is_one_row:
            return [source_column.of_split(split)]
        if (placeholder := source_column.of_split(split)) in written:
            # It stands for the records that had not been read when the file went.
            return [placeholder, *(written - _outside_splits(written, [split]))]
        positions: Iterable[int] | None = format.exact_positions(split)
        if split.only is not None and not format.has_own_keys:
            positions = unpack_positions(split.only).tolist()
        if positions is not None:
            sources = _sources(split, positions)
            # A truncated file ends with an error row that says so.
            last = max((n for n, source in enumerate(sources) if source in written), default=-1)
            return sources[: last + 1] if sources and sources[last] in truncations else sources
        if self._quick:
            self.skipped_records = True
            return None
        read = self._read_sources(split)
        if read is None and self._state.plan.version(split) == split.version:
            self.unreadable_inputs.add(split.uri)
        return read

    def _read_sources(self, split: Split) -> list[str] | None:
        """Read a split's sources from the corpus. None if its file has changed or is unreadable."""
        stores = self._output.stores.with_attempts(3)
        try:
            current = stores.stat(split.uri)
            if not current or current.version != split.version:
                return None
            records = read_records(stores, split, frozenset(["source"]))
        except (StoreError, FatalError, SetupError):
            return None
        sources = _sources(split, [record.position for record in records])
        if not format_of(split).has_own_keys:
            return sources
        return [
            record.fields["source"] if isinstance(record.fields, dict) else source
            for record, source in zip(records, sources, strict=True)
        ]


def _outside_splits(sources: set[str], splits: Sequence[Split]) -> set[str]:
    """The sources whose position lies in none of these splits of text files."""
    if any(format_of(split).has_own_keys for split in splits):
        return set()
    ranges = {split.source_name: format_of(split).positions(split) for split in splits}
    outside = set()
    for source in sources:
        file, _, position = source.rpartition("#")
        if not (position.isdecimal() and int(position) in ranges.get(file, ())):
            outside.add(source)
    return outside


def _as_stored(schema: pa.Schema) -> pa.Schema:
    """The schema as it reads back from Parquet, which changes some types, such as timestamp[s]."""
    file = pa.BufferOutputStream()
    pq.write_table(schema.empty_table(), file)
    return pq.read_schema(pa.BufferReader(file.getvalue()))


def _sources(split: Split, positions: Iterable[int]) -> list[str]:
    file = split.source_name
    return [source_column.of_record(file, position) for position in positions]
