"""Writes tables of rows into one file of another format."""

import base64
from codecs import BOM_UTF8
from collections import Counter
from collections.abc import Iterable
from pathlib import PurePosixPath
from typing import Any, BinaryIO

import msgspec
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from shardwork.jobs.commands.scoring import coco

_JSON = msgspec.json.Encoder(enc_hook=str)
# Spreadsheets skip blanks before one of these, and take the full-width forms too.
_FORMULA = r"^([\t\r\n]|\s*[=+\-@\x{FF1D}\x{FF0B}\x{FF0D}\x{FF20}])"
_OWN_CATEGORIES_FROM = 1001


def write_jsonl(tables: Iterable[pa.Table], file: BinaryIO) -> None:
    for table in tables:
        columns = [_time_as_text(column) for column in table.columns]
        for rows in pa.table(columns, table.column_names).to_batches(4096):
            file.write(_JSON.encode_lines(rows.to_pylist()))


def write_csv(tables: Iterable[pa.Table], schema: pa.Schema, file: BinaryIO) -> None:
    """With the mark by which Excel knows UTF-8."""
    names = _as_cells(pa.chunked_array([schema.names])).to_pylist()
    file.write(BOM_UTF8)
    pyarrow.csv.write_csv(pa.table([pa.array([], pa.string())] * len(names), names), file)
    options = pyarrow.csv.WriteOptions(include_header=False)
    for table in tables:
        pyarrow.csv.write_csv(pa.table(list(map(_as_cells, table.columns)), names), file, options)


def write_coco(
    tables: Iterable[pa.Table], annotations: coco.Annotations | None, numbered: bool, file: BinaryIO
) -> Counter[str]:
    """Gives what it left out. Without annotations, the numbers are COCO's own where they can be."""
    labels = dict(coco.CATEGORIES)
    left_out, separator = Counter[str](), b"[\n"
    for row in (
        row for table in tables for batch in table.to_batches(4096) for row in batch.to_pylist()
    ):
        image: Any = image_number(row["id"]) if numbered else row["id"]
        if annotations:
            image = annotations.image_of(row["id"], row["source"])
        if row["error"] or image is None:
            left_out["failed row" if row["error"] else "row that the annotations lack"] += 1
            continue
        for one in row["detections"] or ():
            own = _OWN_CATEGORIES_FROM + len(labels) - len(coco.CATEGORIES)
            label = one["label"]
            category = annotations.category(label) if annotations else labels.setdefault(label, own)
            if category is None:
                left_out["box with a label that the annotations lack"] += 1
                continue
            found = coco.result(image, category, one)
            file.write(separator + _JSON.encode({**found, "row": row["id"], "label": one["label"]}))
            separator = b",\n"
    file.write(b"[]\n" if separator == b"[\n" else b"\n]\n")
    return left_out


def image_number(id: str) -> int | str:
    stem = PurePosixPath(id).stem
    return int(stem) if stem.isdecimal() and len(stem) < 19 else id


def _time_as_text(column: pa.ChunkedArray) -> pa.ChunkedArray:
    if not pa.types.is_timestamp(column.type):
        return column
    # A part has one time, and formatting it for each row would take most of the export.
    times = column.combine_chunks().dictionary_encode()
    text = pa.array([time.isoformat() for time in times.dictionary.to_pylist()], pa.string())
    return pa.chunked_array([text.take(times.indices)])


def _as_cells(column: pa.ChunkedArray) -> pa.ChunkedArray:
    type = column.type
    if pa.types.is_integer(type) or pa.types.is_floating(type) or pa.types.is_boolean(type):
        return column
    if pa.types.is_decimal(type) or pa.types.is_timestamp(type):
        return _time_as_text(column)
    if not pa.types.is_string(type):
        column = pa.chunked_array([[_text(value) for value in column.to_pylist()]], pa.string())
    quoted = pc.binary_join_element_wise("'", column, "")
    return pc.if_else(pc.match_substring_regex(column, _FORMULA), quoted, column)


def _text(value: Any) -> str | None:
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if isinstance(value, list | dict):
        return _JSON.encode(value).decode()
    return None if value is None else str(value)
