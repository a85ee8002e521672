"""Puts the rows of concurrent requests into shared batches, for the model's one thread."""

import asyncio
import os
import time
from collections import deque
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from shardwork.connectors import heartbeat
from shardwork.connectors.errors import RowError
from shardwork.inference.models.devices import gpu_is_broken
from shardwork.inference.serving.requests import ParsedRequest
from shardwork.inference.serving.service import Ready, Result, Service

# Waiting for more rows takes a share of the last batch's seconds, counted up to these.
_LONGEST_BATCH = 3


class Batcher:
    """Made and used on one event loop."""

    def __init__(self, service: Service, model_thread: ThreadPoolExecutor, timeout: float) -> None:
        self._service, self._model_thread, self._timeout = service, model_thread, timeout
        self._size = service.model.batch_size
        self._decoders = ThreadPoolExecutor(min(os.cpu_count() or 1, 8))
        # A decoded row is many times its file, so only the next batches are decoded.
        self._decoded = asyncio.Semaphore(min(2 * self._size, 256))
        self._queue: deque[tuple[Ready, asyncio.Future[Result]]] = deque()
        self._arrived = asyncio.Event()
        self._progress: float | None = None
        self._broken = False
        self._decoding = 0
        self._expected = 1
        """The rows that were under way last time, since their clients are likely to send more."""
        self._runner = asyncio.create_task(self._keep_running())

    @property
    def fault(self) -> str | None:
        """Why this process can answer no more."""
        if self._progress is not None and time.monotonic() - self._progress > self._timeout:
            return f"The model has made no progress for limits.row_timeout ({self._timeout:g} s)."
        if self._runner.done():
            return f"The model's thread has ended. {self._runner.exception()!r}"
        return "The GPU has become unusable." if self._broken else None

    async def answer(
        self, asked: ParsedRequest, gone: Callable[[], Awaitable[bool]]
    ) -> list[Result] | None:
        """None if the client has `gone` before its last rows had their turn."""
        loop = asyncio.get_running_loop()
        results: list[Result] = []
        for start in range(0, len(asked.items), self._size):
            async with self._decoded:
                if await gone():
                    return None
                rows = await self._prepare(asked, start)
                futures = [loop.create_future() for _ in rows]
                for row, future in zip(rows, futures, strict=True):
                    if isinstance(row, Ready):
                        self._queue.append((row, future))
                    else:
                        future.set_result(row)
                results += await asyncio.gather(*futures)
        return results

    async def _prepare(self, asked: ParsedRequest, start: int) -> list[Ready | RowError]:
        self._decoding += 1
        try:
            loop = asyncio.get_running_loop()
            return await loop.run_in_executor(self._decoders, self._service.prepare, asked, start)
        finally:
            self._decoding -= 1
            self._arrived.set()

    async def _keep_running(self) -> None:
        loop, spent = asyncio.get_running_loop(), 0.0
        while True:
            await self._until(lambda: bool(self._queue))
            # A small batch takes nearly as long as a full one, so rows on their way are waited for.
            await self._until(
                lambda: len(self._queue) + self._decoding >= self._expected, spent / 20
            )
            await self._until(
                lambda: len(self._queue) >= self._size or not self._decoding, spent / 3
            )
            batch = [self._queue.popleft() for _ in range(min(len(self._queue), self._size))]
            began, rows = loop.time(), [row for row, _ in batch]
            results = await loop.run_in_executor(self._model_thread, self._run, rows)
            for (_, future), result in zip(batch, results, strict=True):
                if not future.done():
                    future.set_result(result)
            self._expected = min(len(batch) + len(self._queue) + self._decoding, self._size)
            spent = min(loop.time() - began, _LONGEST_BATCH)

    async def _until(self, holds: Callable[[], bool], seconds: float | None = None) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while not holds():
                    self._arrived.clear()
                    await self._arrived.wait()

    def _run(self, rows: list[Ready]) -> list[Result]:
        heartbeat.listener.set(self._beat)
        self._beat()
        results = self._service.run(rows)
        self._progress = None
        self._broken = not all(isinstance(one, bytes) for one in results) and gpu_is_broken()
        return results

    def _beat(self) -> None:
        self._progress = time.monotonic()
