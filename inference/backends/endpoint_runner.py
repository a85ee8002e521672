"""The runner that calls an endpoint. All the shards in one worker share its event loop."""

import asyncio
import threading
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator, Sequence
from concurrent.futures import wait
from contextlib import suppress
from typing import Any, TypeVar

from shardwork.connectors.endpoints.calls import EndpointClient
from shardwork.connectors.errors import RowError
from shardwork.connectors.ratelimit.controls import ControlCall
from shardwork.connectors.ratelimit.coordinator import StopRequest, Usage
from shardwork.connectors.ratelimit.limiter import RateLimiter
from shardwork.connectors.ratelimit.retrying_client import RetryingClient
from shardwork.inference.backends.base import (
    Answered,
    CrashGuard,
    Failed,
    Items,
    RowOutcome,
    Runner,
    RunStopping,
    SavePoint,
    WorkerEnv,
)
from shardwork.inference.endpoints.batcher import Outcome, RequestBatcher, exchange
from shardwork.inference.endpoints.requests import RequestEncoder, RowRequest

T = TypeVar("T")

_SAVE_SECONDS = 1.5


class EndpointRunner(Runner):
    """Sends shards' requests. Several threads may call `run`, to keep calls in flight."""

    def __init__(
        self,
        encoder: RequestEncoder,
        connect: Callable[[], EndpointClient],
        env: WorkerEnv,
        backoff_scale: float,
    ) -> None:
        self._encoder = encoder
        self._env = env
        self._usage = Usage()
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._run_loop, name="endpoint", daemon=True).start()
        self._wait(self._start(connect, backoff_scale))

    def run(self, items: Items, guard: CrashGuard) -> Iterator[RowOutcome]:
        rows = items.rows()
        outcomes: list[Outcome] = [None] * len(rows)
        untold = dict(enumerate(rows))

        def tell() -> Iterator[RowOutcome]:
            answers = {}
            for place in list(untold):
                if isinstance(outcome := outcomes[place], RowError):
                    yield Failed(untold.pop(place), outcome)
                elif outcome is not None:
                    answers[untold.pop(place)] = outcome
            yield Answered(list(answers), list(answers.values()))

        send = self._send(items.take(rows), outcomes)
        sending = asyncio.run_coroutine_threadsafe(send, self._loop)
        try:
            interval = _SAVE_SECONDS if self._env.quota.is_metered else None
            while wait([sending], interval).not_done:
                if any(outcomes[place] is not None for place in untold):
                    yield from tell()
                    yield SavePoint()
            stop = sending.result()
        finally:
            sending.cancel()
        yield from tell()
        if stop:
            raise RunStopping(stop.message)

    @property
    def usage(self) -> Usage:
        return self._usage

    def close(self) -> None:
        self._wait(self._cancel_all())
        self._loop.call_soon_threadsafe(self._loop.stop)

    async def _start(self, connect: Callable[[], EndpointClient], backoff_scale: float) -> None:
        env = self._env
        self._client = connect()
        self._limiter = RateLimiter(env.rate_link, env.quota)
        retrying = RetryingClient(
            self._client,
            self._limiter,
            env.row_timeout,
            env.outage_timeout,
            self._find_controls,
            backoff_scale,
        )
        self._batcher = RequestBatcher(self._encoder, retrying, self._limiter, self._client.secrets)

    async def _send(
        self, requests: Sequence[RowRequest], outcomes: list[Outcome]
    ) -> StopRequest | None:
        await self._batcher.send_all(requests, outcomes)
        self._usage = await self._limiter.report()
        # The worker may be ended as soon as its last shard has.
        if self._limiter.stop or not self._limiter.busy:
            await self._limiter.record_spending()
        return self._limiter.stop

    async def _find_controls(self) -> AsyncIterator[ControlCall]:
        controls = self._control_calls()
        while control := await asyncio.to_thread(next, controls, None):
            yield control

    def _control_calls(self) -> Iterator[ControlCall]:
        """The first request of each control row. Making one reads and encodes the row."""
        for row in self._env.find_controls():
            (request,) = row.items
            with suppress(RowError):
                chunk = next(iter(self._encoder.all_chunks(request)))
                call = exchange(self._encoder, [(request, chunk)], self._client.secrets)
                yield ControlCall(call, row.is_known_good)

    async def _cancel_all(self) -> None:
        others = asyncio.all_tasks() - {asyncio.current_task()}
        for task in others:
            task.cancel()
        await asyncio.gather(*others, self._client.close(), return_exceptions=True)

    def _run_loop(self) -> None:
        self._loop.run_forever()
        self._loop.close()

    def _wait(self, coroutine: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()
