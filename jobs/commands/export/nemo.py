"""Transcripts as a NeMo manifest, whose lines say where each row's audio is."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, suppress
from functools import lru_cache
from typing import Any

import pyarrow as pa

from shardwork.connectors import uris
from shardwork.connectors.errors import StoreError
from shardwork.connectors.formats.base import Split
from shardwork.connectors.formats.batches import Record
from shardwork.connectors.formats.registry import format_of, read_records, read_split
from shardwork.inference.rows import RowInput, kept_column
from shardwork.jobs.commands.export.formats import iter_rows
from shardwork.jobs.output import source_column
from shardwork.jobs.output.reader import UNIT, OutputReader
from shardwork.jobs.worker.media_rows import record_row, wanted_fields

Line = dict[str, Any]


def nemo_lines(
    reader: OutputReader,
    tables: Iterable[pa.Table],
    reference: str | None,
    more: Sequence[str],
    left_out: Counter[str],
) -> Iterator[Line]:
    """With a `reference` column, that is the `text`, and the transcript is `pred_text`."""
    finder = _AudioFinder(reader)
    for row in iter_rows(tables):
        if row["error"]:
            left_out["failed row"] += 1
        elif not (audio := finder.find(row)):
            left_out["row whose audio has no path: add input.media to input.keep"] += 1
        else:
            texts = {"text": row["text"]}
            if reference:
                texts = {"text": row[reference], "pred_text": row["text"]}
            line = {**audio, "duration": row.get("duration"), **texts, "lang": row.get("language")}
            line = {key: value for key, value in line.items() if value is not None}
            yield line | {name: row[name] for name in more if name not in line}


class _AudioFinder:
    """Finds a row's audio from its kept fields, or else by reading its record again."""

    def __init__(self, reader: OutputReader) -> None:
        self._reader = reader
        self._given = given = reader.job.input
        named = list(filter(None, (given.media, given.offset)))
        self._kept = named if named and set(named) <= set(reader.kept_fields) else []
        self._of_unit = lru_cache(1)(self._read_unit)
        self._splits = lru_cache(1)(reader.state.plan.splits)

    def find(self, row: dict[str, Any]) -> Line | None:
        if found := self._of_unit(row[UNIT]).get(row["source"]):
            return found
        if not self._kept:
            return None
        splits = self._splits(row[UNIT])
        file = source_column.file_finder(splits)(row["source"])
        split = next(split for split in splits if split.uri == file)
        fields = {name: row[kept_column(name, row)] for name in self._kept}
        return self._of_record(split, Record(0, fields | {"source": row["source"]}))[1]

    def _read_unit(self, unit: str) -> dict[str, Line]:
        found: dict[str, Line] = {}
        for split in self._splits(unit):
            with suppress(StoreError):
                found |= {source: line for source, line in self._of_split(split) if line}
        return found

    def _of_split(self, split: Split) -> Iterator[tuple[str, Line | None]]:
        stores, format = self._reader.output.stores, format_of(split)
        if format.is_one_row:
            yield source_column.of_split(split), {"audio_filepath": uris.display(split.uri)}
            return
        current = stores.stat(split.uri)
        if self._kept or self._given.prepared or not current or current.version != split.version:
            return
        if not format.has_keys:
            for record in read_records(stores, split, wanted_fields(self._reader.job)):
                yield self._of_record(split, record)
            return
        # As in NeMo's tarred manifests: the member's name, and the number in its shard's.
        shard: Line = {"tar_filepath": uris.display(split.uri)}
        if numbers := re.findall(r"\d+", uris.name(split.uri)):
            shard["shard_id"] = int(numbers[-1])
        with closing(read_split(stores, split, frozenset())) as batches:
            for batch in batches:
                for position, key in zip(batch.positions.tolist(), batch.keys(), strict=True):
                    source = source_column.of_record(split.source_name, position)
                    yield source, {"audio_filepath": f"{key}.{self._given.media}", **shard}

    def _of_record(self, split: Split, record: Record) -> tuple[str, Line | None]:
        if self._given.prepared:
            return "", None
        source, input, media = record_row(self._given, split, record)
        if not (isinstance(input, RowInput) and isinstance(media, str)):
            return source, None
        offset = {"offset": input.offset} if self._given.offset else {}
        return source, {"audio_filepath": uris.display(media), **offset}
