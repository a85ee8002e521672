"""The Ray actor that outlives the workers: it has their orders, attempts and governor."""

import logging
import time
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from shardwork.connectors.ratelimit.coordinator import Grant, Quota, RateCoordinator, Report
from shardwork.jobs.worker.watchdog import CrashRecord, read_notes


class _Attempt(NamedTuple):
    node: str
    notes: str


class _Ledger:
    def __init__(self, quota: Quota) -> None:
        self._governor = RateCoordinator(quota)
        self._latest: dict[str, _Attempt] = {}
        self._deaths: dict[str, list[CrashRecord]] = defaultdict(list)
        self._notices: list[str] = []
        self._tasks: dict[int, bytes] = {}
        self._count, self._ended = 0, False

    def begin(self, key: str, attempt: _Attempt) -> _Attempt | None:
        earlier, self._latest[key] = self._latest.get(key), attempt
        return earlier

    def record(self, key: str, death: CrashRecord | None) -> list[CrashRecord]:
        self._deaths[key] += [death] if death else []
        return self._deaths[key]

    def begun(self) -> list[str]:
        return list(self._latest)

    def grant(self, report: Report) -> Grant:
        return self._governor.grant(report, time.monotonic())

    def post(self, notice: str) -> None:
        self._notices.append(notice)

    def offer(
        self, since: int, tasks: dict[int, bytes | None], count: int, ended: bool, forget: list[str]
    ) -> tuple[int, list[str]]:
        if since == self._count:
            self._tasks = {number: task or self._tasks[number] for number, task in tasks.items()}
            self._count, self._ended = count, ended
        for key in forget:
            self._latest.pop(key, None)
            self._deaths.pop(key, None)
        notices, self._notices = self._notices, []
        return self._count, notices

    def take(self, start: int) -> tuple[list[bytes | None], bool]:
        return [self._tasks.get(number) for number in range(start, self._count)], self._ended


class Coordinator:
    """A handle that can be sent to workers. The actor lives on the driver's node, and with it."""

    def __init__(self, quota: Quota) -> None:
        actor: Any = ray.remote(_Ledger)
        pinned = on_node(ray.get_runtime_context().get_node_id())
        self._ledger = actor.options(
            num_cpus=0,
            scheduling_strategy=pinned,
            max_restarts=-1,
            max_task_retries=-1,
            enable_task_events=False,
        ).remote(quota)

    def history(self, key: str, notes: str) -> Sequence[CrashRecord]:
        here = ray.get_runtime_context().get_node_id()
        earlier: Any = ray.get(self._ledger.begin.remote(key, _Attempt(here, notes)))
        if earlier is None:
            return []
        death = read_notes(earlier.notes) if earlier.node == here else _fetch_notes(earlier)
        deaths: list[CrashRecord] = ray.get(self._ledger.record.remote(key, death))
        return deaths

    def begun(self) -> list[str]:
        """The keys of all the work that has been attempted."""
        keys: list[str] = ray.get(self._ledger.begun.remote())
        return keys

    async def link(self, report: Report) -> Grant:
        grant: Grant = await self._ledger.grant.remote(report)
        return grant

    def forward_warnings(self) -> None:
        """In a worker: pass Shardwork's warnings, such as of an outage, on to the driver."""
        logging.getLogger("shardwork").handlers = [_Forwarder(self._ledger)]

    def offer(
        self, since: int, tasks: dict[int, bytes | None], count: int, ended: bool, forget: list[str]
    ) -> tuple[int, list[str]]:
        """Names the unfinished tasks, with the bytes of those from `since` on.

        Gives the count that the actor has, which is 0 after a restart, and the workers' warnings.
        """
        asked = self._ledger.offer.remote(since, tasks, count, ended, forget)
        reply: tuple[int, list[str]] = ray.get(asked)
        return reply

    def take(self, start: int) -> tuple[list[bytes | None], bool]:
        """The tasks from this number on, None for a finished one, and whether that is all."""
        reply: tuple[list[bytes | None], bool] = ray.get(self._ledger.take.remote(start))
        return reply

    def close(self) -> None:
        ray.kill(self._ledger)


class _Forwarder(logging.Handler):
    def __init__(self, ledger: Any) -> None:
        super().__init__(logging.WARNING)
        self._ledger = ledger

    def emit(self, record: logging.LogRecord) -> None:
        self._ledger.post.remote(record.getMessage())


def _fetch_notes(attempt: _Attempt) -> CrashRecord | None:
    """A node that is gone leaves no notes, and so no row is blamed for its loss."""
    task: Any = ray.remote(read_notes)
    try:
        reading = task.options(num_cpus=0, scheduling_strategy=on_node(attempt.node), max_retries=0)
        death: CrashRecord | None = ray.get(reading.remote(attempt.notes), timeout=60)
    except RayError:
        return None
    return death


def on_node(node: str) -> NodeAffinitySchedulingStrategy:
    return NodeAffinitySchedulingStrategy(node, soft=False)
