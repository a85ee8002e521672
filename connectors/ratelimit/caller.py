"""One attempt at a call: within the rate limit and the time limit, with its outcome recorded."""

import asyncio
from collections.abc import Callable
from typing import TypeVar

from shardwork.connectors.blame import needs_control
from shardwork.connectors.endpoints.calls import Call, CallError, EndpointClient, Exchange
from shardwork.connectors.errors import FatalError
from shardwork.connectors.ratelimit.coordinator import StopRequest
from shardwork.connectors.ratelimit.history import CallHistory, Failure
from shardwork.connectors.ratelimit.limiter import Permit, RateLimiter

T = TypeVar("T")


class Caller:
    """A worker's way to the endpoint. Rows and controls both go through it."""

    def __init__(
        self, client: EndpointClient, limiter: RateLimiter, timeout: float, outage_timeout: float
    ) -> None:
        self.limiter = limiter
        self.history = CallHistory()
        self.outage_timeout = outage_timeout
        self._client = client
        self._timeout = timeout
        self._clock = asyncio.get_running_loop().time
        self._has_throttled_row = False

    @property
    def seconds_failing(self) -> float:
        # Under a very low quota, other workers may be getting all of it.
        return self._clock() - max(self.history.failing_since, self.limiter.last_success)

    @property
    def is_overdue(self) -> bool:
        return self.seconds_failing > self.outage_timeout

    def discount_throttles(self) -> None:
        """Take a row's throttles as its own, and not the rate's, until one hits a good row."""
        if not self.history.has_reached_quota:
            self._has_throttled_row = True
            self.limiter.restore_rate()

    async def attempt(
        self,
        exchange: Exchange[T],
        sent: Callable[[], None] = lambda: None,
        *,
        measured: bool = False,
        urgent: bool = False,
        expects_throttle: bool = False,
    ) -> T | Failure:
        """Return the parsed reply, or the failure. Raises FatalError if the run has stopped."""
        permit = await self.limiter.acquire(measured=measured, urgent=urgent)
        try:
            sent()
            answer = exchange.read(await self._send_with_timeout(exchange.call))
        except CallError as error:
            rested = permit.sent_at - self.limiter.last_success
            failure = Failure(error, permit.number, self._clock(), rested)
            is_throttled = error.fault == "throttled"
            if needs_control(error.fault) and not (is_throttled and expects_throttle):
                self.history.record_failure(failure)
            is_discounted = self._has_throttled_row and not self.history.has_reached_quota
            self._obey(error, permit, alone=is_throttled and (expects_throttle or is_discounted))
            return failure
        except FatalError as error:
            self.limiter.halt(StopRequest(str(error)))
            raise
        else:
            self.limiter.record_success(permit)
            self.limiter.set_min_interval(0)
            self.history.record_success(exchange, permit.sent_at)
            return answer
        finally:
            self.limiter.release()

    async def _send_with_timeout(self, call: Call) -> bytes:
        try:
            async with asyncio.timeout(self._timeout):
                return await self._client.send(call)
        except TimeoutError:
            message = f"No reply within limits.row_timeout ({self._timeout:g} s)."
            raise CallError("timeout", message) from None

    def _obey(self, error: CallError, permit: Permit, *, alone: bool) -> None:
        """Slow or pause the cluster, as the endpoint asks. With `alone`, only this call waits."""
        if error.overloaded:
            self.limiter.record_throttle(permit._replace(decreases=None) if alone else permit)
        if 0 < error.retry_after <= self.outage_timeout and not alone:
            self.limiter.pause(error.retry_after)
