"""An output as it is now, read a few parts at a time."""

from collections.abc import Iterator, Sequence
from functools import cached_property

import pyarrow as pa

from shardwork.connectors import uris
from shardwork.connectors.errors import FatalError, SetupError, StoreError
from shardwork.connectors.parts import part_name
from shardwork.connectors.threads import thread_map
from shardwork.inference.settings import TaskName
from shardwork.jobs.commands.status import is_running, output_at
from shardwork.jobs.config.job import Job
from shardwork.jobs.config.load import build_job
from shardwork.jobs.output.schema import COMMON, kept_column

UNIT = "_unit"

_PARTS_AHEAD = 8
_ROWS_AT_ONCE = 32_768


class OutputReader:
    def __init__(self, location: str) -> None:
        self.output = output_at(location)
        self.stored_job = self.output.require_job_file()
        self.state = self.output.load()
        if strays := self.state.parts.keys() - self.state.plan.rows.keys():
            raise FatalError(
                f"{part_name(min(strays))} belongs to no unit, so rows may be there twice. Run "
                "`shardwork verify` on the output."
            )
        self.schema, self.name = self.stored_job.columns, uris.display(self.output.uri)
        self.summary = self.state.summary(self.output.uri)
        self.summary.running = is_running(self.output)
        self.prepared = self.stored_job.settings["backend.type"] == "prepare"
        self.task: TaskName = "predict" if self.prepared else self.stored_job.settings["task"]

    @cached_property
    def job(self) -> Job:
        return build_job(self.stored_job.nested_settings())

    @property
    def model(self) -> str:
        settings = self.stored_job.settings
        names = (settings.get(f"backend.{key}") for key in ("model", "class", "endpoint", "url"))
        words = (next(filter(None, names), settings["backend.type"]), settings["backend.version"])
        return " ".join(filter(None, words))

    @property
    def kept(self) -> list[str]:
        return list(self.stored_job.settings["input.keep"])

    @property
    def answers(self) -> list[str]:
        """The columns that the model gave."""
        return [] if self.prepared else self.schema.names[len(COMMON) + len(self.kept) :]

    def kept_column(self, option: str, name: str) -> str:
        """For a field by its own name, or by its column's."""
        for field in self.kept:
            if name in (field, kept_column(field)):
                return kept_column(field)
        kept = f"It has {', '.join(self.kept)}." if self.kept else "It has none."
        raise SetupError(f"{option}: {self.name} has no kept field {name!r} (input.keep). {kept}")

    def tables(self, columns: Sequence[str] | None = None) -> Iterator[pa.Table]:
        """Its rows with their UNIT, in tables of a bounded size."""
        names = list(dict.fromkeys(columns or self.schema.names))
        schema = pa.schema(map(self.schema.field, names))

        def read(unit: str) -> pa.Table:
            try:
                part = self.output.read_part(unit, columns and names, schema)
            except StoreError as error:
                # A run may be replacing its rows.
                if error.cause != "missing":
                    raise
                part = schema.empty_table()
            return part.append_column(UNIT, pa.repeat(unit, len(part)))

        ahead = 1 if self.prepared and not columns else _PARTS_AHEAD
        waiting: list[pa.Table] = []
        rows = size = 0
        for part in thread_map(read, sorted(self.state.parts), ahead):
            for start in range(0, len(part), _ROWS_AT_ONCE):
                waiting.append(part.slice(start, _ROWS_AT_ONCE))
                rows, size = rows + len(waiting[-1]), size + waiting[-1].nbytes
                if rows >= _ROWS_AT_ONCE // 2 or size > 16 << 20:
                    yield pa.concat_tables(waiting).combine_chunks()
                    waiting, rows, size = [], 0, 0
        if waiting:
            yield pa.concat_tables(waiting).combine_chunks()

    @property
    def caveat(self) -> list[str]:
        done = self.summary.complete
        return [] if done else [f"{self.name} is not complete. These are its rows so far."]
