"""Every change to an output, the commit of a part among them. Only the driver makes them."""

import threading
import time
import uuid
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import UTC, datetime

import pyarrow as pa
import pyarrow.compute as pc

from shardwork.connectors import tables
from shardwork.connectors.errors import FatalError, StoreError
from shardwork.connectors.formats.base import Split
from shardwork.connectors.parts import JOB, part_name, write_part
from shardwork.connectors.threads import thread_map
from shardwork.jobs.output import deletion, format, source_column, versions
from shardwork.jobs.output.counts import RowCounts
from shardwork.jobs.output.format import (
    INTENT,
    OPEN,
    Intent,
    SegmentHeader,
    StoredJob,
    Throughput,
    Units,
)
from shardwork.jobs.output.lease import Lease
from shardwork.jobs.output.plan import Plan
from shardwork.jobs.output.resume import with_columns
from shardwork.jobs.output.state import RESTORE, OutputFolder, OutputState
from shardwork.jobs.summary import Summary
from shardwork.version import __version__

_SAVE_COUNTS_SECONDS = 60


class Writer:
    """Changes an output under its lease, and keeps `state` in step with the store.

    A crash between any two steps loses nothing. One thread may extend the plan while others commit.
    """

    def __init__(self, output: OutputFolder, lease: Lease) -> None:
        self.stores = replace(output.own_stores, before_change=lease.check)
        """They check the lease before each change."""
        self.state = OutputState(plan=output.empty_plan())
        self._output = output
        self._lease = lease
        self._started = datetime.now(UTC)
        self._counts_due = time.monotonic() + _SAVE_COUNTS_SECONDS
        self._is_baseline_due = False
        self._moving: set[str] = set()
        self._marking = threading.Lock()
        self._saving = threading.Lock()

    def finish_intent(self) -> None:
        """Finish what a crashed run left half done."""
        intent = self._output.read_own(INTENT, format.decode_intent)
        listed = (entry.uri for entry in self.stores.list(self._output.own(INTENT)))
        # A cache may still serve one that was deleted long ago.
        if intent is None or self._output.own(INTENT) not in listed:
            return
        if intent.overwrite:
            self.clear()
        else:
            self._purge(self._output.read_plan(), intent.purge)
            deletion.marker(self.stores, self._output.own(INTENT))

    def open(self) -> None:
        """Load the output's state, in order to add to it."""
        self.finish_intent()
        self.state = self._output.load()
        # A later unit would take such a part's name, and count as done.
        if unplanned := self.state.parts.keys() - self.state.plan.rows.keys():
            raise FatalError(
                f"The output's plan has no unit for {part_name(min(unplanned))}, so the plan is "
                f"incomplete or the part belongs elsewhere. `shardwork verify` tells more. "
                + RESTORE
            )

    def clear(self) -> None:
        """For `--overwrite`: delete what earlier runs wrote."""
        output = self._output
        if self.stores.stat(output.own(JOB)):
            deletion.marker(self.stores, output.success)
            self.write(output.own(INTENT), format.encode_intent(Intent(overwrite=True)))
            deletion.everything(output, self.stores)
        else:
            deletion.unused_state(output, self.stores, ())
        self.state = OutputState(plan=output.empty_plan())

    def forget_plan(self) -> None:
        """Start afresh in an output that has no part."""
        deletion.unused_state(self._output, self.stores, self.state.plan.rows)
        self.mark_incomplete()
        self.state = OutputState(plan=self._output.empty_plan())

    def write(self, uri: str, data: bytes) -> None:
        """Store a file of the output, fenced as a part is.

        It is staged in the run's folder, which a successor empties. So however late the request
        to move it arrives, it changes nothing after a takeover.
        """
        staged = self._new_staged()
        self.stores.write(staged, data)
        with self._fenced():
            deletion.replace_state_file(self.stores, staged, uri)

    def begin_run(self) -> None:
        """From its first commit on, this is the run whose verdict an idle one repeats."""
        self._is_baseline_due = True

    def store_job(self, stored_job: StoredJob) -> None:
        """Store the job that this run writes with, and the release of Shardwork that runs it."""
        if stored_job != self.state.stored_job:
            self._save_versions(versions.before_change(self._output, self.state, stored_job))
            self._change_columns(stored_job)
            self._write(JOB, format.encode_job(stored_job))
            self.state.stored_job = stored_job
        name = format.history_file(self._lease.run_id, self._started)
        self._write(name, format.encode_history(__version__, self._started))

    def extend_plan(
        self,
        units: Sequence[list[Split]],
        *,
        listed: bool,
        accepted: Mapping[str, str] | None = None,
    ) -> list[str]:
        """Store new units, and return their names. `listed` if the listing has ended."""
        partition_by = self.state.stored_job.partition_by if self.state.stored_job else []
        header, named = self.state.plan.segment_adding(units, partition_by, listed=listed)
        self._store_segment(replace(header, accepted=dict(accepted or {})), named)
        return list(named)

    def withdraw(
        self, files: Sequence[str], unfinished: Sequence[str], rows: Mapping[str, Collection[str]]
    ) -> None:
        """Mark files as yet to be compared, give up some units, and take rows out of parts."""
        parts = self.state.parts
        closed = sorted({*rows, *(unit for unit in unfinished if unit in parts)})
        removed = [unit for unit in unfinished if unit not in parts]
        self._store_segment(self.state.plan.segment_closing(files, closed, removed), {})

        def take_out(unit: str) -> None:
            part = self._output.read_part(unit)
            stays = pc.invert(pc.is_in(part["source"], pa.array(rows[unit], pa.string())))
            part = tables.where(part, stays)
            with self._fenced():
                deletion.rows_of_dropped_files(
                    self._output, self.stores, unit, self._stage_part(part)
                )
            parts[unit] = RowCounts.of(part)

        for unit in sorted(rows):
            take_out(unit)

    def amend_plan(self, dropped: list[str], accepted: dict[str, str]) -> None:
        """Drop files and their rows, and accept newer versions of others."""
        if not (dropped or accepted):
            return
        header = self.state.plan.segment_amending(dropped, accepted)
        to_purge = tuple(unit for unit in header.rows if unit in self.state.parts)
        if to_purge:
            self.mark_incomplete()
            self._write(INTENT, format.encode_intent(Intent(purge=to_purge)))
        self._store_segment(header, {})
        if to_purge:
            self._purge(self.state.plan, to_purge)
            deletion.marker(self.stores, self._output.own(INTENT))

    def commit(self, unit: str, staged: str, counts: RowCounts, *, is_complete: bool) -> None:
        """Move a staged part into place. `is_complete` if it holds all of its unit's rows."""
        self.mark_incomplete()
        with self._marking:
            if self._is_baseline_due:
                self._write(format.LAST_RUN, format.encode_baseline(self.state.baseline()))
                self._is_baseline_due = False
        if not is_complete:
            self.mark_open(unit)
        self._replace_part(unit, staged, counts)
        if is_complete and unit in self.state.partial:
            deletion.marker(self.stores, self._output.own(OPEN + unit))
            self.state.partial.remove(unit)
        if time.monotonic() > self._counts_due and self._saving.acquire(blocking=False):
            try:
                self._save_counts()
            finally:
                self._saving.release()

    def discard_spilled(self, objects: Sequence[str]) -> None:
        """Free the room that a committed unit's decoded media took in this run's folder."""
        # What is left goes with the folder.
        with suppress(StoreError):
            deletion.spilled(self._output.stores, objects)

    def mark_open(self, unit: str) -> None:
        """Record that a unit has been begun, and is not done."""
        if unit not in self.state.partial:
            self._write(OPEN + unit, b"")
            self.state.partial.add(unit)

    def mark_incomplete(self) -> None:
        """Remove `_SUCCESS`."""
        with self._marking:
            if self.state.marked_complete:
                deletion.marker(self.stores, self._output.success)
                self.state.marked_complete = False

    def finish(self, summary: Summary, *, is_retry: bool) -> None:
        """Store the run's figures and, last of all, `_SUCCESS` if the output is complete."""
        if summary.processed and not is_retry:
            rows, seconds = self._output.throughput()
            total = Throughput(rows + summary.processed, seconds + summary.seconds)
            self._write(format.THROUGHPUT, format.encode_throughput(total))
        self._save_counts()
        earlier_rows = versions.earlier_rows(self._output, self.state)
        self._save_versions(earlier_rows)
        summary.versions = versions.labelled(self.state, earlier_rows)
        self._write(format.SUMMARY, format.encode_summary(summary))
        if summary.complete and not self.state.marked_complete:
            self.write(self._output.success, b"")
            self.state.marked_complete = True

    def _write(self, name: str, data: bytes) -> None:
        self.write(self._output.own(name), data)

    def _new_staged(self) -> str:
        return f"{self._lease.folder}/{uuid.uuid4().hex}"

    def _stage_part(self, table: pa.Table) -> str:
        write_part(self.stores, staged := self._new_staged(), table)
        return staged

    @contextmanager
    def _fenced(self) -> Iterator[None]:
        """Name a takeover as the reason why a staged file is gone, if it is."""
        try:
            yield
        except StoreError:
            self._lease.check()
            raise

    def _save_versions(self, earlier_rows: format.EarlierRows | None) -> None:
        if earlier_rows:
            self._write(format.VERSIONS, format.encode_earlier_rows(earlier_rows))

    def _change_columns(self, new_job: StoredJob) -> None:
        """Give the parts the new job's columns. They can differ only while no row has succeeded."""
        earlier, schema = self.state.stored_job, new_job.columns
        if not earlier or (earlier.columns == schema and not earlier.changing_columns):
            return
        self.mark_incomplete()
        self._write(JOB, format.encode_job(new_job.model_copy(update={"changing_columns": True})))

        def rewrite(unit: str) -> None:
            staged = self._stage_part(with_columns(self._output.read_part(unit), schema))
            self._replace_part(unit, staged, self.state.parts[unit])

        list(thread_map(rewrite, list(self.state.parts)))

    def _store_segment(self, header: SegmentHeader, units: Units) -> None:
        plan = self.state.plan
        self.mark_incomplete()
        if self._output.stores.stat(self._output.segment(plan.segments)):
            raise FatalError("The plan is longer than the store showed it earlier. Run again.")
        self._write(format.segment_file(plan.segments), format.encode_segment(header, units))
        plan.extend(header)

    def _replace_part(self, unit: str, staged: str, counts: RowCounts) -> None:
        self._moving.add(unit)
        old = self.state.parts.get(unit)
        with self._fenced():
            deletion.replace_part(self._output, self.stores, unit, staged, old=old, new=counts)
        self.state.parts[unit] = counts
        self._moving.remove(unit)

    def _save_counts(self) -> None:
        began = time.monotonic()
        # In this order, no count is older than the version that it is saved with.
        stored = self._output.part_versions()
        moving = set(self._moving)
        known = dict(self.state.parts)
        parts = {
            unit: (version, known[unit])
            for unit, version in stored.items()
            if unit in known and unit not in moving
        }
        self._write(format.COUNTS, format.encode_counts(parts))
        # It takes longer as the output grows, and is kept to a twentieth of the time.
        self._counts_due = began + max(_SAVE_COUNTS_SECONDS, 20 * (time.monotonic() - began))

    def _purge(self, plan: Plan, units: Sequence[str]) -> None:
        """Leave in each unit's part only the rows of the files that the plan still gives it."""
        for unit in sorted(self._output.part_versions().keys() & units):
            if unit not in plan.rows:
                deletion.rows_of_dropped_files(self._output, self.stores, unit, None)
                self.state.parts.pop(unit, None)
                self.state.partial.discard(unit)
                continue
            file_of = source_column.file_finder(plan.splits(unit))
            part = self._output.read_part(unit)
            stays = [file_of(source) is not None for source in part["source"].to_pylist()]
            part = tables.where(part, stays)
            deletion.rows_of_dropped_files(self._output, self.stores, unit, self._stage_part(part))
            self.state.parts[unit] = RowCounts.of(part)
