"""The copy of the work queue's unfinished tasks that the workers' side reads from."""

from typing import NamedTuple


class Offer(NamedTuple):
    """The work queue's unfinished tasks, as it publishes them."""

    since: int
    """How many tasks the queue believes the board to know of."""
    tasks: dict[int, bytes | None]
    """By number. Only those from `since` on come with their bytes."""
    total: int
    """How many tasks there have been."""
    ended: bool


class TaskBoard:
    """Holds numbered tasks until they finish. A board that restarts empty is sent them again."""

    def __init__(self) -> None:
        self._tasks: dict[int, bytes] = {}
        self._count = 0
        self._ended = False

    def offer(self, offer: Offer) -> int:
        """Take an offer if it builds on what is here. Returns how many tasks the board has seen."""
        if offer.since == self._count:
            self._tasks = {
                number: task or self._tasks[number] for number, task in offer.tasks.items()
            }
            self._count = offer.total
            self._ended = offer.ended
        return self._count

    def take(self, start: int) -> tuple[list[bytes | None], bool]:
        """The tasks from this number on, with None for a finished one, and whether that is all."""
        return [self._tasks.get(number) for number in range(start, self._count)], self._ended
