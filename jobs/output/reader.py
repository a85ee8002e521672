"""Read-only access to an output's rows, a few parts at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import pyarrow as pa

from shardwork.connectors import tables, uris
from shardwork.connectors.errors import FatalError, SetupError, StoreError
from shardwork.connectors.parts import JOB, part_name, partition_values
from shardwork.connectors.stores.access import Access, access_to
from shardwork.connectors.stores.client import Stores
from shardwork.connectors.threads import thread_map
from shardwork.inference.rows import kept_column
from shardwork.inference.tasks.registry import load_task
from shardwork.jobs.config.job import Job
from shardwork.jobs.config.load import build_job, expand, read_settings
from shardwork.jobs.config.storage import access_by_prefix
from shardwork.jobs.config.stores import OutputSettings
from shardwork.jobs.output.format import COMMON_COLUMNS
from shardwork.jobs.output.lease import claims, is_dead
from shardwork.jobs.output.schema import kept_columns, without
from shardwork.jobs.output.state import OutputFolder

UNIT = "_shardwork_unit"
"""The column in which `OutputReader.tables` gives each row's unit."""

BATCH_ROWS = 32_768

_BATCH_BYTES = 16 << 20
_PREFETCH_PARTS = 8
_JOB_FILE_SUFFIXES = (".yaml", ".yml", ".json")


def output_at(location: str) -> OutputFolder:
    """The output at a path or URI as the user gave it, which may hold credentials."""
    uri = uris.absolute(location)
    return OutputFolder(Stores().with_credentials(uri), uris.redact(uri))


def open_output(location: str) -> OutputFolder:
    """The output at a location, or that of the job file there, with the job's `storage`."""
    output = output_at(location)
    is_named_as_job = output.uri.lower().endswith(_JOB_FILE_SUFFIXES)
    if location == "-" or (is_named_as_job and output.stores.stat(output.uri)):
        return _output_of_job(location)
    given = {"output": output.uri, "storage": output.require_job_file().settings.get("storage", {})}
    storage = access_by_prefix(OutputSettings.of(given, uris.display(output.own(JOB))).storage)
    # The default credentials have just reached the output, and may not be able to assume its role.
    storage[output.uri + "/"] = Access(kms_key=access_to(output.uri, storage).kms_key)
    return OutputFolder(replace(output.stores, storage=storage), output.uri)


def _output_of_job(job_file: str) -> OutputFolder:
    """A job file's output. Its other settings, and the variables that they name, are not needed."""
    name = uris.redact(job_file)
    settings = read_settings(job_file)
    wanted = {key: settings[key] for key in OutputSettings.model_fields if key in settings}
    job = OutputSettings.of(expand(wanted, name), name)
    output = output_at(job.output)
    return OutputFolder(replace(output.stores, storage=access_by_prefix(job.storage)), output.uri)


def is_running(output: OutputFolder) -> bool:
    """Whether a run that may still be alive holds the output's lease."""
    return any(not is_dead(owner) for _, owner in claims(output))


@dataclass(frozen=True)
class PartReader:
    """Reads some columns of a unit's part, and its partition's values. It can be pickled."""

    output: OutputFolder
    schema: pa.Schema
    is_selection: bool

    def __call__(self, unit: str) -> pa.Table:
        values = partition_values(unit)
        stored = without(self.schema, values)
        stored = stored if stored.names else pa.schema([COMMON_COLUMNS.field("id")])
        try:
            part = self.output.read_part(unit, stored.names if self.is_selection else None, stored)
        except StoreError as error:
            # A run may be replacing its rows.
            if error.cause != "missing":
                raise
            return self.schema.empty_table()
        for key, value in values.items():
            part = part.append_column(key, pa.repeat(pa.scalar(value, pa.string()), len(part)))
        return part.select(self.schema.names)


