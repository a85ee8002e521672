"""Notices, token by token, when a model starts to repeat itself."""

from collections import defaultdict
from collections.abc import Hashable, Iterable

# People do repeat a word or a phrase, but seldom this often and at this length.
_LOOP_ROUNDS = 4
_LOOP_TOKENS = 32


class Repeats:
    def __init__(self) -> None:
        self.longest = 0
        """The longest run of tokens that has come twice."""
        self.loop_from: int | None = None
        """Where the second round starts, once the tokens end in a loop."""
        self._count = 0
        self._places: dict[Hashable, list[int]] = defaultdict(list)
        self._runs: dict[int, int] = {}

    def add(self, token: Hashable) -> None:
        # For each distance, how many of the last tokens equal those that far before them.
        periods = (self._count - place for place in reversed(self._places[token]))
        self._runs = {period: self._runs.get(period, 0) + 1 for period in periods}
        self._places[token].append(self._count)
        self._count += 1
        for period, run in self._runs.items():
            self.longest = max(self.longest, run)
            if self.loop_from is None and period + run >= max(_LOOP_ROUNDS * period, _LOOP_TOKENS):
                self.loop_from = self._count - run


def loop_from(tokens: Iterable[Hashable]) -> int | None:
    """Where the first loop's second round starts, if there is a loop."""
    repeats = Repeats()
    for token in tokens:
        repeats.add(token)
    return repeats.loop_from
