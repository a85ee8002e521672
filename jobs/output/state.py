"""Reads an output folder: its job, its plan, and which units are committed."""

import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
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
from shardwork.connectors.stores.confirming import confirming
from shardwork.connectors.stores.driver import Entry
from shardwork.connectors.threads import thread_map
from shardwork.jobs.output import format, source_column
from shardwork.jobs.output.counts import COUNTED_COLUMNS, RowCounts
from shardwork.jobs.output.format import RunBaseline, SegmentHeader, StoredJob, Throughput, Units
from shardwork.jobs.output.ledger import StoredLedger
from shardwork.jobs.output.plan import Plan
from shardwork.jobs.output.relocation import relocate
from shardwork.jobs.summary import Summary

T = TypeVar("T")

RESTORE = "Restore it, or start again with --overwrite."
_DAMAGE = (ValueError, LookupError, TypeError, AttributeError, OSError, EOFError, zlib.error)


@dataclass
class OutputState:
    """What an output holds at one moment."""

    stored_job: StoredJob | None = None
    plan: Plan = field(default_factory=Plan)
    parts: dict[str, RowCounts] = field(default_factory=dict)
    """The counts of each unit that has a part."""
    partial: set[str] = field(default_factory=set)
    """Units whose part, if they have one, holds only some of their rows."""
    marked_complete: bool = False

    def is_done(self, unit: str) -> bool:
        return unit in self.parts and (unit not in self.partial or unit in self.plan.closed)

    @property
    def all_done(self) -> bool:
        plan = self.plan
        may_be_empty = self.stored_job and self.stored_job.settings.get("input.allow_empty")
        is_planned = plan.listed and not plan.remainders and bool(plan.rows or may_be_empty)
        return is_planned and all(map(self.is_done, plan.rows))

    @property
    def counts(self) -> RowCounts:
        return RowCounts.total(self.parts[unit] for unit in sorted(self.parts))

    def rows_left(self, unit: str) -> int:
        written = self.parts[unit].rows if unit in self.parts else 0
        return max(self.plan.rows[unit] - written, 0)

    def baseline(self) -> RunBaseline:
        """What a run begins from."""
        segments = max((format.segment_of(unit) + 1 for unit in self.parts), default=0)
        earlier = (unit for unit in list(self.plan.rows) if format.segment_of(unit) < segments)
        unfinished = [unit for unit in earlier if not self.is_done(unit)]
        return RunBaseline(segments, {u: self.parts.get(u, RowCounts()) for u in unfinished})

    def counts_since(self, baseline: RunBaseline) -> RowCounts:
        return RowCounts.total(
            counts.without(baseline.unfinished.get(unit, RowCounts()))
            for unit, counts in self.parts.items()
            if unit in baseline.unfinished or format.segment_of(unit) >= baseline.segments
        )

    def summary(self, output: str) -> Summary:
        counts = self.counts
        # The planner's thread may be adding units.
        unfinished = [unit for unit in list(self.plan.rows) if not self.is_done(unit)]
        return Summary(
            output=uris.display(output),
            rows=counts.rows,
            succeeded=counts.rows - counts.failed,
            failed=counts.failed,
            causes=counts.causes,
            examples=counts.examples,
            pending=sum(map(self.rows_left, unfinished)),
            complete=self.marked_complete and self.all_done,
        )


