"""Dynamic batching: the rows of concurrent requests share the model's batches."""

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
from shardwork.inference.serving.service import PreprocessedRow, ServedResult, Service

# The wait for more rows is a fraction of the last batch's duration, capped at this.
_MAX_BATCH_SECONDS = 3


class DynamicBatcher:
    """A queue in front of the model's one thread. Create and use it on one event loop."""

    def __init__(self, service: Service, model_thread: ThreadPoolExecutor, timeout: float) -> None:
        self._service = service
        self._model_thread = model_thread
        self._timeout = timeout
        self._batch_size = service.model.batch_size
        self._decoders = ThreadPoolExecutor(min(os.cpu_count() or 1, 8))
        # A decoded row is many times its file, so only the next batches are decoded.
        self._prefetch_limit = asyncio.Semaphore(min(2 * self._batch_size, 256))
        self._queue: deque[tuple[PreprocessedRow, asyncio.Future[ServedResult]]] = deque()
        self._arrived = asyncio.Event()
        self._last_heartbeat: float | None = None
        self._gpu_is_broken = False
        self._decoding = 0
        self._expected_rows = 1
        """The rows in flight at the last batch, since their clients are likely to send more."""
        self._runner = asyncio.create_task(self._keep_running())

    @property
    def fatal_error(self) -> str | None:
        """The reason why this process can no longer answer, if there is one."""
        if (
            self._last_heartbeat is not None
            and time.monotonic() - self._last_heartbeat > self._timeout
        ):
            return f"The model has made no progress for limits.row_timeout ({self._timeout:g} s)."
        if self._runner.done():
            return f"The model's thread has ended. {self._runner.exception()!r}"
        return "The GPU has become unusable." if self._gpu_is_broken else None

    async def answer(
        self, parsed: ParsedRequest, is_disconnected: Callable[[], Awaitable[bool]]
    ) -> list[ServedResult] | None:
        """Answer a request's rows. Returns None if the client disconnects before the last ones."""
        loop = asyncio.get_running_loop()
        results: list[ServedResult] = []
        for start in range(0, len(parsed.items), self._batch_size):
            async with self._prefetch_limit:
                if await is_disconnected():
                    return None
                rows = await self._preprocess(parsed, start)
                futures = [loop.create_future() for _ in rows]
                for row, future in zip(rows, futures, strict=True):
                    if isinstance(row, PreprocessedRow):
                        self._queue.append((row, future))
                    else:
                        future.set_result(row)
                results += await asyncio.gather(*futures)
        return results

    async def _preprocess(
        self, parsed: ParsedRequest, start: int
    ) -> list[PreprocessedRow | RowError]:
        self._decoding += 1
        try:
            loop = asyncio.get_running_loop()
            return await loop.run_in_executor(
                self._decoders, self._service.preprocess, parsed, start
            )
        finally:
            self._decoding -= 1
            self._arrived.set()

    async def _keep_running(self) -> None:
        loop = asyncio.get_running_loop()
        batch_seconds = 0.0
        while True:
            await self._wait_until(lambda: bool(self._queue))
            # A small batch takes nearly as long as a full one, so rows on their way are waited for.
            await self._wait_until(
                lambda: len(self._queue) + self._decoding >= self._expected_rows, batch_seconds / 20
            )
            await self._wait_until(
                lambda: len(self._queue) >= self._batch_size or not self._decoding,
                batch_seconds / 3,
            )
            batch = [self._queue.popleft() for _ in range(min(len(self._queue), self._batch_size))]
            rows = [row for row, _ in batch]
            began = loop.time()
            results = await loop.run_in_executor(self._model_thread, self._run, rows)
            for (_, future), result in zip(batch, results, strict=True):
                if not future.done():
                    future.set_result(result)
            self._expected_rows = min(
                len(batch) + len(self._queue) + self._decoding, self._batch_size
            )
            batch_seconds = min(loop.time() - began, _MAX_BATCH_SECONDS)

    async def _wait_until(
        self, condition: Callable[[], bool], timeout: float | None = None
    ) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                while not condition():
                    self._arrived.clear()
                    await self._arrived.wait()

    def _run(self, rows: list[PreprocessedRow]) -> list[ServedResult]:
        heartbeat.listener.set(self._record_heartbeat)
        self._record_heartbeat()
        results = self._service.run(rows)
        self._last_heartbeat = None
        self._gpu_is_broken = not all(isinstance(one, bytes) for one in results) and gpu_is_broken()
        return results

    def _record_heartbeat(self) -> None:
        self._last_heartbeat = time.monotonic()
