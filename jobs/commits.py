"""Every change to an output. Only the driver makes them, and only under the lease."""

import json
import time
import uuid
from dataclasses import asdict, replace

import pyarrow as pa

from shardwork.connectors.errors import FatalError
from shardwork.connectors.parts import part_name, write_part
from shardwork.connectors.threads import overlapped
from shardwork.jobs import sources
from shardwork.jobs.lease import Lease
from shardwork.jobs.output import (
    INTENT,
    JOB,
    OPEN,
    RESTORE,
    RUNS,
    SUMMARY,
    TALLIES,
    Output,
    Snapshot,
)
from shardwork.jobs.plan import Segment
from shardwork.jobs.state import State
from shardwork.jobs.summary import Summary
from shardwork.jobs.work import Receipt

_SAVE_SECONDS = 60


class Writer:
    """Keeps `snapshot` in step with the store. A crash between any two steps loses nothing."""

    def __init__(self, output: Output, lease: Lease) -> None:
        self._output = output
        self._staging = lease.folder
        self.stores = replace(output.stores, before_change=lease.check)
        """They check the lease before each change."""
        self._saved = time.monotonic()
        self.snapshot = Snapshot()

    def open(self) -> None:
        """Finish what a crashed run left half done, and read the output."""
        intent = json.loads(self.stores.read_if_present(self._output.own(INTENT)) or "{}")
        if intent.get("overwrite"):
            self.clear()
        elif intent:
            self._purge(intent["purge"])
            self.stores.delete(self._output.own(INTENT))
        self.snapshot = self._output.load()
        # A later unit would take such a part's name, and count as done.
        if unplanned := self.snapshot.parts.keys() - self.snapshot.plan.units.keys():
            raise FatalError(
                f"The output's plan has no unit for {part_name(min(unplanned))}, so the plan is "
                f"incomplete or the part belongs elsewhere. {RESTORE}"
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
            list(overlapped(self.stores.delete, files))
        for uri in last:
            self.stores.delete(uri)
        self.snapshot = Snapshot()

    def store_state(self, state: State) -> None:
        if state != self.snapshot.state:
            self.stores.write(self._output.own(JOB), state.model_dump_json(indent=1).encode())
            self.snapshot.state = state

    def extend_plan(self, segment: Segment) -> None:
        if not segment:
            return
        plan, dropped = self.snapshot.plan, set(segment.dropped)
        purged = [unit for unit in plan.units_holding(dropped) if unit in self.snapshot.parts]
        self.unmark()
        if purged:
            self.stores.write(self._output.own(INTENT), json.dumps({"purge": purged}).encode())
        self.stores.write(self._output.segment(plan.segments), segment.to_bytes())
        self.snapshot.plan = plan.extended([segment])
        if purged:
            self.open()

    def publish(self, receipt: Receipt) -> None:
        """The commit: move a staged part into place."""
        unit, marker = receipt.unit, self._output.own(OPEN + receipt.unit)
        self.unmark()
        if not receipt.closes and unit not in self.snapshot.open:
            self.stores.write(marker, b"")
            self.snapshot.open.add(unit)
        self.stores.move(receipt.staged, self._output.part(unit))
        self.snapshot.parts[unit] = receipt.part
        if receipt.closes and unit in self.snapshot.open:
            self.stores.delete(marker)
            self.snapshot.open.remove(unit)
        if time.monotonic() - self._saved > _SAVE_SECONDS:
            self._save_tallies()

    def unmark(self) -> None:
        if self.snapshot.marked_complete:
            self.stores.delete(self._output.success)
            self.snapshot.marked_complete = False

    def finish(self, summary: Summary) -> None:
        self._save_tallies()
        self.stores.write(self._output.own(SUMMARY), summary.model_dump_json(indent=1).encode())
        if summary.complete and not self.snapshot.marked_complete:
            self.stores.write(self._output.success, b"")
            self.snapshot.marked_complete = True

    def _save_tallies(self) -> None:
        known = self.snapshot.parts
        tallies = {
            unit: {"version": version, "tally": asdict(known[unit])}
            for unit, version in self._output.part_versions().items()
            if unit in known
        }
        self.stores.write(self._output.own(TALLIES), json.dumps(tallies).encode())
        self._saved = time.monotonic()

    def _purge(self, units: list[str]) -> None:
        """Leave in each unit's part only the rows of the files that the plan still gives it."""
        plan = self._output.read_plan()
        for unit in self._output.part_versions().keys() & units:
            if unit not in plan.units:
                self.stores.delete(self._output.part(unit))
                self.stores.delete(self._output.own(OPEN + unit))
                continue
            file_of = sources.file_finder(plan.units[unit])
            part = self._output.read_part(unit)
            stays = [file_of(source) is not None for source in part["source"].to_pylist()]
            staged = f"{self._staging}/{uuid.uuid4().hex}"
            write_part(self.stores, staged, part.filter(pa.array(stays, pa.bool_())))
            self.stores.move(staged, self._output.part(unit))