class OutputReader:
    """The job, counts and committed rows of an output, which a run may still be writing."""

    def __init__(self, location: str, batch_rows: int = BATCH_ROWS) -> None:
        self._batch_rows = batch_rows
        self.output = open_output(location)
        self.stored_job = self.output.require_job_file()
        self.state = self.output.load()
        if strays := self.state.parts.keys() - self.state.plan.rows.keys():
            raise FatalError(
                f"{part_name(min(strays))} belongs to no unit, so rows may be there twice. Run "
                "`shardwork verify` on the output."
            )
        self.name = uris.display(self.output.uri)
        self.schema = self.stored_job.columns
        """With a column for each key of a partitioned output."""
        for key in self.stored_job.partition_by:
            self.schema = self.schema.append(pa.field(key, pa.string()))
        self.summary = self.output.summary(self.state)
        self.summary.running = is_running(self.output)
        self.is_prepared = self.stored_job.is_prepared
        self.task_name = self.stored_job.settings["task"]
        if self.is_prepared:
            # `prepare` runs no model, so its output has none of the task's columns.
            self.task_name = "predict"
        self.task = load_task(self.task_name) if self.is_prepared else self.stored_job.task
        self.task_columns: pa.Schema = without(
            self.task.columns, self.stored_job.settings.get("drop", ())
        )

    @property
    def task_media(self) -> str | None:
        """What the task decodes from each row: "audio", "image" or nothing."""
        return None if self.task.media.is_record else self.task.media.name

    @cached_property
    def job(self) -> Job:
        return build_job(self.stored_job.nested_settings())

    @property
    def model(self) -> str:
        """The model's name and version, for display."""
        settings = self.stored_job.settings
        names = (settings.get(f"backend.{key}") for key in ("model", "class", "endpoint", "url"))
        name = next(filter(None, names), settings["backend.type"])
        version = settings["backend.version"]
        return f"{name} {version}" if version else str(name)

    @property
    def kept_fields(self) -> list[str]:
        """Those that were not dropped."""
        kept = self.stored_job.settings["input.keep"]
        return [name for name in kept if kept_column(name, self.schema.names) in self.schema.names]

    @property
    def kept_columns(self) -> list[str]:
        return kept_columns(self.kept_fields, self.schema)

    @property
    def answer_columns(self) -> list[str]:
        """The columns that the task, the model and the steps produced."""
        if self.is_prepared:
            return []
        others = {*COMMON_COLUMNS.names, *self.kept_columns, *self.stored_job.partition_by}
        return [name for name in self.schema.names if name not in others]

    @property
    def warnings(self) -> list[str]:
        """What a command should say about the rows that it reads from here."""
        if self.summary.complete:
            return []
        return [f"{self.name} is not complete. These are its rows so far."]

    def kept_column(self, option: str, name: str) -> str:
        """The column of the kept field that `option` names, by the field's name or the column's."""
        for field, column in zip(self.kept_fields, self.kept_columns, strict=True):
            if name in (field, column):
                return column
        if name in self.stored_job.partition_by:
            return name
        available = ", ".join(self.kept_fields) or "none"
        raise SetupError(
            f"{option}: {self.name} has no kept field {name!r} (input.keep). It has {available}."
        )

    def tables(self, columns: Sequence[str] | None = None) -> Iterator[pa.Table]:
        """Yield all rows, with the given columns and UNIT, in tables of a bounded size."""
        buffered: list[pa.Table] = []
        rows = size = 0
        for part in self._parts(columns):
            for batch in self._batches(part):
                buffered.append(batch)
                rows += len(batch)
                size += batch.nbytes
                if rows >= self._batch_rows // 2 or size > _BATCH_BYTES:
                    yield tables.compact(pa.concat_tables(buffered))
                    buffered = []
                    rows = size = 0
        if buffered:
            yield tables.compact(pa.concat_tables(buffered))

    def _batches(self, part: pa.Table) -> Iterator[pa.Table]:
        for start in range(0, len(part), self._batch_rows):
            yield from tables.bounded_slices(part.slice(start, self._batch_rows), _BATCH_BYTES)

    def part_reader(self, columns: Sequence[str] | None) -> "PartReader":
        names = list(dict.fromkeys(columns or self.schema.names))
        if unknown := [name for name in names if name not in self.schema.names]:
            available = ", ".join(self.schema.names)
            raise SetupError(f"{self.name} has no column {unknown[0]!r}, only {available}.")
        return PartReader(self.output, pa.schema(map(self.schema.field, names)), bool(columns))

    def _parts(self, columns: Sequence[str] | None) -> Iterator[pa.Table]:
        read_part = self.part_reader(columns)

        def read(unit: str) -> pa.Table:
            part = read_part(unit)
            return part.append_column(UNIT, pa.repeat(unit, len(part)))

        # A whole prepared part holds its rows' media, so it is large.
        prefetch = 1 if self.is_prepared and not columns else _PREFETCH_PARTS
        return thread_map(read, sorted(self.state.parts), prefetch)
