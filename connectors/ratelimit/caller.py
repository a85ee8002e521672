"""One attempt at a call: within the rate limit and the time limit, with its outcome recorded."""

import asyncio
from collections.abc import Callable
from typing import TypeVar

from shardwork.connectors.blame import needs_control
from shardwork.connectors.endpoints.calls import (
    Call,
    CallError,
    EndpointClient,
    EndpointReply,
    Exchange,
    NoCredit,
    Tokens,
)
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
        permit = await self.limiter.acquire(exchange.demand, measured=measured, urgent=urgent)
        outcome: Tokens | BaseException | None = asyncio.CancelledError()
        try:
            sent()
            reply = await self._send_with_timeout(exchange.call)
            answer = exchange.read(reply.body)
        except NoCredit as error:
            outcome = error
            message = f"{error.diagnosis} {error}"
            self.limiter.halt(StopRequest(message, cancel_in_flight=False))
            raise FatalError(message) from None
        except CallError as error:
            outcome = error
            if error.overloaded:
                wait = self.limiter.follow_headers(error.quota, exchange.demand, was_refused=True)
                error.retry_after = error.retry_after or wait
            rested = permit.sent_at - self.limiter.last_success
            failure = Failure(error, permit.number, self._clock(), rested)
            is_throttled = error.fault == "throttled"
            if needs_control(error.fault) and not (is_throttled and expects_throttle):
                self.history.record_failure(failure)
            is_discounted = self._has_throttled_row and not self.history.has_reached_quota
            self._obey(error, permit, alone=is_throttled and (expects_throttle or is_discounted))
            return failure
        except FatalError as error:
            outcome = error
            self.limiter.halt(StopRequest(str(error)))
            raise
        else:
            self.limiter.record_success(permit)
            self.limiter.set_min_interval(0)
            outcome, may_repeat = exchange.receipt(answer)
            self.history.record_success(exchange if may_repeat else None, permit.sent_at)
            wait = self.limiter.follow_headers(reply.quota, exchange.demand, was_refused=False)
            if 0 < wait <= self.outage_timeout:
                self.limiter.pause(wait)
            return answer
        finally:
            self.limiter.release(permit, outcome)

    async def _send_with_timeout(self, call: Call) -> EndpointReply:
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
