"""Checks an output against its plan and its corpus, and clears away what is damaged."""

import uuid
from collections.abc import Iterator
from contextlib import ExitStack

import pyarrow as pa
from pydantic import BaseModel

from shardwork.connectors import uris
from shardwork.connectors.errors import FatalError, SetupError, StoreError
from shardwork.connectors.parts import STATE_FOLDER, SUCCESS, part_name, unit_of
from shardwork.connectors.text import counted, storable
from shardwork.connectors.threads import thread_map
from shardwork.jobs.commands.buckets import repeated
from shardwork.jobs.commands.status import is_running, output_at
from shardwork.jobs.commands.verify.part_check import Kind, Proof
from shardwork.jobs.config.load import build_job
from shardwork.jobs.monitoring.summary_text import some
from shardwork.jobs.output.counts import RowCounts
from shardwork.jobs.output.lease import Lease
from shardwork.jobs.output.state import INTENT, OPEN, Output, OutputState
from shardwork.jobs.output.writer import Writer
from shardwork.jobs.planning import discovery
from shardwork.jobs.planning.diff import ListingDiff

ASIDE = ".set-aside"

_PARTS_AHEAD = 4


class Fault(BaseModel):
    kind: Kind
    file: str | None = None
    """Its name in the output."""
    message: str


class Verdict(BaseModel):
    output: str
    ok: bool = False
    rows: int = 0
    parts: int = 0
    faults: list[Fault] = []
    warnings: list[str] = []
    repeated_ids: int = 0
    corpus_checked: bool = False
    repaired: list[str] = []


def verify(location: str, repair: bool, quick: bool) -> Verdict:
    output = output_at(location)
    output.require_job_file()
    with ExitStack() as stack:
        writer = Writer(output, stack.enter_context(Lease(output))) if repair else None
        if writer:
            writer.finish_intent()
        running = not writer and is_running(output)
        verdict = _Audit(output, quick).verdict
        verdict.warnings += ["A run holds this output, so it may be changing."] * running
        if writer:
            _repair(output, writer, verdict)
    return verdict


