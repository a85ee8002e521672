"""Detection of repetition loops in a model's output, token by token."""

from collections import defaultdict
from collections.abc import Hashable, Iterable

# People do repeat a word or a phrase, but seldom this often and at this length.
_MIN_LOOP_REPEATS = 4
_MIN_LOOP_TOKENS = 32


class RepetitionDetector:
    """An incremental detector of repeated token sequences."""

    def __init__(self) -> None:
        self.longest_repeat = 0
        """The length of the longest token sequence that has occurred twice."""
        self.loop_start: int | None = None
        """The index at which a loop's second repetition starts, once a loop is found."""
        self._count = 0
        self._positions: dict[Hashable, list[int]] = defaultdict(list)
        self._runs: dict[int, int] = {}

    def add(self, token: Hashable) -> None:
        # For each period, count the latest tokens that equal the token one period earlier.
        periods = (self._count - position for position in reversed(self._positions[token]))
        self._runs = {period: self._runs.get(period, 0) + 1 for period in periods}
        self._positions[token].append(self._count)
        self._count += 1
        for period, run in self._runs.items():
            self.longest_repeat = max(self.longest_repeat, run)
            min_length = max(_MIN_LOOP_REPEATS * period, _MIN_LOOP_TOKENS)
            if self.loop_start is None and period + run >= min_length:
                self.loop_start = self._count - run


def find_loop_start(tokens: Iterable[Hashable]) -> int | None:
    """Return the index at which the first loop's second repetition starts, or None."""
    detector = RepetitionDetector()
    for token in tokens:
        detector.add(token)
    return detector.loop_start
