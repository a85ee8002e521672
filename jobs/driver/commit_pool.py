"""Commits parts to a bucket concurrently, since each takes two requests."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Self

from shardwork.connectors.threads import IN_FLIGHT


class CommitPool:
    """A bounded pool of threads. Leaving it waits for them, unless the run is being interrupted."""

    def __init__(self, *, concurrent: bool) -> None:
        self._threads = ThreadPoolExecutor(IN_FLIGHT) if concurrent else None
        self._submitted: deque[Future[None]] = deque()
        self._capacity = threading.Semaphore(IN_FLIGHT)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if self._threads:
            self._threads.shutdown(wait=not isinstance(error, KeyboardInterrupt))
        while self._submitted and not error:
            self._submitted.popleft().result()

    def submit(self, commit: Callable[[], None]) -> None:
        """Start a commit. Raises the error of an earlier one."""
        if not self._threads:
            commit()
            return
        while self._submitted and self._submitted[0].done():
            self._submitted.popleft().result()
        self._capacity.acquire()
        future = self._threads.submit(commit)
        self._submitted.append(future)
        future.add_done_callback(lambda _: self._capacity.release())
