"""Proves one part: it can be read, is this output's, and has its unit's rows once each."""

from collections import Counter
from collections.abc import Sequence
from typing import Literal

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from shardwork.connectors.errors import FatalError, SetupError, StoreError
from shardwork.connectors.formats.base import BREAKS_OFF, Fields, Split
from shardwork.connectors.formats.registry import format_of, read_records
from shardwork.connectors.text import counted, storable
from shardwork.connectors.threads import thread_map
from shardwork.jobs.monitoring.summary_text import some
from shardwork.jobs.output import row_keys
from shardwork.jobs.output.resume import IDENTITY
from shardwork.jobs.output.state import Output, OutputState

Kind = Literal[
    "missing", "unreadable", "schema", "foreign", "rows", "stray", "unfinished", "corpus"
]


class Proof:
    def __init__(self, output: Output, state: OutputState, columns: pa.Schema, quick: bool) -> None:
        self._output, self._state, self._quick = output, state, quick
        self._schema = _as_stored(columns)
        self.skipped = False
        self.unread: set[str] = set()
        """Record files that could not be read as they were planned."""

    def read(self, unit: str) -> pa.Table | tuple[Kind, str]:
        """Every page is decoded, and checked against its checksum."""
        try:
            data = self._output.stores.read(self._output.part(unit))
        except StoreError as error:
            if error.cause != "missing":
                raise
            return "missing", "has just been deleted."
        try:
            file = pq.ParquetFile(pa.BufferReader(data), page_checksum_verification=True)
            schema, wanted = file.schema_arrow, ["id", "source", "error_message"]
            if not schema.equals(self._schema):
                return "schema", f"has other columns than the output: {some(schema.names)}."
            if (schema.metadata or {}).get(IDENTITY) != self._schema.metadata[IDENTITY]:
                return "foreign", "was not written for this output."
            groups = (
                file.read_row_group(group).select(wanted) for group in range(file.num_row_groups)
            )
            return pa.concat_tables([schema.empty_table().select(wanted), *groups])
        except (pa.ArrowException, OSError, ValueError) as error:
            return "unreadable", f"cannot be read: {str(error).strip()[:200]}"

    def wrong_rows(self, unit: str, part: pa.Table) -> str | None:
        """Units share no row, so each row is there once if each part has its own unit's."""
        landed, splits = part["source"].to_pylist(), self._state.plan.splits(unit)
        if None in landed or part["id"].null_count:
            return "has a row with no id or source."
        if len(found := set(landed)) < len(landed):
            return f"has a row twice: {Counter(landed).most_common(1)[0][0]}"
        breaks = pc.starts_with(part["error_message"], BREAKS_OFF)
        broken = set(part["source"].filter(breaks).to_pylist())
        expected, unsure = set[str](), list[Split]()
        each = thread_map if len(splits) > 1 and not format_of(splits[0]).is_one_row else map
        for split, named in zip(
            splits, each(lambda p: self._sources(p, found, broken), splits), strict=True
        ):
            expected.update(named or ())
            unsure += [split] * (named is None)
        if others := _beyond(found - expected, unsure):
            return f"has {counted(len(others), 'row')} of another unit, such as {min(others)}"
        if (absent := expected - found) and unit not in self._state.open:
            return f"lacks {counted(len(absent), 'row')}, such as {min(absent)}"
        return None

    def _sources(self, split: Split, landed: set[str], broken: set[str]) -> list[str] | None:
        """What a piece's rows must be. None where that needs it read, and it is not."""
        format = format_of(split)
        if format.is_one_row or row_keys.of_split(split) in landed:
            return [row_keys.of_split(split)]
        if (positions := format.exact_positions(split)) is not None:
            named = row_keys.of_records(split, positions)
            # A file that breaks off ends with a row that says so.
            last = max((at for at, source in enumerate(named) if source in landed), default=-1)
            return named[: last + 1] if named and named[last] in broken else named
        if self._quick:
            self.skipped = True
            return None
        stores = self._output.stores.with_attempts(3)
        try:
            if (now := stores.stat(split.uri)) and now.version == split.version:
                found = read_records(stores, split, Fields(frozenset(["source"])))
                named = row_keys.of_records(split, [record.position for record in found])
                if not format.has_own_keys:
                    return named
                stored = (record.fields for record in found)
                return [
                    r["source"] if isinstance(r, dict) else s
                    for r, s in zip(stored, named, strict=True)
                ]
        except (StoreError, FatalError, SetupError):
            pass
        self.unread.add(split.uri)
        return None


def _beyond(extra: set[str], splits: Sequence[Split]) -> set[str]:
    """Those of some sources that lie in none of these pieces of text files."""
    if any(format_of(split).has_own_keys for split in splits):
        return set()
    ranges = {storable(split.uri): format_of(split).positions(split) for split in splits}
    parts = ((source, *source.rpartition("#")) for source in extra)
    return {
        s for s, file, _, at in parts if not (at.isdecimal() and int(at) in ranges.get(file, ()))
    }


def _as_stored(schema: pa.Schema) -> pa.Schema:
    """Parquet changes some types, such as a timestamp in seconds."""
    file = pa.BufferOutputStream()
    pq.write_table(schema.empty_table(), file)
    return pq.read_schema(pa.BufferReader(file.getvalue()))
