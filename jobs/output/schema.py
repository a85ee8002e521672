"""The declared schema of an output, and values forced into it."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping

import pyarrow as pa
import pyarrow.parquet as pq

from shardwork.connectors.errors import SetupError
from shardwork.inference.columns import type_named
from shardwork.inference.rows import kept_column
from shardwork.inference.steps.clean import RAW_TEXT
from shardwork.jobs.config.job import Job, build_backend, task_of
from shardwork.jobs.output.format import COMMON_COLUMNS, StoredJob


def output_schema(
    job: Job,
    kept_types: Mapping[str, pa.DataType],
    declared: Iterable[pa.Field],
    keys: Collection[str] = (),
) -> pa.Schema:
    """An output's columns before `drop`. `declared` are those of the backend and the steps.

    A kept field that is not among the input's `keys` is a path.
    """
    keep = job.input.keep
    if isinstance(keep, dict):
        kept_types = {name: type_named(f"input.keep.{name}", alias) for name, alias in keep.items()}
    task = task_of(job)
    task_columns = task.speaker_columns if job.has_speakers else task.columns
    assert task_columns is not None
    columns = list(COMMON_COLUMNS)
    of_keys = {f"input_{key}" for key in keys}
    columns += [(kept_column(name, of_keys), kept_types.get(name, pa.string())) for name in keep]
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
            f"The output would have two columns named {name}. The backend, the steps and "
            f"input.keep cannot repeat a name, or take one of Shardwork's: "
            f"{', '.join(COMMON_COLUMNS.names + task_columns.names)}."
        )
    if taken := [key for key in job.partition_by if key.lower() in map(str.lower, schema.names)]:
        raise SetupError(
            f"output.partition_by: the output has a column {taken[0]} of its own, which readers "
            "would confuse with the folder."
        )
    droppable = [name for name in schema.names if name not in COMMON_COLUMNS.names]
    if wrong := [name for name in job.drop if name not in droppable]:
        raise SetupError(
            f"drop: {wrong[0]} is not a column that can be dropped. Those are "
            f"{', '.join(droppable)}."
        )
    try:
        trial = pa.BufferOutputStream()
        pq.write_table(pa.table([pa.nulls(1, type) for type in schema.types], schema=schema), trial)
        pq.ParquetFile(pa.BufferReader(trial.getvalue())).read()
    except pa.ArrowException as error:
        raise SetupError(f"A declared or kept column cannot be stored: {error}") from error
    return schema


def kept_columns(fields: Iterable[str], schema: pa.Schema) -> list[str]:
    return [kept_column(name, schema.names) for name in fields]


def stored_kept_types(earlier: StoredJob, job: Job) -> dict[str, pa.DataType]:
    """The types that the job's kept fields have in an existing output."""
    stored = {column.name: column.type for column in earlier.full_columns}
    return {name: stored.get(kept_column(name, stored), pa.string()) for name in job.input.keep}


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


def without(schema: pa.Schema, names: Collection[str]) -> pa.Schema:
    return pa.schema([field for field in schema if field.name not in names], schema.metadata)


def answer_schema(job: Job, schema: pa.Schema) -> pa.Schema:
    """The columns that come from the task, the backend and the steps."""
    return without(step_columns(schema), kept_columns(job.input.keep, schema))


def step_columns(schema: pa.Schema) -> pa.Schema:
    """The columns that the steps see: the kept ones and the answer's."""
    return without(schema, COMMON_COLUMNS.names).remove_metadata()


def input_columns(kept_fields: Iterable[str], schema: pa.Schema) -> pa.Schema:
    """The columns that a row has before the backend: its keys, its error and its kept fields."""
    names = {*COMMON_COLUMNS.names, *kept_columns(kept_fields, schema)} - {"processed_at"}
    return pa.schema([field for field in schema if field.name in names])
