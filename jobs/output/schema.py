"""The declared schema of an output, and values forced into it."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from shardwork.connectors.errors import SetupError
from shardwork.inference.cleaning import RAW_TEXT
from shardwork.inference.columns import UNCONVERTIBLE, as_text, exact_array, type_named
from shardwork.inference.tasks.base import COLUMNS
from shardwork.jobs.config.job import Job

COMMON = pa.schema(
    [
        ("id", pa.string()),
        ("source", pa.string()),
        ("error", pa.string()),
        ("error_message", pa.string()),
        ("processed_at", pa.timestamp("us", "UTC")),
    ]
)


def kept_column(name: str) -> str:
    return f"input_{name}"


def output_schema(job: Job, found: Mapping[str, pa.DataType], declared: pa.Schema) -> pa.Schema:
    """`found` has the types that kept fields have in Parquet input; `declared`, the backend's."""
    keep = job.input.keep
    if isinstance(keep, dict):
        found = {name: type_named(f"input.keep.{name}", alias) for name, alias in keep.items()}
    kept = [(kept_column(name), found.get(name, pa.string())) for name in keep]
    # A failed row has nulls in all of them.
    extra = [(field.name, field.type) for field in declared]
    extra = [(RAW_TEXT, pa.string()), *extra] if job.clean else extra
    answers = [] if job.backend.type == "prepare" else COLUMNS[job.task]
    schema = pa.schema([*COMMON, *kept, *answers, *extra])
    # Spark and DuckDB do not tell `Text` from `text`.
    name, count = Counter(name.lower() for name in schema.names).most_common(1)[0]
    if count > 1:
        raise SetupError(
            f"The output would have two columns named {name}. The backend's columns and "
            f"input.keep cannot repeat a name, or take one of Shardwork's: "
            f"{', '.join(COMMON.names + COLUMNS[job.task].names)}."
        )
    try:
        trial = pa.BufferOutputStream()
        pq.write_table(pa.Table.from_pylist([{}], schema), trial)
        pq.ParquetFile(pa.BufferReader(trial.getvalue())).read()
    except pa.ArrowException as error:
        raise SetupError(f"A declared or kept column cannot be stored: {error}") from error
    return schema


def answer_schema(job: Job, schema: pa.Schema) -> pa.Schema:
    """The columns that come from the task and the backend."""
    return pa.schema(list(schema)[len(COMMON) + len(job.input.keep) :])


def kept_array(values: Sequence[Any], type: pa.DataType) -> tuple[pa.Array, list[int]]:
    """The values in a kept column's type, and the positions of those that do not fit it."""
    if pa.types.is_string(type) or pa.types.is_large_string(type):
        return pa.array([as_text(value) for value in values], type), []
    try:
        # CSV cells and folder names are text, whatever they stand for.
        if all(value is None or isinstance(value, str) for value in values):
            cells = [(value and value.strip()) or None for value in values]
            if pa.types.is_integer(type):
                # pandas writes 31.0 in an integer column that has nulls.
                cells = [cell and cell.removesuffix(".0") for cell in cells]
            return (pa.array(cells).cast(type) if any(cells) else pa.nulls(len(cells), type)), []
        return exact_array(values, type), []
    except UNCONVERTIBLE:
        if len(values) == 1:
            return pa.nulls(1, type), [0]
    half = len(values) // 2
    (left, unfit), (right, later) = kept_array(values[:half], type), kept_array(values[half:], type)
    return pa.concat_arrays([left, right]), unfit + [half + position for position in later]
