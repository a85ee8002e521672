"""The driver's side of the local executor: it feeds worker processes, and replaces dead ones.

Units travel as pickles, so a shard passes from one process to the next without being opened here.
"""

import pickle
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import IO, Any, NamedTuple

from shardwork.connectors.errors import FatalError, describe
from shardwork.jobs.executors.base import Executor, drain
from shardwork.jobs.executors.local.child import Assignment
from shardwork.jobs.executors.local.coordinator import LocalCoordinator
from shardwork.jobs.executors.local.process import ChildProcess
from shardwork.jobs.executors.machine import this_machine
from shardwork.jobs.executors.sizing import Node, Pool, count_preprocessors
from shardwork.jobs.messages import Outcomes, RunContext, Shard, UnitOutcome, WorkItem
from shardwork.jobs.monitoring.logs import Terminal

_FAILED_STARTS_TO_STOP = 6


class _Pickled(NamedTuple):
    """A unit's work item, shard or outcome."""

    unit: str
    data: bytes


class LocalExecutor(Executor):
    """Runs workers as child processes of the driver."""

    def __init__(self, terminal: Terminal) -> None:
        self._terminal = terminal

    def nodes(self) -> list[Node]:
        return [this_machine()]

    def run(self, context: RunContext, work_items: Iterable[WorkItem], pool: Pool) -> Outcomes:
        profile = context.backend.profile
        coordinator = LocalCoordinator(context.quota)
        done = SimpleQueue[_Pickled | BaseException | int]()
        with ExitStack() as stack:
            stack.enter_context(closing(coordinator))
            log = stack.enter_context(self._terminal.appending())

            def start(
                count: int, assignment: Assignment, emit: Callable[[_Pickled], None]
            ) -> _Stage:
                stage = _Stage(assignment, coordinator, log, emit, done.put)
                stack.enter_context(closing(stage)).start(count)
                return stage

            worker = Assignment(context, pool.threads, profile.concurrent_shards)
            first = start(pool.initial_workers, worker, done.put)
            if preprocessors := count_preprocessors(profile, pool, self.nodes()):
                preprocessor = Assignment(context, only_preprocesses=True)
                first = start(preprocessors, preprocessor, first.put)
            # Each worker has the next unit waiting for it.
            capacity = pool.initial_workers * (profile.concurrent_shards + 1) + preprocessors
            feeder = stack.enter_context(closing(_Feeder(work_items, capacity, first, done.put)))
            yield from drain(self._outcomes(done, feeder, coordinator), coordinator.started_units)

    def _outcomes(
        self,
        done: "SimpleQueue[_Pickled | BaseException | int]",
        feeder: "_Feeder",
        coordinator: LocalCoordinator,
    ) -> Outcomes:
        """Yield outcomes until there are as many as the feeder says it has sent."""
        count = 0
        total = None
        while count != total:
            event = done.get()
            if isinstance(event, BaseException):
                raise event
            if isinstance(event, int):
                total = event
                continue
            count += 1
            coordinator.forget(event.unit)
            self.starved = feeder.starved
            feeder.release()
            yield pickle.loads(event.data)
        if feeder.error:
            raise feeder.error


@contextmanager
def one_worker(context: RunContext) -> Iterator[Callable[[Shard], UnitOutcome]]:
    """A worker for shards that the driver has made, as a function."""
    done = SimpleQueue[_Pickled | BaseException]()

    def run(shard: Shard) -> UnitOutcome:
        stage.put(_Pickled(shard.work.unit, pickle.dumps(shard, pickle.HIGHEST_PROTOCOL)))
        if isinstance(event := done.get(), BaseException):
            raise event
        outcome: UnitOutcome = pickle.loads(event.data)
        return outcome

    with (
        closing(LocalCoordinator(context.quota)) as coordinator,
        Terminal().appending() as log,
        closing(_Stage(Assignment(context), coordinator, log, done.put, done.put)) as stage,
    ):
        stage.start(1)
        yield run


