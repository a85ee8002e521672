"""Hands orders to a running Ray Data pipeline, a few ahead of the workers.

A dataset with a block for each unit spends 1 to 2 ms on every one before its first output, and
needs them all at the start. So one read task streams them from the tracker, which this fills.
"""

import logging
import pickle
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import islice

from ray.exceptions import RayError

from shardwork.jobs.executors.ray.coordinator import Coordinator
from shardwork.jobs.messages import WorkItem
from shardwork.jobs.worker.worker import attempt_keys

# A task costs Ray about 30 ms, so units that are quicker than this share one.
_TASK_SECONDS = 1.0
_MOST_UNITS_IN_A_TASK = 32
_POLL_SECONDS = 0.1

_log = logging.getLogger(__name__)


class WorkQueue:
    """Tasks are numbered, so that a read task or a tracker that restarts gives the same again."""

    def __init__(
        self,
        coordinator: Coordinator,
        work_items: Iterable[WorkItem],
        ahead: Callable[[], int],
        bundle: bool,
    ) -> None:
        """`ahead` tells how many tasks may be unfinished, as the cluster is now."""
        self._coordinator, self._work_items, self._ahead, self._bundle = (
            coordinator,
            iter(work_items),
            ahead,
            bundle,
        )
        self._room = ahead()
        self._open: dict[int, tuple[list[str], bytes]] = {}
        self._landed: list[str] = []
        self._count, self._size = 0, 1
        self._ended = self._closed = False
        self._changed = threading.Condition()
        self._began, self._starved = time.monotonic(), 0.0
        self.error: BaseException | None = None
        for target in (self._fill, self._keep_tracker_told):
            threading.Thread(target=target, daemon=True).start()

    @property
    def starved(self) -> float:
        """The share of the time in which there was room for an order, but none to give."""
        return self._starved / (time.monotonic() - self._began)

    def finished(self, number: int, seconds: float) -> bool:
        """Whether this is the task's first result. `seconds` is the work that it took."""
        with self._changed:
            if not (task := self._open.pop(number, None)):
                return False
            self._landed += task[0]
            if self._bundle and seconds:
                fit = int(_TASK_SECONDS * len(task[0]) / seconds)
                self._size = max(min(fit, 2 * len(task[0]), _MOST_UNITS_IN_A_TASK), 1)
            self._changed.notify_all()
        return True

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def _fill(self) -> None:
        try:
            while self._wait_for_room():
                began, work_items = time.monotonic(), list(islice(self._work_items, self._size))
                self._starved += time.monotonic() - began
                if not work_items:
                    break
                task = [work.unit for work in work_items], pickle.dumps((self._count, work_items))
                with self._changed:
                    self._open[self._count] = task
                    self._count += 1
                    self._changed.notify_all()
        except BaseException as error:
            self.error = error
        with self._changed:
            self._ended = True
            self._changed.notify_all()

    def _wait_for_room(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._closed or len(self._open) < self._room)
            return not self._closed

    def _keep_tracker_told(self) -> None:
        has, told_of_end, looked = 0, False, time.monotonic()
        while True:
            with self._changed:
                if not self._closed and has == self._count and told_of_end == self._ended:
                    self._changed.wait(1)
                if self._closed:
                    return
                tasks = {n: task if n >= has else None for n, (_, task) in self._open.items()}
                count, told_of_end = self._count, self._ended
                landed, self._landed = self._landed, []
            with suppress(RayError):
                forget = [key for unit in landed for key in attempt_keys(unit)]
                has, warnings = self._coordinator.offer(has, tasks, count, told_of_end, forget)
                for warning in warnings:
                    _log.warning("%s", warning)
                if time.monotonic() - looked > 2:
                    # Never less: the tasks of lost workers still count, until they run again.
                    self._room, looked = max(self._room, self._ahead()), time.monotonic()
                    with self._changed:
                        self._changed.notify_all()
            time.sleep(_POLL_SECONDS)


def stream(coordinator: Coordinator) -> Iterator[bytes]:
    """In the read task: each task's pickled number and orders, from the first on."""
    number, ended = 0, False
    while not ended:
        tasks, ended = coordinator.take(number)
        for task in tasks:
            yield task or pickle.dumps((number, []))
            number += 1
        if not (tasks or ended):
            time.sleep(_POLL_SECONDS)
