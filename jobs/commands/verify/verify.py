"""Checks an output against its plan and its corpus, and moves damaged files aside."""

import uuid
from collections.abc import Iterator, Sequence

import pyarrow as pa
from pydantic import BaseModel

from shardwork.connectors import uris
from shardwork.connectors.errors import FatalError, SetupError, StoreError
from shardwork.connectors.parts import STATE_FOLDER, SUCCESS, part_name, unit_of
from shardwork.connectors.text import abbreviated_list, counted, storable
from shardwork.connectors.threads import thread_map
from shardwork.jobs.commands.verify.part_check import FaultKind, InvalidPart, PartChecker
from shardwork.jobs.config.load import build_job
from shardwork.jobs.output import deletion
from shardwork.jobs.output.counts import RowCounts
from shardwork.jobs.output.database import repeated_keys
from shardwork.jobs.output.format import INTENT
from shardwork.jobs.output.lease import Lease
from shardwork.jobs.output.reader import is_running, open_output
from shardwork.jobs.output.state import OutputFolder, OutputState
from shardwork.jobs.output.writer import Writer
from shardwork.jobs.planning import discovery
from shardwork.jobs.planning.diff import ListingDiff

SET_ASIDE_FOLDER = ".set-aside"

_PREFETCH_PARTS = 4
_MAX_EXAMPLES = 5
_MAX_LISTED_MISSING_PARTS = 20


class OutputFault(BaseModel):
    """One thing that is wrong with an output."""

    kind: FaultKind
    file: str | None = None
    """The file's name within the output."""
    message: str


class VerifyResult(BaseModel):
    """The result of `verify`, as `--json` prints it."""

    output: str
    ok: bool = False
    rows: int = 0
    parts: int = 0
    faults: list[OutputFault] = []
    warnings: list[str] = []
    repeated_ids: int = 0
    corpus_checked: bool = False
    repaired: list[str] = []


def verify(location: str, *, repair: bool = False, quick: bool = False) -> VerifyResult:
    """Check an output. With `repair`, also take its lease and move damaged files aside."""
    output = open_output(location)
    output.require_job_file()
    if repair:
        with Lease(output) as lease:
            writer = Writer(output, lease)
            writer.finish_intent()
            result = _Verifier(output, quick=quick).run()
            if any(fault.file and fault.kind != "unfinished" for fault in result.faults):
                # A fault that a wrong reply of the store has caused does not show twice.
                first, result = result.faults, _Verifier(output, quick=quick).run()
                _repair(output, writer, result, [each for each in result.faults if each in first])
        return result
    running = is_running(output)
    result = _Verifier(output, quick=quick).run()
    if running:
        result.warnings.append("A run holds this output, so it may be changing.")
    return result


