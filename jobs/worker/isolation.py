"""Runs code that may raise, crash or hang on some rows, and finds out whether they are the cause.

It gathers the evidence for `connectors/blame.py`: for a local model, for steps and for decoders.
"""

import copy
import logging
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import dropwhile, takewhile
from typing import Any, NoReturn

from shardwork.connectors.bisection import bisect
from shardwork.connectors.blame import (
    Control,
    Evidence,
    Verdict,
    judge,
    needs_control,
    no_success_message,
)
from shardwork.connectors.errors import FatalError, RowError, StoreError, UserCodeError, describe
from shardwork.connectors.retry import backoff
from shardwork.inference.backends.base import ControlRow, Items, RunStopping
from shardwork.inference.models.devices import gpu_is_broken, is_out_of_memory
from shardwork.jobs.messages import RunContext
from shardwork.jobs.worker.poison_rows import Suspect
from shardwork.jobs.worker.watchdog import Watchdog

# After so many, a control is tried before a whole unit is bisected in a broken worker.
_FAILURES_IN_A_ROW = 8
_UNTRIED_ROWS = 16
_RESTARTS_FOR_OTHER_CONTROLS = 2

Results = Iterator[tuple[Sequence[int], Any]]
"""Batches with what the call returned, and single rows with their RowError."""

_log = logging.getLogger(__name__)


@dataclass
class StageHealth:
    """What one process has seen of one stage, over all its units."""

    is_fresh: bool = True
    """Whether it has run nothing but controls."""
    has_answered: bool = False
    good_row: Any = None
    """A batch of one row that is known to be good."""
    waiting_since: float | None = None


class NeedsRestart(BaseException):
    """Only a fresh worker can tell whether these rows are the cause of the error."""

    def __init__(self, rows: Sequence[int], error: RowError) -> None:
        self.rows = rows
        self.error = error


