"""The list of input formats, and splitting and reading a file in any of them."""

import json
from collections.abc import Generator
from contextlib import closing
from itertools import islice

import numpy as np

from shardwork.connectors.formats.base import Dialect, Fields, InputFormat, Split
from shardwork.connectors.formats.batches import Record, RowBatch
from shardwork.connectors.formats.delimited import CSV, LEGACY, TSV
from shardwork.connectors.formats.jsonl import JSONL
from shardwork.connectors.formats.media_file import MEDIA_FILE
from shardwork.connectors.formats.parquet import OUTPUT_PART, PARQUET, PREPARED
from shardwork.connectors.formats.selection import unpack_positions
from shardwork.connectors.formats.tar import TAR
from shardwork.connectors.stores.client import Stores

FORMATS: dict[str, InputFormat] = {
    format.name: format
    for format in (JSONL, CSV, TSV, PARQUET, TAR, PREPARED, OUTPUT_PART, MEDIA_FILE, *LEGACY)
}


def detect_format(uri: str, named: bool) -> InputFormat | None:
    """The record format that a file's name shows. `named` if the user gave that name."""
    return next((format for format in FORMATS.values() if format.matches(uri, named)), None)


def format_of(split: Split) -> InputFormat:
    name, _, dialect = split.format.partition(" ")
    return FORMATS[name].with_dialect(Dialect(*json.loads(dialect))) if dialect else FORMATS[name]


def split_file(
    stores: Stores, rest: Split, max_rows: int, max_bytes: int, max_splits: int | None = None
) -> list[Split]:
    """The first splits of the rest of a file."""
    with closing(format_of(rest).split(stores, rest, max_rows, max_bytes)) as splits:
        return list(islice(splits, max_splits))


def read_split(stores: Stores, split: Split, fields: Fields) -> Generator[RowBatch, None, None]:
    """The records of a split, in order. No batch is empty."""
    with closing(format_of(split).read(stores, split, fields)) as batches:
        if split.only is None:
            yield from batches
            return
        wanted = unpack_positions(split.only)
        for batch in batches:
            if len(indices := np.flatnonzero(np.isin(batch.positions, wanted))):
                yield batch.take(indices)
            if batch.positions[-1] >= wanted[-1]:
                return


def read_records(
    stores: Stores, split: Split, fields: Fields, limit: int | None = None
) -> list[Record]:
    """The first records of a split, or all of them."""
    with closing(read_split(stores, split, fields)) as batches:
        return list(islice((record for batch in batches for record in batch.rows()), limit))
