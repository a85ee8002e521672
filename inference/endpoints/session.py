"""One worker's calls to an endpoint. The rows of all its units share one event loop."""

import asyncio
import threading
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, NamedTuple, TypeVar

from shardwork.connectors.endpoints.calls import Client
from shardwork.connectors.ratelimit.coordinator import Usage
from shardwork.connectors.ratelimit.limiter import Link, RateLimiter
from shardwork.connectors.ratelimit.retrying_client import Exchange, RetryingClient
from shardwork.inference.endpoints.batcher import Outcome, RequestBatcher, exchange
from shardwork.inference.endpoints.requests import RequestEncoder, RowRequest

T = TypeVar("T")


class Answered(NamedTuple):
    outcomes: list[Outcome]
    stop: str | None
    usage: Usage


class Session:
    """`answer` may be called from several threads, so calls stay in flight between units."""

    def __init__(
        self,
        task: RequestEncoder,
        connect: Callable[[], Client],
        link: Link,
        timeout: float,
        outage_timeout: float,
        find_good: Callable[[], RowRequest | None],
        lands_all: bool,
    ) -> None:
        """`find_good` gives a row that has succeeded elsewhere, if there is one."""
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._run_loop, name="endpoint", daemon=True).start()

        async def good() -> Exchange[object] | None:
            upload = await asyncio.to_thread(find_good)
            if not (upload and upload.chunks):
                return None
            return exchange(task, [(upload, upload.chunks[0])], self._client.secrets)

        async def start() -> tuple[Client, RateLimiter, RequestBatcher]:
            client, limiter = connect(), RateLimiter(link)
            caller = RetryingClient(client, limiter, timeout, outage_timeout, good, lands_all)
            return client, limiter, RequestBatcher(task, caller, limiter, client.secrets)

        self._client, self._limiter, self._asking = self._wait(start())

    def answer(self, uploads: Sequence[RowRequest]) -> Answered:
        async def answered() -> Answered:
            outcomes = await self._asking.all(uploads)
            usage, stop = await self._limiter.report(), self._limiter.stop
            return Answered(outcomes, stop.message if stop else None, usage)

        return self._wait(answered())

    def close(self) -> None:
        async def end() -> None:
            others = asyncio.all_tasks() - {asyncio.current_task()}
            for task in others:
                task.cancel()
            await asyncio.gather(*others, self._client.close(), return_exceptions=True)

        self._wait(end())
        self._loop.call_soon_threadsafe(self._loop.stop)

    def _run_loop(self) -> None:
        self._loop.run_forever()
        self._loop.close()

    def _wait(self, work: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()
