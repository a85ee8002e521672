"""Writers for the single-file formats: JSON Lines, CSV and COCO results."""

import base64
from codecs import BOM_UTF8
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import PurePosixPath
from typing import Any, BinaryIO

import msgspec
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from shardwork.jobs.commands.scoring import coco

_JSON = msgspec.json.Encoder(enc_hook=str)
# The start of a spreadsheet formula. Spreadsheets skip blanks first, and take full-width forms too.
_FORMULA = r"^([\t\r\n]|\s*[=+\-@\x{FF1D}\x{FF0B}\x{FF0D}\x{FF20}])"
_FIRST_CUSTOM_CATEGORY = 1001
_BATCH_ROWS = 4096


def iter_rows(
    tables: Iterable[pa.Table], batch_rows: int = _BATCH_ROWS
) -> Iterator[dict[str, Any]]:
    """Yield rows as dicts, converting only `batch_rows` of them at a time."""
    for table in tables:
        for batch in table.to_batches(batch_rows):
            yield from batch.to_pylist()


def write_jsonl(tables: Iterable[pa.Table], file: BinaryIO) -> None:
    for table in tables:
        columns = [_timestamps_as_text(column) for column in table.columns]
        for batch in pa.table(columns, table.column_names).to_batches(_BATCH_ROWS):
            file.write(_JSON.encode_lines(batch.to_pylist()))


def write_lines(lines: Iterable[dict[str, Any]], file: BinaryIO) -> None:
    file.writelines(_JSON.encode(line) + b"\n" for line in lines)


def write_csv(tables: Iterable[pa.Table], schema: pa.Schema, file: BinaryIO) -> None:
    """Write CSV, with the byte order mark by which Excel recognizes UTF-8."""
    names = _as_cells(pa.chunked_array([schema.names])).to_pylist()
    file.write(BOM_UTF8)
    header = pa.table([pa.array([], pa.string()) for _ in names], names)
    pyarrow.csv.write_csv(header, file)
    options = pyarrow.csv.WriteOptions(include_header=False)
    for table in tables:
        pyarrow.csv.write_csv(pa.table(list(map(_as_cells, table.columns)), names), file, options)


def write_coco(
    tables: Iterable[pa.Table],
    annotations: coco.CocoAnnotations | None,
    file: BinaryIO,
    *,
    by_number: bool,
) -> Counter[str]:
    """Write COCO results, and return the counts of what was skipped, by reason.

    With no annotations, categories get COCO's own ids where they can, and an image's id is the
    row's, or with `by_number` the number in it.
    """
    categories = dict(coco.CATEGORIES)

    def image_of(row: dict[str, Any]) -> coco.CocoId | None:
        if annotations:
            return annotations.image_of(row["id"], row["source"])
        return image_number(row["id"]) if by_number else str(row["id"])

    def category_of(label: str) -> coco.CocoId | None:
        if annotations:
            return annotations.category(label)
        next_custom = _FIRST_CUSTOM_CATEGORY + len(categories) - len(coco.CATEGORIES)
        return categories.setdefault(label, next_custom)

    skipped = Counter[str]()
    is_empty = True
    for row in iter_rows(tables):
        if row["error"]:
            skipped["failed row"] += 1
            continue
        image = image_of(row)
        if image is None:
            skipped["row that the annotations lack"] += 1
            continue
        for detection in row["detections"] or ():
            category = category_of(detection["label"])
            if category is None:
                skipped["box with a label that the annotations lack"] += 1
                continue
            entry = coco.result_entry(image, category, detection)
            file.write(b"[\n" if is_empty else b",\n")
            file.write(_JSON.encode({**entry, "row": row["id"], "label": detection["label"]}))
            is_empty = False
    file.write(b"[]\n" if is_empty else b"\n]\n")
    return skipped


def image_number(id: str) -> int | str:
    """The number that is an id's file name, as in `000139.jpg`, or else the id itself."""
    stem = PurePosixPath(id).stem
    return int(stem) if stem.isdecimal() and len(stem) < 19 else id


def _timestamps_as_text(column: pa.ChunkedArray) -> pa.ChunkedArray:
    if not pa.types.is_timestamp(column.type):
        return column
    # A part has one time, and formatting it for each row would take most of the export.
    times = column.combine_chunks().dictionary_encode()
    text = pa.array([time.isoformat() for time in times.dictionary.to_pylist()], pa.string())
    return pa.chunked_array([text.take(times.indices)])


def _as_cells(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """A column as CSV cells, none of which a spreadsheet would run as a formula."""
    type = column.type
    if pa.types.is_integer(type) or pa.types.is_floating(type) or pa.types.is_boolean(type):
        return column
    if pa.types.is_decimal(type) or pa.types.is_timestamp(type):
        return _timestamps_as_text(column)
    if not pa.types.is_string(type):
        column = pa.chunked_array([list(map(_cell_text, column.to_pylist()))], pa.string())
    quoted = pc.binary_join_element_wise("'", column, "")
    return pc.if_else(pc.match_substring_regex(column, _FORMULA), quoted, column)


def _cell_text(value: Any) -> str | None:
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if isinstance(value, list | dict):
        return _JSON.encode(value).decode()
    return None if value is None else str(value)
