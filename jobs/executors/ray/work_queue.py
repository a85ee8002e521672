"""Hands work items to a running Ray Data pipeline, a few ahead of the workers.

A dataset with a block for each unit spends 1 to 2 ms on every one before its first output, and
needs them all at the start. So one read task streams them from the coordinator, which this fills.
"""

import logging
import pickle
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import islice
from typing import NamedTuple, Protocol

from ray.exceptions import RayError

from shardwork.jobs.executors.ray.task_board import Offer
from shardwork.jobs.messages import WorkItem

# A task costs Ray about 30 ms, so units that are quicker than this share one.
_TASK_SECONDS = 1.0
_MAX_UNITS_PER_TASK = 32
_POLL_SECONDS = 0.1
_RESIZE_SECONDS = 2
_CLOSE_SECONDS = 5

_log = logging.getLogger(__name__)


class RemoteBoard(Protocol):
    """The way to a `TaskBoard` in another process."""

    def offer(self, offer: Offer, forget: list[str]) -> tuple[int, list[str]]: ...

    def take(self, start: int) -> tuple[list[bytes | None], bool]: ...


class _QueuedTask(NamedTuple):
    """The units that travel through the pipeline as one row."""

    units: list[str]
    pickled: bytes


class WorkQueue:
    """The driver's queue of unfinished tasks, with one thread to fill it and one to publish it.

    Tasks are numbered, so that a read task or a coordinator that restarts gives the same again.
    """

    def __init__(
        self,
        board: RemoteBoard,
        work_items: Iterable[WorkItem],
        max_unfinished: Callable[[], int],
        *,
        bundle: bool,
    ) -> None:
        """Queue up to `max_unfinished()` tasks. With `bundle`, quick units share a task."""
        self.error: BaseException | None = None
        """What ended `work_items` early."""
        self._board = board
        self._work_items = iter(work_items)
        self._max_unfinished = max_unfinished
        self._bundle = bundle
        self._capacity = max_unfinished()
        self._unfinished: dict[int, _QueuedTask] = {}
        self._finished_units: list[str] = []
        self._total = 0
        self._units_per_task = 1
        self._ended = False
        self._closed = False
        self._changed = threading.Condition()
        self._began = time.monotonic()
        self._starved_seconds = 0.0
        filler = threading.Thread(target=self._fill, daemon=True)
        self._publisher = threading.Thread(target=self._publish, daemon=True)
        filler.start()
        self._publisher.start()

    @property
    def starved(self) -> float:
        """The share of the time in which there was capacity for work, but none to give."""
        return self._starved_seconds / (time.monotonic() - self._began)

    def finished(self, number: int, seconds: float) -> bool:
        """Record that a task took so long. Returns False if it had finished before."""
        with self._changed:
            if not (task := self._unfinished.pop(number, None)):
                return False
            self._finished_units += task.units
            if self._bundle and seconds:
                fit = int(_TASK_SECONDS * len(task.units) / seconds)
                self._units_per_task = max(min(fit, 2 * len(task.units), _MAX_UNITS_PER_TASK), 1)
            self._changed.notify_all()
        return True

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        # A call to Ray while it shuts down would end the process.
        self._publisher.join(_CLOSE_SECONDS)

    def _fill(self) -> None:
        try:
            while self._wait_for_capacity():
                began = time.monotonic()
                work_items = self._next_bundle()
                self._starved_seconds += time.monotonic() - began
                if not work_items:
                    break
                units = [work.unit for work in work_items]
                task = _QueuedTask(units, pickle.dumps((self._total, work_items)))
                with self._changed:
                    self._unfinished[self._total] = task
                    self._total += 1
                    self._changed.notify_all()
        except BaseException as error:
            self.error = error
        with self._changed:
            self._ended = True
            self._changed.notify_all()

    def _next_bundle(self) -> list[WorkItem]:
        bundle = []
        for work in islice(self._work_items, self._units_per_task):
            bundle.append(work)
            if work.is_awaited:
                break
        return bundle

    def _wait_for_capacity(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._closed or len(self._unfinished) < self._capacity)
            return not self._closed

    def _publish(self) -> None:
        """Keep the board up to date, and log the warnings that the workers have left there."""
        published = 0
        published_end = False
        resized_at = time.monotonic()
        while True:
            with self._changed:
                if not self._closed and published == self._total and published_end == self._ended:
                    self._changed.wait(1)
                if self._closed:
                    return
                tasks = {
                    number: task.pickled if number >= published else None
                    for number, task in self._unfinished.items()
                }
                offer = Offer(published, tasks, self._total, self._ended)
                finished, self._finished_units = self._finished_units, []
            published_end = offer.ended
            with suppress(RayError):
                published, warnings = self._board.offer(offer, finished)
                for warning in warnings:
                    _log.warning("%s", warning)
                if time.monotonic() - resized_at > _RESIZE_SECONDS:
                    self._resize()
                    resized_at = time.monotonic()
            time.sleep(_POLL_SECONDS)

    def _resize(self) -> None:
        # Never less: the tasks of lost workers still count, until they run again.
        self._capacity = max(self._capacity, self._max_unfinished())
        with self._changed:
            self._changed.notify_all()


def stream(board: RemoteBoard) -> Iterator[bytes]:
    """In the read task: each task's pickled number and work items, from the first on."""
    number = 0
    ended = False
    while not ended:
        tasks, ended = board.take(number)
        for task in tasks:
            yield task or pickle.dumps((number, []))
            number += 1
        if not (tasks or ended):
            time.sleep(_POLL_SECONDS)