class _Stage:
    """Some processes with one assignment, and the queue of units that they share."""

    def __init__(
        self,
        assignment: Assignment,
        coordinator: LocalCoordinator,
        log: IO[Any],
        emit: Callable[[_Pickled], None],
        fail: Callable[[BaseException], None],
    ) -> None:
        self._assignment = assignment
        self._coordinator = coordinator
        self._log = log
        self._emit = emit
        self._fail = fail
        self._queue = deque[_Pickled]()
        self._interrupted: dict[str, deque[_Pickled]] = defaultdict(deque)
        """By worker: the units that it died with. They come first in its fresh process."""
        self._processes: dict[str, ChildProcess] = {}
        self._closed = False
        self._changed = threading.Condition()

    def start(self, count: int) -> None:
        for number in range(count):
            threading.Thread(target=self._supervise, args=(str(number + 1),), daemon=True).start()

    def put(self, unit: _Pickled, worker: str | None = None) -> None:
        with self._changed:
            (self._interrupted[worker] if worker else self._queue).append(unit)
            self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        for process in self._processes.values():
            process.kill()
        for process in self._processes.values():
            process.wait()

    def _supervise(self, name: str) -> None:
        """Keep one process running, and answer its calls to the coordinator."""
        failed_starts = 0
        try:
            while process := self._spawn(name):
                has_started = self._serve(process, name)
                status = process.wait()
                failed_starts = 0 if has_started else failed_starts + 1
                if failed_starts == _FAILED_STARTS_TO_STOP:
                    raise FatalError(
                        f"A worker process ended {failed_starts} times before it had started, "
                        f"last with status {status}. Its output is in {self._log.name}."
                    )
        except OSError as error:
            self._fail(FatalError(f"A worker process cannot be started. {describe(error)}"))
        except BaseException as error:
            self._fail(error)

    def _spawn(self, name: str) -> ChildProcess | None:
        with self._changed:
            if self._closed:
                return None
            assignment = self._assignment
            process = ChildProcess(1 + assignment.concurrency, assignment.threads, self._log)
            self._processes[name] = process
            return process

    def _serve(self, process: ChildProcess, name: str) -> bool:
        """Returns when the process has ended: whether it had accepted its assignment."""
        calls, *unit_connections = process.connections
        for connection in unit_connections:
            threading.Thread(target=self._feed, args=(connection, name), daemon=True).start()
        has_started = False
        with calls, suppress(EOFError, OSError):
            calls.send((self._assignment, name))
            has_started = calls.recv()
            while True:
                method, arguments = calls.recv()
                calls.send(getattr(self._coordinator, method)(*arguments))
        return has_started

    def _feed(self, connection: Connection, name: str) -> None:
        """Once the process is ready, give it one unit after another until it dies."""
        unit = None
        with connection, suppress(EOFError, OSError):
            connection.recv_bytes()
            while unit := self._take(name):
                connection.send_bytes(unit.data)
                self._emit(_Pickled(unit.unit, connection.recv_bytes()))
        try:
            if unit:
                self._coordinator.died_with(unit.unit)
                self.put(unit, name)
        except FatalError as error:
            self._fail(error)

    def _take(self, name: str) -> _Pickled | None:
        with self._changed:
            own = self._interrupted[name]
            self._changed.wait_for(lambda: self._closed or own or self._queue)
            return None if self._closed else (own or self._queue).popleft()


class _Feeder:
    """A thread that takes work items, which it may have to wait for, a few ahead of the workers."""

    def __init__(
        self,
        work_items: Iterable[WorkItem],
        capacity: int,
        stage: _Stage,
        ended: Callable[[int], None],
    ) -> None:
        self.error: BaseException | None = None
        """What ended `work_items` early."""
        self._capacity = threading.Semaphore(capacity)
        self._closed = False
        self._began = time.monotonic()
        self._starved_seconds = 0.0
        threading.Thread(target=self._fill, args=(work_items, stage, ended), daemon=True).start()

    @property
    def starved(self) -> float:
        return self._starved_seconds / (time.monotonic() - self._began)

    def release(self) -> None:
        """Make room for one more."""
        self._capacity.release()

    def close(self) -> None:
        self._closed = True
        self.release()

    def _fill(
        self, work_items: Iterable[WorkItem], stage: _Stage, ended: Callable[[int], None]
    ) -> None:
        count = 0
        try:
            remaining = iter(work_items)
            while self._capacity.acquire() and not self._closed:
                began = time.monotonic()
                work = next(remaining, None)
                self._starved_seconds += time.monotonic() - began
                if work is None:
                    break
                stage.put(_Pickled(work.unit, pickle.dumps(work, pickle.HIGHEST_PROTOCOL)))
                count += 1
        except BaseException as error:
            self.error = error
        ended(count)
