"""The Ray actor that outlives the workers. It holds their tasks, crashes and rate limit."""

import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import ray
from ray.exceptions import ActorDiedError, RayError

from shardwork.connectors.ratelimit.coordinator import Grant, Quota, RateCoordinator, WorkerReport
from shardwork.jobs.executors.crash_log import CrashLog
from shardwork.jobs.executors.ray.nodes import here, on_node
from shardwork.jobs.executors.ray.task_board import Offer, TaskBoard
from shardwork.jobs.messages import UnitResult
from shardwork.jobs.monitoring.logs import forward_warnings
from shardwork.jobs.worker.poison_rows import CrashRecord
from shardwork.jobs.worker.watchdog import read_notes

_WATCH_SECONDS = 3


class _Attempt(NamedTuple):
    """Where an attempt keeps its watchdog's notes."""

    node: str
    notes: str


class CoordinatorActor:
    """The coordinator's state. Its process has this class's name in its title."""

    def __init__(self, quota: Quota) -> None:
        self._rate = RateCoordinator(quota)
        self._board = TaskBoard()
        self._crashes = CrashLog[_Attempt]()
        self._warnings: list[str] = []
        self._results: dict[str, UnitResult] = {}
        """Of the first units of tasks that have not ended."""

    def results(self, units: list[str]) -> dict[str, UnitResult]:
        return {unit: self._results[unit] for unit in units if unit in self._results}

    def begin(self, key: str, attempt: _Attempt, finished: list[UnitResult]) -> _Attempt | None:
        self._results |= {result.unit: result for result in finished}
        return self._crashes.begin(key, attempt)

    def record(self, key: str, crash: CrashRecord | None) -> list[CrashRecord]:
        return self._crashes.record(key, crash)

    def started_units(self) -> set[str]:
        return self._crashes.started_units()

    def grant(self, report: WorkerReport) -> Grant:
        return self._rate.grant(report, time.monotonic())

    def warn(self, warning: str) -> None:
        self._warnings.append(warning)

    def offer(self, offer: Offer, forget: list[str]) -> tuple[int, list[str]]:
        for unit in forget:
            self._crashes.forget(unit)
            self._results.pop(unit, None)
        warnings, self._warnings = self._warnings, []
        return self._board.offer(offer), warnings

    def take(self, start: int) -> tuple[list[bytes | None], bool]:
        return self._board.take(start)


class Coordinator:
    """A handle to the actor, which can be sent to workers. The actor dies with the driver."""

    def __init__(self, quota: Quota) -> None:
        actor: Any = ray.remote(CoordinatorActor)
        self._actor = actor.options(
            num_cpus=0,
            scheduling_strategy=on_node(here()),
            max_restarts=-1,
            max_task_retries=-1,
            enable_task_events=False,
        ).remote(quota)
        self._finished: list[UnitResult] = []

    def keep(self, result: UnitResult) -> None:
        """Keep a result in case the rest of its task dies. It goes along with the next call."""
        self._finished.append(result)

    def kept(self, units: list[str]) -> dict[str, UnitResult]:
        """The results of an earlier attempt at a task."""
        results: dict[str, UnitResult] = ray.get(self._actor.results.remote(units))
        return results

    def history(self, key: str, notes: str) -> Sequence[CrashRecord]:
        """The `CrashHistory` of this run."""
        finished, self._finished = self._finished, []
        earlier: Any = ray.get(self._actor.begin.remote(key, _Attempt(here(), notes), finished))
        if earlier is None:
            return []
        crash = read_notes(earlier.notes) if earlier.node == here() else _fetch_notes(earlier)
        crashes: list[CrashRecord] = ray.get(self._actor.record.remote(key, crash))
        return crashes

    def started_units(self) -> set[str]:
        units: set[str] = ray.get(self._actor.started_units.remote())
        return units

    async def link(self, report: WorkerReport) -> Grant:
        """A worker's way to the rate coordinator."""
        grant: Grant = await self._actor.grant.remote(report)
        return grant

    def forward_warnings(self) -> None:
        """In a worker: pass Shardwork's warnings, such as of an outage, on to the driver."""
        forward_warnings(self._actor.warn.remote)

    def offer(self, offer: Offer, forget: list[str]) -> tuple[int, list[str]]:
        """Publish the unfinished tasks, and drop the crash history of the units in `forget`.

        Returns how many tasks the actor knows of, which is 0 after a restart, and new warnings.
        """
        reply: tuple[int, list[str]] = ray.get(self._actor.offer.remote(offer, forget))
        return reply

    def take(self, start: int) -> tuple[list[bytes | None], bool]:
        reply: tuple[list[bytes | None], bool] = ray.get(self._actor.take.remote(start))
        return reply

    def end_with_the_run(self) -> None:
        """In a worker's actor: have it killed once the coordinator is closed."""
        worker = ray.get_runtime_context().current_actor

        def watch() -> None:
            with suppress(ActorDiedError):
                while True:
                    time.sleep(_WATCH_SECONDS)
                    ray.get(self._actor.results.remote([]))
            ray.kill(worker)

        threading.Thread(target=watch, daemon=True).start()

    def close(self) -> None:
        ray.kill(self._actor)


def _fetch_notes(attempt: _Attempt) -> CrashRecord | None:
    """Read notes on another node. One that is gone has none, so no row is blamed for its loss."""
    task: Any = ray.remote(read_notes)
    try:
        reading = task.options(num_cpus=0, scheduling_strategy=on_node(attempt.node), max_retries=0)
        crash: CrashRecord | None = ray.get(reading.remote(attempt.notes), timeout=60)
    except RayError:
        return None
    return crash