class _Verifier:
    """Runs all checks on one output, and collects their faults and warnings."""

    def __init__(self, output: OutputFolder, *, quick: bool) -> None:
        self._output = output
        self._stored_job = output.require_job_file()
        self._result = VerifyResult(output=uris.display(output.uri))
        self._has_success_marker = output.own_stores.stat(output.success) is not None
        # As `load` does, list the parts before reading the plan, which a run writes first.
        hidden = (".", f"{STATE_FOLDER}/")
        self._names = [name for name in output.names() if not name.startswith(hidden)]
        self._state = OutputState(
            self._stored_job,
            partial=output.partial_units(),
            plan=output.read_plan(self._stored_job),
        )
        self._checker = PartChecker(output, self._state, self._stored_job.columns, quick=quick)

    def run(self) -> VerifyResult:
        self._check_names()
        self._check_parts()
        self._check_completeness()
        self._check_corpus()
        self._result.ok = not self._result.faults
        return self._result

    def _add_fault(self, kind: FaultKind, message: str, file: str | None = None) -> None:
        if file:
            file = storable(file)
            message = f"{file} {message}"
        self._result.faults.append(OutputFault(kind=kind, file=file, message=message))

    def _check_names(self) -> None:
        """Sort the output's files into the plan's parts and strays."""
        for name in self._names:
            unit = unit_of(name)
            if unit and unit in self._state.plan.rows:
                self._state.parts[unit] = RowCounts()
            elif name != SUCCESS:
                self._add_fault("stray", "belongs to no unit of the plan.", name)

    def _check_parts(self) -> None:
        result = self._result
        examples: list[str] = []
        for id, count in repeated_keys(part["id"] for part in self._valid_parts()):
            result.repeated_ids += 1
            if len(examples) < _MAX_EXAMPLES:
                examples.append(f"{id[:80]!r} ({count} rows)")
        if examples:
            result.warnings.append(
                f"There are repeated ids ({result.repeated_ids:,}), such as "
                f"{', '.join(examples)}. Each row is kept, and has its own source."
            )
        if self._checker.skipped_records:
            result.warnings.append("With --quick, missing records were not looked for.")
        if unreadable := self._checker.unreadable_inputs:
            result.warnings.append(
                "These record files have changed or cannot be read, so a missing row of theirs "
                f"would go unnoticed: {abbreviated_list(sorted(map(uris.display, unreadable)))}."
            )

    def _valid_parts(self) -> Iterator[pa.Table]:
        """Yield and count the parts that pass, and add a fault for each of the others."""
        units = sorted(self._state.parts)
        parts = thread_map(self._checker.read, units, _PREFETCH_PARTS)
        for unit, part in zip(units, parts, strict=True):
            if isinstance(part, InvalidPart):
                self._add_fault(part.kind, part.message, part_name(unit))
            elif problem := self._checker.row_problem(unit, part):
                self._add_fault("rows", problem, part_name(unit))
            else:
                self._result.rows += len(part)
                self._result.parts += 1
                yield part

    def _check_completeness(self) -> None:
        state, plan = self._state, self._state.plan
        missing = [unit for unit in plan.rows if unit not in state.parts]
        if self._has_success_marker or len(missing) <= _MAX_LISTED_MISSING_PARTS:
            for unit in missing:
                rows = counted(plan.rows[unit], "row")
                self._add_fault("missing", f"is missing, with {rows}.", part_name(unit))
        else:
            parts = counted(len(missing), "part")
            names = abbreviated_list([part_name(unit) for unit in missing])
            self._add_fault("unfinished", f"{parts} are not written yet: {names}.")
        for unit in sorted((state.partial & state.parts.keys()) - plan.closed):
            self._add_fault("unfinished", "has only some of its rows so far.", part_name(unit))
        if self._output.stores.stat(self._output.own(INTENT)):
            self._add_fault("unfinished", "A run stopped in the middle of a change.")
        elif not plan.listed or plan.remainders:
            self._add_fault("unfinished", "The plan does not cover all of the corpus yet.")
        elif not self._has_success_marker and not self._result.faults:
            self._add_fault("unfinished", "is missing.", SUCCESS)

    def _check_corpus(self) -> None:
        warnings = self._result.warnings
        new_files = 0
        examples: list[str] = []
        try:
            job = build_job({**self._stored_job.nested_settings(), "output": self._output.uri})
            listing = discovery.list_job(self._output.stores, job)
            diff = ListingDiff(self._output, self._state)
            while not listing.ended:
                files = diff.new_files(listing.batch())
                new_files += len(files)
                examples += [file.uri for file in files[: _MAX_EXAMPLES - len(examples)]]
            changed, removed, outside = diff.differences(listing.covers)
        except (SetupError, FatalError, StoreError) as error:
            warnings.append(f"The corpus could not be compared. {error}")
            return
        self._result.corpus_checked = not outside
        if outside:
            units = counted(outside, "unit")
            warnings.append(f"The files of {units} are outside input.uri, and were not compared.")
        if new_files:
            count = counted(new_files, "new file")
            names = ", ".join(map(uris.display, examples))
            self._add_fault("corpus", f"The corpus has {count}, such as {names}.")
        for uri in changed:
            message = f"{uris.display(uri)} has changed. A run follows input.on_change."
            self._add_fault("corpus", message)
        if removed:
            names = abbreviated_list(list(map(uris.display, removed)))
            warnings.append(
                f"These files are gone from the corpus, so their rows cannot be redone: {names}."
            )


def _repair(
    output: OutputFolder, writer: Writer, result: VerifyResult, faults: Sequence[OutputFault]
) -> None:
    """Move damaged parts and stray files aside. A stray may be someone's, so none is deleted."""
    folder = f"{output.uri}/{SET_ASIDE_FOLDER}/{uuid.uuid4().hex[:8]}"
    names = {storable(name): name for name in output.names()}
    for fault in faults:
        if not fault.file or fault.kind == "unfinished":
            continue
        if fault.kind != "stray":
            deletion.marker(writer.stores, output.success)
        if fault.file in names and fault.kind != "missing":
            name = names[fault.file]
            # The new extension hides it from any reader's glob.
            deletion.set_aside(output, writer.stores, name, f"{folder}/{name}.aside")
            result.repaired.append(fault.file)
