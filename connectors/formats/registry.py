"""The list of input formats, and splitting and reading a file in any of them."""

from contextlib import closing
from itertools import islice

from shardwork.connectors.formats.base import Fields, InputFormat, Split
from shardwork.connectors.formats.batches import Record
from shardwork.connectors.formats.delimited import CSV, LEGACY, TSV
from shardwork.connectors.formats.jsonl import JSONL
from shardwork.connectors.formats.media_file import MEDIA_FILE
from shardwork.connectors.formats.parquet import PARQUET, PREPARED
from shardwork.connectors.stores.client import Stores

FORMATS: dict[str, InputFormat] = {
    format.name: format for format in (JSONL, CSV, TSV, PARQUET, PREPARED, MEDIA_FILE, *LEGACY)
}


def detect_format(uri: str, named: bool) -> InputFormat | None:
    """The record format that a file's name shows. `named` if the user gave that name."""
    return next((format for format in FORMATS.values() if format.matches(uri, named)), None)


def format_of(split: Split) -> InputFormat:
    return FORMATS[split.format]


def split_file(
    stores: Stores, rest: Split, max_rows: int, max_bytes: int, max_splits: int | None = None
) -> list[Split]:
    """The first splits of the rest of a file."""
    with closing(format_of(rest).split(stores, rest, max_rows, max_bytes)) as splits:
        return list(islice(splits, max_splits))


def read_records(
    stores: Stores, split: Split, fields: Fields, limit: int | None = None
) -> list[Record]:
    """The first records of a split, or all of them."""
    with closing(format_of(split).read(stores, split, fields)) as batches:
        return list(islice((record for batch in batches for record in batch.rows()), limit))
