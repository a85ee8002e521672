"""Reads an output folder: its state, its plan and what has landed."""

import json
import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TypeVar

import pyarrow as pa

from shardwork.connectors import uris
from shardwork.connectors.errors import FatalError, SetupError, StoreError, describe
from shardwork.connectors.formats.base import Split
from shardwork.connectors.parts import (
    JOB,
    STATE_FOLDER,
    SUCCESS,
    is_output_file,
    part_name,
    read_part,
    unit_of,
)
from shardwork.connectors.stores.client import Stores
from shardwork.connectors.stores.driver import Entry
from shardwork.connectors.threads import thread_map
from shardwork.jobs.output import row_keys
from shardwork.jobs.output.counts import COUNTED_COLUMNS, RowCounts
from shardwork.jobs.output.plan import Plan, SegmentHeader, Units, read_head, read_units
from shardwork.jobs.output.resume import FORMAT, StoredJob
from shardwork.jobs.summary import Summary

T = TypeVar("T")

PLAN = "plan/"
OPEN = "open/"
RUNS = "runs/"
BATCH = "batch/"
INTENT = "intent.json"
TALLIES = "tallies.json"
SUMMARY = "summary.json"
EFFORT = "effort.json"

RESTORE = "Restore it, or start again with --overwrite."


@dataclass
class OutputState:
    stored_job: StoredJob | None = None
    plan: Plan = field(default_factory=Plan)
    parts: dict[str, RowCounts] = field(default_factory=dict)
    open: set[str] = field(default_factory=set)
    """Units whose part, if they have one, holds only some of their rows."""
    marked_complete: bool = False

    def is_done(self, unit: str) -> bool:
        return unit in self.parts and unit not in self.open

    @property
    def all_done(self) -> bool:
        plan = self.plan
        return (
            plan.listed and not plan.uncut and bool(plan.rows) and all(map(self.is_done, plan.rows))
        )

    @property
    def counts(self) -> RowCounts:
        return RowCounts.total(self.parts[unit] for unit in sorted(self.parts))

    def rows_left(self, unit: str) -> int:
        landed = self.parts[unit].rows if unit in self.parts else 0
        return max(self.plan.rows[unit] - landed, 0)

    def summary(self, output: str) -> Summary:
        counts = self.counts
        return Summary(
            output=uris.display(output),
            rows=counts.rows,
            succeeded=counts.rows - counts.failed,
            failed=counts.failed,
            causes=counts.causes,
            examples=counts.examples,
            pending=sum(
                self.rows_left(unit) for unit in list(self.plan.rows) if not self.is_done(unit)
            ),
            complete=self.marked_complete and self.all_done,
        )


