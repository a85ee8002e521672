"""The declared schema of an output, and values forced into it."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from shardwork.connectors.errors import SetupError
from shardwork.inference.cleaning import RAW_TEXT
from shardwork.inference.columns import as_text, convert_each, is_text, parsed_array, type_named
from shardwork.jobs.config.job import Job, build_backend, task_of
from shardwork.jobs.output.format import COMMON_COLUMNS, StoredJob


def kept_column(name: str) -> str:
    return f"input_{name}"


def output_schema(
    job: Job, kept_types: Mapping[str, pa.DataType], declared: Iterable[pa.Field]
) -> pa.Schema:
    """An output's columns, given the kept fields' types in the input and the backend's columns."""
    keep = job.input.keep
    if isinstance(keep, dict):
        kept_types = {name: type_named(f"input.keep.{name}", alias) for name, alias in keep.items()}
    task_columns = task_of(job).columns
    columns = list(COMMON_COLUMNS)
    columns += [(kept_column(name), kept_types.get(name, pa.string())) for name in keep]
    if not build_backend(job).profile.stores_input:
        columns += task_columns
    if job.clean:
        columns.append((RAW_TEXT, pa.string()))
    # All are nullable, since a failed row has no value in any.
    columns += [(field.name, field.type) for field in declared]
    schema = pa.schema(columns)

    # Spark and DuckDB do not tell `Text` from `text`.
    name, count = Counter(name.lower() for name in schema.names).most_common(1)[0]
    if count > 1:
        raise SetupError(
            f"The output would have two columns named {name}. The backend's columns and "
            f"input.keep cannot repeat a name, or take one of Shardwork's: "
            f"{', '.join(COMMON_COLUMNS.names + task_columns.names)}."
        )
    try:
        trial = pa.BufferOutputStream()
        pq.write_table(pa.table([pa.nulls(1, type) for type in schema.types], schema=schema), trial)
        pq.ParquetFile(pa.BufferReader(trial.getvalue())).read()
    except pa.ArrowException as error:
        raise SetupError(f"A declared or kept column cannot be stored: {error}") from error
    return schema


def stored_kept_types(earlier: StoredJob, job: Job) -> dict[str, pa.DataType]:
    """The types that the job's kept fields have in an existing output."""
    stored = {column.name: column.type for column in earlier.columns}
    return {name: stored.get(kept_column(name), pa.string()) for name in job.input.keep}


def check_same_columns(earlier: StoredJob, schema: pa.Schema) -> None:
    if schema == earlier.columns:
        return
    old = [f"{column.name}: {column.type}" for column in earlier.columns]
    new = [f"{column.name}: {column.type}" for column in schema]
    differences = [f"without {column}" for column in old if column not in new]
    differences += [f"with {column}" for column in new if column not in old]
    raise SetupError(
        f"The output's columns would change ({', '.join(differences) or 'in their order'}), "
        "and all parts must have the same. Use another output, or --overwrite."
    )


def answer_schema(job: Job, schema: pa.Schema) -> pa.Schema:
    """The columns that come from the task and the backend."""
    return pa.schema(list(schema)[len(COMMON_COLUMNS) + len(job.input.keep) :])


def input_columns(job: Job, schema: pa.Schema) -> pa.Schema:
    """The columns that a row has before the backend: its keys, its error and its kept fields."""
    leading = list(schema)[: len(COMMON_COLUMNS) + len(job.input.keep)]
    return pa.schema([field for field in leading if field.name != "processed_at"])


def kept_array(values: Sequence[Any], type: pa.DataType) -> tuple[pa.Array, list[int]]:
    """The values in a kept column's type, and the positions of those that do not fit it."""
    if is_text(type):
        return pa.array([as_text(value) for value in values], type), []
    return convert_each(partial(parsed_array, type=type), values, type)
