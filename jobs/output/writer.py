"""Every change to an output. Only the driver makes them, and only under the lease."""

import json
import threading
import time
import uuid
from collections.abc import Sequence
from dataclasses import replace

import pyarrow as pa

from shardwork.connectors.errors import FatalError
from shardwork.connectors.formats.base import Split
from shardwork.connectors.parts import JOB, part_name, write_part
from shardwork.connectors.threads import thread_map
from shardwork.jobs.messages import UnitResult
from shardwork.jobs.output import row_keys
from shardwork.jobs.output.counts import RowCounts
from shardwork.jobs.output.lease import Lease
from shardwork.jobs.output.plan import Plan, SegmentHeader, Units, segment_bytes
from shardwork.jobs.output.resume import StoredJob
from shardwork.jobs.output.state import (
    EFFORT,
    INTENT,
    OPEN,
    RESTORE,
    RUNS,
    SUMMARY,
    TALLIES,
    Output,
    OutputState,
)
from shardwork.jobs.summary import Summary

_SAVE_SECONDS = 60


class Writer:
    """Keeps `state` in step with the store. A crash between any two steps loses nothing.

    One thread may extend the plan while others publish.
    """

    def __init__(self, output: Output, lease: Lease) -> None:
        self._output = output
        self._staging = lease.folder
        self.stores = replace(output.stores, before_change=lease.check)
        """They check the lease before each change."""
        self._save_due = time.monotonic() + _SAVE_SECONDS
        self._moving: set[str] = set()
        self._marking, self._saving = threading.Lock(), threading.Lock()
        self.state = OutputState(plan=output.empty_plan())

    def finish_intent(self) -> None:
        """Finish what a crashed run left half done."""
        intent = json.loads(self.stores.read_if_present(self._output.own(INTENT)) or "{}")
        if intent.get("overwrite"):
            self.clear()
        elif intent:
            self._purge(self._output.read_plan(), intent["purge"])
            self.stores.delete(self._output.own(INTENT))

    def open(self) -> None:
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
        """Delete what earlier runs wrote. The state goes last: it proves whose files they are."""
        output = self._output
        if not self.stores.stat(output.own(JOB)):
            self.stores.delete(output.own(INTENT))
            return
        self.stores.delete(output.success)
        self.stores.write(output.own(INTENT), b'{"overwrite": true}')
        last = [output.own(JOB), output.own(INTENT)]
        own = [entry.uri for entry in self.stores.list(output.own(""))]
        own = [uri for uri in own if uri not in last and not uri.startswith(output.own(RUNS))]
        for files in ([output.part(unit) for unit in output.part_versions()], own):
            list(thread_map(self.stores.delete, files))
        for uri in last:
            self.stores.delete(uri)
        self.state = OutputState(plan=output.empty_plan())

    def store_job(self, stored_job: StoredJob) -> None:
        if stored_job != self.state.stored_job:
            self.stores.write(self._output.own(JOB), stored_job.model_dump_json(indent=1).encode())
            self.state.stored_job = stored_job

    def extend_plan(self, units: Sequence[list[Split]], listed: bool) -> list[str]:
        """Gives the names of the new units."""
        head, named = self.state.plan.adding(units, listed)
        self._store_segment(head, named)
        return list(named)

    def amend_plan(self, dropped: list[str], accepted: dict[str, str]) -> None:
        if not (dropped or accepted):
            return
        head = self.state.plan.amending(dropped, accepted)
        if purged := [unit for unit in head.rows if unit in self.state.parts]:
            self.unmark()
            self.stores.write(self._output.own(INTENT), json.dumps({"purge": purged}).encode())
        self._store_segment(head, {})
        if purged:
            self._purge(self.state.plan, purged)
            self.stores.delete(self._output.own(INTENT))

    def publish(self, receipt: UnitResult) -> None:
        """The commit: move a staged part into place."""
        unit, marker = receipt.unit, self._output.own(OPEN + receipt.unit)
        self.unmark()
        if not receipt.is_complete and unit not in self.state.open:
            self.stores.write(marker, b"")
            self.state.open.add(unit)
        self._replace(unit, receipt.staged, receipt.part)
        if receipt.is_complete and unit in self.state.open:
            self.stores.delete(marker)
            self.state.open.remove(unit)
        if time.monotonic() > self._save_due and self._saving.acquire(blocking=False):
            try:
                self._save_tallies()
            finally:
                self._saving.release()

    def unmark(self) -> None:
        with self._marking:
            if self.state.marked_complete:
                self.stores.delete(self._output.success)
                self.state.marked_complete = False

    def finish(self, summary: Summary, is_retry: bool) -> None:
        if summary.processed and not is_retry:
            rows, seconds = self._output.effort()
            effort = {"rows": rows + summary.processed, "seconds": seconds + summary.seconds}
            self.stores.write(self._output.own(EFFORT), json.dumps(effort).encode())
        self._save_tallies()
        self.stores.write(self._output.own(SUMMARY), summary.model_dump_json(indent=1).encode())
        if summary.complete and not self.state.marked_complete:
            self.stores.write(self._output.success, b"")
            self.state.marked_complete = True

    def _store_segment(self, head: SegmentHeader, units: Units) -> None:
        plan = self.state.plan
        self.unmark()
        self.stores.write(self._output.segment(plan.segments), segment_bytes(head, units))
        plan.extend(head)

    def _replace(self, unit: str, staged: str, counts: RowCounts) -> None:
        self._moving.add(unit)
        self.stores.move(staged, self._output.part(unit))
        self.state.parts[unit] = counts
        self._moving.remove(unit)

    def _save_tallies(self) -> None:
        began, versions = time.monotonic(), self._output.part_versions()
        # In this order, no count is older than the version that it is saved with.
        moving, known = set(self._moving), dict(self.state.parts)
        tallies = {
            unit: {"version": version, "tally": vars(known[unit])}
            for unit, version in versions.items()
            if unit in known and unit not in moving
        }
        self.stores.write(self._output.own(TALLIES), json.dumps(tallies).encode())
        # It takes longer as the output grows, and is kept to a twentieth of the time.
        self._save_due = began + max(_SAVE_SECONDS, 20 * (time.monotonic() - began))

    def _purge(self, plan: Plan, units: list[str]) -> None:
        """Leave in each unit's part only the rows of the files that the plan still gives it."""
        for unit in sorted(self._output.part_versions().keys() & units):
            if unit not in plan.rows:
                self.stores.delete(self._output.part(unit))
                self.stores.delete(self._output.own(OPEN + unit))
                self.state.parts.pop(unit, None)
                self.state.open.discard(unit)
                continue
            file_of = row_keys.file_finder(plan.splits(unit))
            part = self._output.read_part(unit)
            stays = [file_of(source) is not None for source in part["source"].to_pylist()]
            staged, part = (
                f"{self._staging}/{uuid.uuid4().hex}",
                part.filter(pa.array(stays, pa.bool_())),
            )
            write_part(self.stores, staged, part)
            self._replace(unit, staged, RowCounts.of(part))