@dataclass(frozen=True)
class Output:
    stores: Stores
    uri: str

    def part(self, unit: str) -> str:
        return f"{self.uri}/{part_name(unit)}"

    def own(self, name: str) -> str:
        return f"{self.uri}/{STATE_FOLDER}/{name}"

    def segment(self, number: int) -> str:
        return self.own(f"{PLAN}{number:08d}.json.gz")

    @property
    def success(self) -> str:
        return f"{self.uri}/{SUCCESS}"

    def read_part(
        self, unit: str, columns: Sequence[str] | None = None, schema: pa.Schema | None = None
    ) -> pa.Table:
        return read_part(self.stores, self.part(unit), columns, schema)

    def part_versions(self) -> dict[str, str]:
        listed = self.stores.list(f"{self.uri}/part-")
        found = ((unit_of(uris.below(self.uri, entry.uri)), entry.version) for entry in listed)
        return {unit: version for unit, version in found if unit}

    def check_no_foreign_files(self) -> None:
        """Raise unless everything in the folder is Shardwork's, or hidden from readers."""
        if (file := self.stores.stat(self.uri)) and (file.size or uris.scheme(self.uri) == "file"):
            raise SetupError(f"output: {uris.display(self.uri)} is a file, and must be a folder.")
        ours = False
        for name in self.names():
            if name.startswith((".", f"{STATE_FOLDER}/")):
                continue
            ours = ours or self.stores.stat(self.own(JOB)) is not None
            if not (ours and is_output_file(name)):
                raise SetupError(
                    f"output: {uris.display(self.uri)} holds files that Shardwork did not write, "
                    f"such as {name}. Move them away, or choose an empty folder."
                )

    def read_job_file(self) -> StoredJob | None:
        def parse(data: bytes) -> StoredJob:
            if (format := json.loads(data)["format"]) > FORMAT:
                raise SetupError(
                    f"{uris.display(self.uri)} has format {format}, from a newer Shardwork. Upgrade."
                )
            return StoredJob.model_validate_json(data)

        return self.parsed(self.own(JOB), parse)

    def require_job_file(self) -> StoredJob:
        if stored_job := self.read_job_file():
            return stored_job
        raise SetupError(
            f"{uris.display(self.uri)} is not a Shardwork output: no run has begun there."
        )

    def load(self) -> OutputState:
        if not (stored_job := self.read_job_file()):
            return OutputState(plan=self.empty_plan())
        # Parts come before their markers and the plan, which a live run writes the other way round.
        marked_complete = self.stores.stat(self.success) is not None
        parts = self._tallies(self.part_versions())
        opened = self.open_units()
        return OutputState(stored_job, self.read_plan(), parts, opened, marked_complete)

    def open_units(self) -> set[str]:
        markers = (uris.name(entry.uri) for entry in self.stores.list(self.own(OPEN)))
        return {name for name in markers if not name.startswith(".")}

    def effort(self) -> tuple[int, float]:
        """The rows and seconds of the runs that came to their end."""
        stored = self.parsed(self.own(EFFORT), json.loads) or {"rows": 0, "seconds": 0}
        return stored["rows"], stored["seconds"]

    def speed(self) -> float | None:
        rows, seconds = self.effort()
        return rows / seconds if seconds else None

    def empty_plan(self) -> Plan:
        def units(number: int) -> Units:
            if (found := self.parsed(self.segment(number), read_units)) is None:
                raise FatalError(f"{uris.display(self.own(PLAN))} has lost a file. {RESTORE}")
            return found

        return Plan(units)

    def read_plan(self) -> Plan:
        def head(file: Entry) -> SegmentHeader:
            with _damage_named(file.uri), self.stores.open(file.uri, file.size, 1 << 17) as opened:
                return read_head(opened)

        listed = self.stores.list(self.own(PLAN))
        stored = [file for file in listed if re.search(r"/\d+\.json\.gz$", file.uri)]
        if [file.uri for file in stored] != list(map(self.segment, range(len(stored)))):
            raise FatalError(f"{uris.display(self.own(PLAN))} has lost a file. {RESTORE}")
        plan = self.empty_plan()
        for one in thread_map(head, stored):
            plan.extend(one)
        return plan

    def files_with_rows(self, state: OutputState, files: set[str]) -> set[str]:
        def landed(unit: tuple[str, list[Split]]) -> set[str | None]:
            part = self.read_part(unit[0], ["source"])
            return set(map(row_keys.file_finder(unit[1]), part["source"].to_pylist()))

        units = (unit for unit in state.plan.units_holding(files) if unit[0] in state.parts)
        return {file for found in thread_map(landed, units) for file in found & files if file}

    def failures(
        self, state: OutputState, causes: Iterable[str] = ()
    ) -> Iterator[tuple[str, list[dict[str, str]]]]:
        """Each unit's failed rows, of the given causes or of all."""
        wanted = set(causes) or set(state.counts.causes)

        def failed(unit: str) -> tuple[str, list[dict[str, str]]]:
            part = self.read_part(unit, ["id", "source", "error", "error_message"])
            rows = part.filter(part["error"].is_valid()).to_pylist()
            return unit, [row for row in rows if row["error"] in wanted]

        units = [unit for unit, counts in state.parts.items() if wanted & counts.causes.keys()]
        return thread_map(failed, sorted(units))

    def names(self) -> Iterator[str]:
        try:
            yield from (uris.below(self.uri, file.uri) for file in self.stores.list(self.uri + "/"))
        except StoreError as error:
            if error.cause == "missing":
                raise SetupError(f"output: {error}") from error
            raise

    def _tallies(self, versions: dict[str, str]) -> dict[str, RowCounts]:
        """Stored counts are only a cache: a part of any other version is counted again."""
        cached = self.parsed(self.own(TALLIES), json.loads) or {}
        tallies = {
            unit: RowCounts(**cached[unit]["tally"])
            for unit, version in versions.items()
            if unit in cached and cached[unit]["version"] == version
        }
        unknown = [unit for unit in versions if unit not in tallies]
        counted = thread_map(
            lambda unit: RowCounts.of(self.read_part(unit, COUNTED_COLUMNS)), unknown
        )
        return tallies | dict(zip(unknown, counted, strict=True))

    def parsed(self, uri: str, parse: Callable[[bytes], T], advice: str = RESTORE) -> T | None:
        data = self.stores.read_if_present(uri)
        with _damage_named(uri, advice):
            return None if data is None else parse(data)


@contextmanager
def _damage_named(uri: str, advice: str = RESTORE) -> Iterator[None]:
    try:
        yield
    except (ValueError, KeyError, TypeError, OSError, EOFError, zlib.error) as error:
        raise FatalError(
            f"{uris.display(uri)} is damaged ({describe(error)[:200]}). {advice}"
        ) from error
