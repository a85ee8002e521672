"""Applies `clean` to a unit's answers, as a stage of its own with its own crash history."""

import numpy as np

from shardwork.connectors.errors import RowError
from shardwork.inference.backends.base import ControlRow, RunStopping
from shardwork.inference.cleaning import RAW_TEXT, Cleaner
from shardwork.jobs.messages import RunContext
from shardwork.jobs.worker.batching import ShardItems
from shardwork.jobs.worker.checkpoint import Checkpoint, SaveSchedule
from shardwork.jobs.worker.isolation import Isolator, NeedsRestart, StageHealth
from shardwork.jobs.worker.items import ObjectItems
from shardwork.jobs.worker.watchdog import CrashHistory, attempt
from shardwork.jobs.worker.write import PartBuilder

CLEANING = "cleaning unit "


class CleanStage:
    """One worker's `clean` functions. A row that makes one raise is not sent to the model again."""

    def __init__(self, context: RunContext, history: CrashHistory) -> None:
        self._context = context
        self._history = history
        self._cleaner = Cleaner(context.job.clean, context.folder)
        self._health = StageHealth()
        self._saves = SaveSchedule()

    def run(self, unit: str, part: PartBuilder, checkpoint: Checkpoint) -> RunStopping | None:
        """Clean the part's answers. If the run must stop, those that are left are pending."""
        context, answers = self._context, part.answers()
        is_raw = np.zeros(len(part.open_rows()), bool)
        is_raw[[row for row, answer in answers.items() if answer[RAW_TEXT] is None]] = True
        by_row = ObjectItems([answers.get(row) for row in range(len(is_raw))])

        def settle(row: int, result: dict[str, object] | RowError) -> None:
            is_raw[row] = False
            if isinstance(result, RowError):
                part.fail(row, result)
                answers.pop(row, None)
            else:
                answers[row] = result

        def save() -> None:
            part.replace_answers(answers)
            checkpoint.save()

        stop = None
        timeout = context.job.limits.row_timeout
        with attempt(self._history, CLEANING + unit, timeout) as watchdog, watchdog.alone():
            watchdog.fit_plan(len(is_raw))
            if watchdog.crashes:
                self._saves.begin()
            for row, error in watchdog.plan.poison_rows.items():
                settle(row, error)
            guard = Isolator(context, watchdog, self._health, _plain_text)
            items = ShardItems(unit, by_row, is_raw, watchdog.plan)
            try:
                for (row,), result in guard.run(lambda one: self._cleaner(one[0]), items, 1):
                    settle(row, result)
                    if self._saves.is_due():
                        save()
            except NeedsRestart as restart:
                save()
                watchdog.abandon(restart.rows, restart.error)
            except RunStopping as error:
                stop = error
        part.replace_answers({row: answer for row, answer in answers.items() if not is_raw[row]})
        return stop


def _plain_text(skip: int) -> list[ControlRow]:
    """The control where a unit has no other row."""
    return [ControlRow([{"text": "Hello, world."}], is_known_good=False)]