class Isolator:
    """One attempt at one stage of a unit.

    `find_controls(skip)` yields controls from outside the unit, without the first few.
    """

    def __init__(
        self,
        context: RunContext,
        watchdog: Watchdog,
        health: StageHealth,
        find_controls: Callable[[int], Iterable[ControlRow]],
    ) -> None:
        self._context = context
        self._watchdog = watchdog
        self._health = health
        self._find_controls = find_controls
        self._fail_fast = context.job.limits.fail_fast
        self._has_success = context.has_success or any(c.has_answered for c in watchdog.crashes)
        self._suspects: dict[int, Suspect] = {}
        self._first_failed_call: Sequence[int] = ()
        """Since the last one that got through. It may have broken the worker."""
        self._is_in_trial = False
        self._has_good_row = False
        self._has_progress = False
        self._has_searched = False
        self._untried_row: int | None = None
        self._may_have_recovered = False
        """Whether controls failed before the last one passed, which voids the evidence so far."""
        self._began_untried = False
        self._is_overdue = watchdog.plan.is_overdue
        self._waits = 0
        watchdog.remember(has_answered=health.has_answered)

    def run(self, call: Callable[[Any], Any], items: Items, batch_size: int) -> Results:
        """Call batch by batch. Raises RunStopping, with the other rows pending, or NeedsRestart."""
        yield from self.try_suspect(call, items)
        suspect = self._watchdog.plan.suspect
        for batch in items.batches(batch_size):
            if suspect and suspect.row in batch:
                batch = [row for row in batch if row != suspect.row]
            if batch:
                yield from self._run_batch(batch)
        while self._suspects:
            yield from self._settle(self._try_controls())

    def try_suspect(self, call: Callable[[Any], Any], items: Items) -> Results:
        """The first step of `run`, for the row that the last worker died on."""
        self._call, self._items = call, items
        suspect, good_row = self._watchdog.plan.suspect, self._watchdog.plan.good_row
        if good_row is not None and self._health.good_row is None:
            self._health.good_row = items.take([good_row], fresh=True)
        if suspect and suspect.row in items.rows():
            yield from self._try_after_crash(suspect)

    def _run_batch(self, batch: Sequence[int]) -> Results:
        for rows, result in bisect(partial(self._call_rows, batch), batch, RowError):
            yield from self._record(rows, result)
            if not self._suspects:
                continue
            if not isinstance(result, RowError):
                yield from self._settle("passed")
            while len(self._suspects) >= _FAILURES_IN_A_ROW:
                yield from self._settle(self._try_controls())

    def _record(self, rows: Sequence[int], result: Any, repeats: int = 1) -> Results:
        """Pass on an answer, or an error that the row or its answer proves. Keep other errors."""
        if isinstance(result, UserCodeError | StoreError) and needs_control(result.cause):
            self._suspects[rows[0]] = Suspect(rows[0], result, result.cause, repeats)
            return
        if not isinstance(result, RowError):
            self._note_success()
            if not self._has_good_row:
                # Rows are sorted by their cost, so a unit's first is its cheapest.
                self._health.good_row = self._items.take([rows[0]], fresh=True)
                self._has_good_row = True
                self._watchdog.remember(good_row=rows[0])
        self._note_progress()
        yield rows, result

    def _settle(self, control: Control) -> Results:
        """Judge the rows that failed before this control, and try again those that need it."""
        suspects = map(self._after_controls, self._suspects.values())
        verdicts = {each: self._judge(each, control) for each in suspects}
        self._may_have_recovered = False
        self._suspects = {}
        for suspect, verdict in verdicts.items():
            if verdict in ("wait", "stop"):
                raise NeedsRestart(self._first_failed_call or [suspect.row], suspect.error)
        again = [suspect for suspect, verdict in verdicts.items() if verdict == "retry"]
        for suspect, verdict in verdicts.items():
            if verdict == "blame":
                self._note_progress()
                yield [suspect.row], suspect.error
        if transient := [each.repeats for each in again if each.fault == "unavailable"]:
            self._sleep(max(transient))
        for suspect in again:
            yield from self._try_alone(suspect.row, suspect.repeats + 1)

    def _try_alone(self, row: int, repeats: int) -> Results:
        for rows, result in bisect(partial(self._call_rows, ()), [row], RowError):
            yield from self._record(rows, result, repeats)

    def _try_after_crash(self, suspect: Suspect) -> Results:
        """Judge the row that the last worker died on, or give it a trial."""
        while True:
            is_last_word = self._judge(suspect, "passed") == "blame"
            control = self._try_controls(to_blame=suspect if is_last_word else None)
            suspect = self._after_controls(suspect)
            self._may_have_recovered = False
            verdict = self._judge(suspect, control)
            if verdict in ("wait", "stop") and self._may_be_broken_by_a_control():
                self._watchdog.remember(phase="control")
                raise NeedsRestart([], suspect.error)
            if verdict == "blame":
                self._watchdog.remember(blamed=suspect.row)
                self._note_progress()
                yield [suspect.row], suspect.error
                return
            if verdict == "stop":
                self._stop(suspect, control)
            if verdict == "retry":
                break
            self._wait(suspect)
            suspect = suspect._replace(repeats=1)
            if control == "none" and self._waits > 3:
                # No other row gets through, so this one is as good a sign of recovery as any.
                yield from self._try_alone(suspect.row, 1)
                return
        self._is_in_trial = self._health.is_fresh
        self._watchdog.remember(phase="trial" if self._is_in_trial else "run")
        # Should it only raise, that is the second fault to have followed it.
        yield from self._try_alone(suspect.row, 2)
        if self._suspects:
            yield from self._settle(self._try_controls())
        self._is_in_trial = False
        self._watchdog.remember(phase="run")

    def _after_controls(self, suspect: Suspect) -> Suspect:
        return suspect._replace(repeats=0) if self._may_have_recovered else suspect

    def _may_be_broken_by_a_control(self) -> bool:
        """Some rows leave a model raising on all others. An untried control may be one."""
        restarts = self._watchdog.plan.crashed_controls
        return self._began_untried and restarts < _RESTARTS_FOR_OTHER_CONTROLS

    def _judge(self, suspect: Suspect, control: Control) -> Verdict:
        health = self._health
        waited = 0 if health.waiting_since is None else time.monotonic() - health.waiting_since
        evidence = Evidence(
            suspect.fault,
            suspect.repeats,
            control,
            has_success=self._has_success or health.has_answered,
            fail_fast=self._fail_fast,
            is_overdue=self._is_overdue or waited > self._max_wait,
        )
        return judge(evidence)

    def _try_controls(self, *, to_blame: Suspect | None = None) -> Control:
        """Try other rows until one gets through. To blame a crash, it must last as long too."""
        if self._is_overdue:
            has_failed = self._has_success and self._watchdog.plan.crashed_controls
            return "failed" if has_failed else "none"
        control: Control = "none"
        self._untried_row = None
        self._watchdog.remember(phase="control")
        for number, (items, is_known_good) in enumerate(self._controls()):
            if not number:
                self._began_untried = not is_known_good
            if self._passes(items):
                if to_blame and not all(self._passes(items) for _ in range(to_blame.calls_before)):
                    raise NeedsRestart([], to_blame.error)
                self._health.good_row = items
                self._first_failed_call = ()
                self._may_have_recovered = control == "failed" or bool(number and self._suspects)
                if self._untried_row is not None:
                    self._watchdog.remember(good_row=self._untried_row)
                control = "passed"
                break
            if is_known_good:
                control = "failed"
        self._watchdog.remember(phase="trial" if self._is_in_trial else "run")
        return control

    def _controls(self) -> Iterator[ControlRow]:
        """The cheapest first, except that each control that kills a worker changes the order."""
        good_row, plan = self._health.good_row, self._watchdog.plan
        good = [] if good_row is None else [ControlRow(good_row, is_known_good=True)]
        if not (good or self._fail_fast or self._has_success):
            # Failures are written before any success, so no success is looked for.
            if not self._has_searched:
                self._has_searched = True
                yield from takewhile(lambda row: row.is_known_good, self._find_controls(0))
            return
        failed = {*self._suspects, *([plan.suspect.row] if plan.suspect else [])}
        rows = [row for row in self._items.rows() if row not in failed]
        rows = rows[:1] + rows[: 0 : -(len(rows) // _UNTRIED_ROWS + 1)]
        skip, begins_outside = divmod(plan.crashed_controls, 2)
        if begins_outside and not good:
            # All of this unit may be bad.
            yield from self._find_controls(skip)
        yield from good
        if self._has_success:
            yield from takewhile(lambda row: row.is_known_good, self._find_controls(0))
        for row in rows[skip:] + rows[:skip]:
            self._untried_row = row
            yield ControlRow(self._items.take([row], fresh=True), is_known_good=False)
            self._untried_row = None
        yield from dropwhile(
            lambda row: self._has_success and row.is_known_good, self._find_controls(0)
        )

    def _passes(self, items: Any) -> bool:
        # A model may change the records that it is given.
        if isinstance(items, list):
            items = [copy.deepcopy(item) if isinstance(item, dict) else item for item in items]
        try:
            self._call_once(items, [])
        except RowError as error:
            return not isinstance(error, UserCodeError | StoreError)
        self._note_answer()
        return True

    def _call_rows(self, batch: Sequence[int], rows: Sequence[int]) -> Any:
        self._health.is_fresh = False
        try:
            return self._call_once(self._items.take(rows, fresh=rows is not batch), rows)
        except RowError:
            self._first_failed_call = self._first_failed_call or rows
            raise

    def _call_once(self, items: Any, rows: Sequence[int]) -> Any:
        """Whatever the call raises becomes a RowError."""
        with self._watchdog.watch(rows):
            try:
                return self._call(items)
            except (FatalError, KeyboardInterrupt, RowError):
                raise
            # Not only Exception: a model can exit, be cancelled, or panic in Rust.
            except BaseException as error:
                message = self._context.message(describe(error))
                if len(rows) == 1:
                    self._context.log_traceback()
                if rows and gpu_is_broken():
                    raise NeedsRestart(rows, RowError("worker_crash", message)) from None
                # A small control would fit in a worker that has leaked most of its memory.
                if len(rows) == 1 and is_out_of_memory(error):
                    raise NeedsRestart(rows, RowError("unavailable", message)) from None
        # Raised out here, so that no traceback keeps the failed call's memory.
        raise UserCodeError("model_error", message)

    def _note_success(self) -> None:
        self._first_failed_call = ()
        self._health.waiting_since = None
        self._is_overdue = False
        if not self._health.has_answered:
            self._note_answer()

    def _note_progress(self) -> None:
        if not self._has_progress:
            self._has_progress = True
            self._watchdog.remember(has_progress=True)

    def _note_answer(self) -> None:
        self._health.has_answered = True
        self._watchdog.remember(has_answered=True)

    @property
    def _max_wait(self) -> float:
        stores = self._context.output.stores
        return min(stores.outage_timeout, stores.tuning.recovery_seconds)

    def _wait(self, suspect: Suspect) -> None:
        if self._health.waiting_since is None:
            self._health.waiting_since = time.monotonic()
            _log.warning(
                "Waiting up to %g s for any row to get through a fresh worker. %s",
                self._max_wait,
                suspect.error,
            )
        self._waits += 1
        self._sleep(self._waits + 2)

    def _sleep(self, failures: int) -> None:
        time.sleep(backoff(failures, self._context.output.stores.tuning.backoff_scale))

    def _stop(self, suspect: Suspect, control: Control) -> NoReturn:
        if control == "none" and not self._has_success:
            raise RunStopping(no_success_message(suspect.error))
        raise RunStopping(
            "No row gets through any more, even in a fresh worker, so the rest stay pending. "
            f"{suspect.error}"
        )