class _Audit:
    def __init__(self, output: Output, quick: bool) -> None:
        self._output, self._quick = output, quick
        self._stored_job, self.verdict = (
            output.require_job_file(),
            Verdict(output=uris.display(output.uri)),
        )
        marked = output.stores.stat(output.success) is not None
        # As in `Output.load`, the parts come before the plan that a live run writes first.
        names = [name for name in output.names() if not name.startswith((".", f"{STATE_FOLDER}/"))]
        self._state = OutputState(
            self._stored_job, open=output.open_units(), plan=output.read_plan()
        )
        plan = self._state.plan
        for name in names:
            if (unit := unit_of(name)) in plan.rows and unit:
                self._state.parts[unit] = RowCounts()
            elif name != SUCCESS:
                self._fault("stray", name, "belongs to no unit of the plan.")
        self._check_parts()
        self._check_completeness(marked)
        self._check_corpus()
        self.verdict.ok = not self.verdict.faults

    def _fault(self, kind: Kind, name: str | None, message: str) -> None:
        name = name and storable(name)
        text = f"{name} {message}" if name else message
        self.verdict.faults.append(Fault(kind=kind, file=name, message=text))

    def _check_parts(self) -> None:
        plan, verdict = self._state.plan, self.verdict
        proof = Proof(self._output, self._state, self._stored_job.columns, self._quick)

        def ids() -> Iterator[pa.Table]:
            units = sorted(self._state.parts)
            for unit, part in zip(units, thread_map(proof.read, units, _PARTS_AHEAD), strict=True):
                if isinstance(part, tuple):
                    self._fault(part[0], part_name(unit), part[1])
                elif problem := proof.wrong_rows(unit, part):
                    self._fault("rows", part_name(unit), problem)
                else:
                    verdict.rows, verdict.parts = verdict.rows + len(part), verdict.parts + 1
                    yield part

        examples: list[str] = []
        for id, count in repeated(ids(), "id", sum(plan.rows.values())):
            verdict.repeated_ids += 1
            examples += [f"{id[:80]!r} ({count} rows)"] * (len(examples) < 5)
        if examples:
            verdict.warnings.append(
                f"There are repeated ids ({verdict.repeated_ids:,}), such as "
                f"{', '.join(examples)}. Each row is kept, and has its own source."
            )
        if proof.skipped:
            verdict.warnings.append("With --quick, absent records were not looked for.")
        if proof.unread:
            verdict.warnings.append(
                f"These record files cannot be read as they were, so a row of theirs could be "
                f"absent unnoticed: {some(sorted(map(uris.display, proof.unread)))}."
            )

    def _check_completeness(self, marked: bool) -> None:
        state, plan = self._state, self._state.plan
        absent = [unit for unit in plan.rows if unit not in state.parts]
        if marked or len(absent) <= 20:
            for unit in absent:
                self._fault(
                    "missing",
                    part_name(unit),
                    f"is missing, with {counted(plan.rows[unit], 'row')}.",
                )
        else:
            names = some([part_name(unit) for unit in absent])
            self._fault(
                "unfinished", None, f"{counted(len(absent), 'part')} are still to come: {names}."
            )
        for unit in sorted(state.open & state.parts.keys()):
            self._fault("unfinished", part_name(unit), "has only some of its rows so far.")
        if self._output.stores.stat(self._output.own(INTENT)):
            self._fault("unfinished", None, "A run stopped in the middle of a change.")
        elif not plan.listed or plan.uncut:
            self._fault("unfinished", None, "The plan does not hold all of the corpus yet.")
        elif not (marked or self.verdict.faults):
            self._fault("unfinished", SUCCESS, "is missing.")

    def _check_corpus(self) -> None:
        new, examples = 0, list[str]()
        try:
            job = build_job({**self._stored_job.nested_settings(), "output": self._output.uri})
            listing = discovery.list_job(self._output.stores, job)
            survey = ListingDiff(self._output, self._state)
            while not listing.ended:
                files = survey.new_files(listing.batch())
                new, examples = new + len(files), (examples + [file.uri for file in files[:5]])[:5]
            changed, removed, outside = survey.differences(listing.covers)
        except (SetupError, FatalError, StoreError) as error:
            self.verdict.warnings.append(f"The corpus could not be compared. {error}")
            return
        self.verdict.corpus_checked = not outside
        if outside:
            self.verdict.warnings.append(
                f"Not compared, being outside input.uri: the files of {counted(outside, 'unit')}."
            )
        if new:
            such = ", ".join(map(uris.display, examples))
            self._fault(
                "corpus", None, f"The corpus has {counted(new, 'new file')}, such as {such}."
            )
        for uri in changed:
            self._fault(
                "corpus", None, f"{uris.display(uri)} has changed. A run follows input.on_change."
            )
        if removed:
            names = some(list(map(uris.display, removed)))
            self.verdict.warnings.append(
                f"Gone from the corpus, so rows of theirs cannot be redone: {names}."
            )


def _repair(output: Output, writer: Writer, verdict: Verdict) -> None:
    """Nothing is deleted: a stray file may be someone's own."""
    folder = f"{output.uri}/{ASIDE}/{uuid.uuid4().hex[:8]}"
    names = {storable(name): name for name in output.names()}
    for fault in verdict.faults:
        if fault.file and fault.kind not in ("stray", "unfinished"):
            writer.stores.delete(output.success)
        if fault.file in names and fault.kind != "unfinished":
            # Its new ending keeps it from any reader's glob.
            name = names[fault.file]
            writer.stores.write(f"{folder}/{name}.aside", b"")
            writer.stores.move(f"{output.uri}/{name}", f"{folder}/{name}.aside")
            if unit := unit_of(name):
                writer.stores.delete(output.own(OPEN + unit))
            verdict.repaired.append(fault.file)
