"""The measured cost of a row, from which the planner sizes its units."""

import threading

from shardwork.inference.unit_size import UnitSize
from shardwork.jobs.messages import UnitOutcome, UnitResult

# A unit this long tells the cost of a row, and not only that of a unit.
_TELLING_SECONDS = 1.0


class RowCost:
    """Collects the outcomes of trial units, for the planner's thread to wait on."""

    def __init__(self) -> None:
        self._results: list[UnitResult] = []
        self._outcomes = 0
        self._is_measuring = False
        self._is_abandoned = False
        self._changed = threading.Condition()

    def begin(self) -> None:
        """Start a round of measurement."""
        with self._changed:
            self._results, self._outcomes, self._is_measuring = [], 0, True

    def observe(self, outcome: UnitOutcome) -> None:
        with self._changed:
            if not self._is_measuring:
                return
            self._outcomes += 1
            # A row that fails may cost nothing.
            if isinstance(outcome, UnitResult) and _succeeded(outcome):
                self._results.append(outcome)
            self._changed.notify_all()

    def abandon(self) -> bool:
        """End all waiting, since no more outcomes will come. Returns whether a round was open."""
        with self._changed:
            self._is_abandoned = True
            self._changed.notify_all()
            return self._is_measuring

    def resize(self, size: UnitSize, outcomes: int) -> tuple[UnitSize | None, bool]:
        """Wait for so many outcomes. Returns the size that suits them, and whether that is final.

        The size is None if they do not tell.
        """
        with self._changed:
            self._changed.wait_for(lambda: self._is_abandoned or self._outcomes >= outcomes)
            self._is_measuring = False
            results, is_complete = self._results, self._outcomes >= outcomes
        if not results:
            return None, True
        # The quickest unit is the one that no model's warm-up, and no busy machine, has slowed.
        best = min(results, key=lambda result: _seconds(result) / _succeeded(result))
        fitted = size.fitted(_seconds(best) / _succeeded(best))
        if size.max_decoded_bytes:
            # Small units say little of a GPU's speed, and the decoded size is the tighter bound.
            rows, files, decoded = map(sum, zip(*map(_sizes, results), strict=True))
            by_time = fitted if _seconds(best) >= _TELLING_SECONDS else size
            return by_time.fitted_to_media(rows, files, decoded), True
        if not is_complete:
            return fitted if fitted.max_rows > size.max_rows else None, True
        return fitted, _seconds(best) >= _TELLING_SECONDS or fitted.max_rows == size.row_limit


def _sizes(result: UnitResult) -> tuple[int, int, int]:
    return _succeeded(result), result.file_bytes, result.decoded_bytes


def _succeeded(result: UnitResult) -> int:
    return result.processed.rows - result.processed.failed


def _seconds(result: UnitResult) -> float:
    return result.timing.answering + result.timing.reading + result.preprocessing