@dataclass(frozen=True)
class OutputFolder:
    """An output folder in its store. It only reads: `Writer` makes every change."""

    stores: Stores
    uri: str

    @property
    def own_stores(self) -> Stores:
        """The stores for the output's own files, where one wrong reply would cost rows."""
        return confirming(self.stores)

    def part(self, unit: str) -> str:
        return f"{self.uri}/{part_name(unit)}"

    def own(self, name: str) -> str:
        """The URI of a file in `_shardwork/`."""
        return f"{self.uri}/{STATE_FOLDER}/{name}"

    def segment(self, number: int) -> str:
        return self.own(format.segment_file(number))

    @property
    def success(self) -> str:
        return f"{self.uri}/{SUCCESS}"

    def read_part(
        self, unit: str, columns: Sequence[str] | None = None, schema: pa.Schema | None = None
    ) -> pa.Table:
        return read_part(self.own_stores, self.part(unit), columns, schema)

    def part_versions(self) -> dict[str, str]:
        """The store's version of each unit's part."""
        # An output that has no part at its top may be partitioned.
        for prefix in ("part-", ""):
            files = self.own_stores.list(f"{self.uri}/{prefix}")
            units = ((unit_of(uris.below(self.uri, file.uri)), file.version) for file in files)
            if versions := {unit: version for unit, version in units if unit}:
                break
        return versions

    def check_no_foreign_files(self) -> None:
        """Raise unless everything in the folder is Shardwork's, or hidden from readers."""
        file = self.stores.stat(self.uri)
        if file and (file.size or uris.scheme(self.uri) == "file"):
            raise SetupError(f"output: {uris.display(self.uri)} is a file, and must be a folder.")
        names = list(self.names())
        has_job = f"{STATE_FOLDER}/{JOB}" in names
        is_partitioned = cache(lambda: bool(self.require_job_file().partition_by))
        for name in names:
            if name.startswith((".", f"{STATE_FOLDER}/")):
                continue
            has_job = has_job or self.own_stores.stat(self.own(JOB)) is not None
            is_ours = has_job and is_output_file(name)
            if not (is_ours and ("/" not in name or is_partitioned())):
                raise SetupError(
                    f"output: {uris.display(self.uri)} holds files that Shardwork did not write, "
                    f"such as {name}. Move them away, or choose an empty folder."
                )

    def read_job_file(self) -> StoredJob | None:
        def decode(data: bytes) -> StoredJob:
            number = format.decode_format(data)
            if number > format.PARTITIONED_FORMAT:
                name = uris.display(self.uri)
                raise SetupError(f"{name} has format {number}, from a newer Shardwork. Upgrade.")
            return format.decode_job(data)

        return self.read_own(JOB, decode)

    def require_job_file(self) -> StoredJob:
        if stored_job := self.read_job_file():
            return stored_job
        raise SetupError(
            f"{uris.display(self.uri)} is not a Shardwork output: no run has begun there."
        )

    def load(self) -> OutputState:
        if not (stored_job := self.read_job_file()):
            if self.own(JOB) in (entry.uri for entry in self.own_stores.list(self.own(""))):
                raise FatalError(f"{uris.display(self.own(JOB))} is listed, but cannot be read.")
            return OutputState(plan=self.empty_plan())
        # Parts come before their markers and the plan, which a live run writes the other way round.
        marked_complete = self.own_stores.stat(self.success) is not None
        parts = self._count_parts(self.part_versions())
        partial = self.partial_units()
        return OutputState(stored_job, self.read_plan(stored_job), parts, partial, marked_complete)

    @property
    def ledger(self) -> StoredLedger:
        return StoredLedger(self.own_stores, self.own(format.SPENDING))

    def summary(self, state: OutputState) -> Summary:
        """The state's summary, with what all runs have spent."""
        summary = state.summary(self.uri)
        if state.stored_job and state.stored_job.has_spending:
            spent = self.ledger.total()
            summary.input_tokens, summary.output_tokens = spent.input_tokens, spent.output_tokens
            summary.cost, summary.cost_reserved = round(spent.cost, 9), round(spent.reserved, 9)
        return summary

    def partial_units(self) -> set[str]:
        markers = (uris.name(entry.uri) for entry in self.own_stores.list(self.own(format.OPEN)))
        return {name for name in markers if not name.startswith(".")}

    def throughput(self) -> Throughput:
        return self.read_cache(format.THROUGHPUT, format.decode_throughput) or Throughput()

    def last_baseline(self) -> RunBaseline:
        return self.read_cache(format.LAST_RUN, format.decode_baseline) or RunBaseline()

    def speed(self) -> float | None:
        """Rows a second, over the runs that came to their end."""
        rows, seconds = self.throughput()
        return rows / seconds if seconds else None

    def empty_plan(self) -> Plan:
        """A plan that has no segment yet, and reads those that it gets from this folder."""

        def load_segment(number: int) -> Units:
            units = self.read_own(format.segment_file(number), format.decode_segment_units)
            if units is None:
                raise self._plan_has_a_gap()
            return units

        return Plan(load_segment)

    def read_plan(self, stored_job: StoredJob | None = None) -> Plan:
        """With the job, its files are given where they are now."""
        stores = self.own_stores

        def read_header(file: Entry) -> SegmentHeader:
            with _naming_damage(file.uri), stores.open(file.uri, file.size, 1 << 17) as opened:
                return format.decode_segment_header(opened)

        listed = stores.list(self.own(format.PLAN))
        segments = [file for file in listed if re.search(r"/\d+\.json\.gz$", file.uri)]
        if [file.uri for file in segments] != list(map(self.segment, range(len(segments)))):
            raise self._plan_has_a_gap()
        plan = self.empty_plan()
        for header in thread_map(read_header, segments):
            plan.extend(header)
        if stored_job:
            relocate(self.stores, plan, stored_job, stored_job.settings["input.root"])
        return plan

    def files_with_rows(self, state: OutputState, files: set[str]) -> set[str]:
        """Those of some input files that have rows in the output."""

        def files_in_part(planned: tuple[str, list[Split]]) -> set[str | None]:
            unit, splits = planned
            sources = self.read_part(unit, ["source"])["source"].to_pylist()
            return set(map(source_column.file_finder(splits), sources))

        units = (
            planned for planned in state.plan.units_holding(files) if planned[0] in state.parts
        )
        return {
            file for found in thread_map(files_in_part, units) for file in found & files if file
        }

    def failures(
        self, state: OutputState, causes: Iterable[str] = ()
    ) -> Iterator[tuple[str, list[dict[str, str]]]]:
        """Each unit's failed rows, of the given causes or of all."""
        wanted = set(causes) or set(state.counts.causes)

        def failed_rows(unit: str) -> tuple[str, list[dict[str, str]]]:
            part = self.read_part(unit, ["id", "source", "error", "error_message"])
            rows = part.filter(part["error"].is_valid()).to_pylist()
            return unit, [row for row in rows if row["error"] in wanted]

        units = [unit for unit, counts in state.parts.items() if wanted & counts.causes.keys()]
        return thread_map(failed_rows, sorted(units))

    def names(self) -> Iterator[str]:
        """The path of every file, relative to the folder."""
        try:
            for file in self.own_stores.list(self.uri + "/"):
                yield uris.below(self.uri, file.uri)
        except StoreError as error:
            if error.cause == "missing":
                raise SetupError(f"output: {error}") from error
            raise

    def read_own(self, name: str, decode: Callable[[bytes], T], advice: str = RESTORE) -> T | None:
        """Decode a file of `_shardwork/`, if it is there. Damage is a FatalError with `advice`."""
        data = self.own_stores.read_if_present(self.own(name))
        with _naming_damage(self.own(name), advice):
            return None if data is None else decode(data)

    def read_cache(self, name: str, decode: Callable[[bytes], T]) -> T | None:
        """As `read_own`, for a file that can be done without. A damaged one counts as absent."""
        data = self.own_stores.read_if_present(self.own(name))
        with suppress(*_DAMAGE):
            return None if data is None else decode(data)
        return None

    def _count_parts(self, versions: dict[str, str]) -> dict[str, RowCounts]:
        """Each part's counts: from the cache, or from the part if its version is not there."""

        def count(unit: str) -> RowCounts:
            return RowCounts.of(self.read_part(unit, COUNTED_COLUMNS))

        cached = self.read_cache(format.COUNTS, format.decode_counts) or {}
        # A part that was once counted is looked up before it is taken to be gone.
        unlisted = [unit for unit in cached if unit not in versions]
        found = zip(unlisted, thread_map(self.stores.stat, map(self.part, unlisted)), strict=True)
        versions = versions | {unit: entry.version for unit, entry in found if entry}
        parts = {
            unit: counts
            for unit, (version, counts) in cached.items()
            if versions.get(unit) == version
        }
        uncounted = [unit for unit in versions if unit not in parts]
        return parts | dict(zip(uncounted, thread_map(count, uncounted), strict=True))

    def _plan_has_a_gap(self) -> FatalError:
        return FatalError(f"{uris.display(self.own(format.PLAN))} has lost a file. {RESTORE}")


@contextmanager
def _naming_damage(uri: str, advice: str = RESTORE) -> Iterator[None]:
    try:
        yield
    except _DAMAGE as error:
        raise FatalError(
            f"{uris.display(uri)} is damaged ({describe(error)[:200]}). {advice}"
        ) from error
