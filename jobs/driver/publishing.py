"""Publishes parts to a bucket side by side, since each takes two requests."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Self

from shardwork.connectors.threads import IN_FLIGHT


class Publishing:
    """Leaving it waits for what has begun, unless the run is being interrupted."""

    def __init__(self, overlap: bool) -> None:
        self._pool = ThreadPoolExecutor(IN_FLIGHT) if overlap else None
        self._begun: deque[Future[None]] = deque()
        self._room = threading.Semaphore(IN_FLIGHT)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if self._pool:
            self._pool.shutdown(wait=not isinstance(error, KeyboardInterrupt))
        while self._begun and not error:
            self._begun.popleft().result()

    def start(self, publish: Callable[[], None]) -> None:
        """Raises the error of an earlier one."""
        if not self._pool:
            return publish()
        while self._begun and self._begun[0].done():
            self._begun.popleft().result()
        self._room.acquire()
        self._begun.append(self._pool.submit(publish))
        self._begun[-1].add_done_callback(lambda _: self._room.release())
        return None
