"""A client that retries calls, and distinguishes a bad request from an outage of the endpoint."""

import asyncio
import logging
import math
import random
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

from shardwork.connectors.endpoints.calls import Call, CallError, EndpointClient
from shardwork.connectors.errors import FatalError
from shardwork.connectors.ratelimit.coordinator import StopRequest
from shardwork.connectors.ratelimit.limiter import Permit, RateLimiter
from shardwork.connectors.retry import backoff

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)

# How many failures may count against a call of one row, and against a batch before it is split.
_MAX_FAILURES = {"unavailable": 10, "model_error": 3, "timeout": 2}
_MAX_BATCH_FAILURES = 2
# Lengths of a failure streak. A refusal adds one to the streak, and any other error three.
_OUTAGE_STREAK = 20
_SUSPICIOUS_STREAK = 4
_SECONDS_BETWEEN_WARNINGS = 15

_log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Exchange(Generic[T_co]):
    """A call, with the parser of its reply."""

    call: Call
    read: Callable[[bytes], T_co]
    """Parses the reply, or raises CallError."""
    rows: int = 1


class RetryingClient:
    """An endpoint's client, with rate limiting, retries and outage detection.

    An error counts against a call only while other calls succeed. When there are no other calls,
    it probes the endpoint with a call that has succeeded before.
    """

    def __init__(
        self,
        client: EndpointClient,
        limiter: RateLimiter,
        timeout: float,
        outage_timeout: float,
        find_good: Callable[[], Awaitable[Exchange[object] | None]],
        accepts_all_failures: bool = False,
        delay: Callable[[int], float] = backoff,
    ) -> None:
        """Wrap `client`.

        `find_good` returns a call that has succeeded elsewhere, if one has. `accepts_all_failures`
        is set when the job accepts any failure rate. `delay` maps failures to a backoff.
        """
        self._client = client
        self._limiter = limiter
        self._timeout = timeout
        self._outage_timeout = outage_timeout
        self._find_good = find_good
        self._accepts_all_failures = accepts_all_failures
        self._delay = delay
        self._clock = asyncio.get_running_loop().time

        self._known_good: Exchange[object] | None = None
        self._probe_task: asyncio.Task[bool] | None = None
        # The kinds of error after which some call has succeeded on a retry.
        self._transient_kinds: set[str] = set()
        self._streak = 0
        self._streak_began_at = -math.inf
        self._suspicious_streak_at = -math.inf
        self._failed_at = -math.inf
        self._probe_failed_at = -math.inf
        self._success_sent_at = -math.inf
        self._warned_at = -math.inf

    async def send(self, exchange: Exchange[T], sent: Callable[[], None] = lambda: None) -> T:
        """Send a call until it is answered, and return the parsed reply.

        `sent` is called at each attempt. Raises CallError if the call itself is the cause, and
        FatalError if the run has stopped.
        """
        attempts = 0
        counted_failures = 0
        kinds_seen: set[str] = set()
        while True:
            try:
                answer = await self._send(exchange, sent, is_first=not attempts)
            except CallError as error:
                attempts += 1
                if error.kind == "throttled":
                    await asyncio.sleep(self._delay(attempts - 1))
                elif error.stop_message:
                    await self._stop_unless_others_succeed(error.stop_message)
                    raise
                elif error.is_refusal:
                    if exchange.rows > 1 and not error.is_per_row:
                        raise
                    if await self._is_refusal_final(repeated=error.kind in kinds_seen):
                        raise
                else:
                    if await self._back_off_and_attribute(error, attempts, exchange.rows):
                        counted_failures += 1
                    if counted_failures >= self._max_failures(error, exchange.rows):
                        raise
                kinds_seen.add(error.kind)
            else:
                self._transient_kinds |= kinds_seen
                return answer

    @property
    def _in_outage(self) -> bool:
        return self._streak >= _OUTAGE_STREAK

    def _max_failures(self, error: CallError, rows: int) -> int:
        if rows > 1:
            return _MAX_BATCH_FAILURES
        # Once a call has recovered from an error of this kind, a few in a row may be chance.
        if error.kind in self._transient_kinds:
            return _MAX_FAILURES["unavailable"]
        return _MAX_FAILURES[error.kind]

    async def _is_refusal_final(self, repeated: bool) -> bool:
        """Whether a refusal fails its row.

        A maintenance page refuses everything, so a call in a streak of refusals is retried once.
        """
        failed_at = self._failed_at
        streak_began_at = self._streak_began_at
        others_succeed = await self._wait_for_success(failed_at)
        suspicious = self._suspicious_streak_at >= failed_at and not repeated
        if not others_succeed and (suspicious or self._in_outage) and not await self._probe():
            self._end_streak()
            return True
        return not suspicious and self._probe_failed_at < streak_began_at

    async def _stop_unless_others_succeed(self, message: str) -> None:
        failed_at = self._failed_at
        if not await self._wait_for_success(failed_at):
            await self._probe()
        if self._success_sent_at < failed_at:
            self._limiter.halt(StopRequest(message))
            raise FatalError(message)

    async def _back_off_and_attribute(self, error: CallError, attempts: int, rows: int) -> bool:
        """Wait until the call's next attempt, and return whether the error counts against it."""
        failed_at = self._failed_at
        await asyncio.sleep(self._delay(attempts))
        needs_evidence = attempts > 1 or error.kind == "timeout"
        if not needs_evidence or await self._wait_for_success(failed_at) or await self._probe():
            return self._success_sent_at >= failed_at
        # No call is known to be good. A model error shows that the endpoint is up, and the
        # coordinator stops a job whose first rows all end with one.
        may_fail_rows = self._accepts_all_failures or not self._limiter.has_success
        if error.kind == "model_error" and may_fail_rows:
            self._end_streak()
            return True
        # The halves of a batch may turn up a good call.
        return rows > 1

    async def _wait_for_success(self, since: float) -> bool:
        """Whether a call sent after `since` succeeds. Waits while any call is in flight."""
        while self._success_sent_at < since and self._limiter.busy and not self._in_outage:
            await asyncio.sleep(0.05)
        return self._success_sent_at >= since

    async def _probe(self) -> bool:
        """Send a known good call, one for all concurrent callers. False if there is none."""
        if not self._probe_task or self._probe_task.done():
            self._probe_task = asyncio.create_task(self._send_known_good())
        return await asyncio.shield(self._probe_task)

    async def _send_known_good(self) -> bool:
        good = self._known_good or await self._find_good()
        if not good:
            return False
        self._known_good = good
        try:
            await self._send(good, lambda: None, is_first=False, urgent=True)
        except (CallError, FatalError) as error:
            self._probe_failed_at = self._clock()
            if isinstance(error, CallError):
                self._warn_or_stop(error, good.call)
        return True

    async def _send(
        self, exchange: Exchange[T], sent: Callable[[], None], is_first: bool, urgent: bool = False
    ) -> T:
        """Make one attempt, within the rate limit, and record its outcome."""
        # A call that fails repeatedly is no evidence about the rate.
        permit = await self._limiter.acquire(judged=is_first, urgent=urgent)
        try:
            sent()
            answer = exchange.read(await self._send_with_timeout(exchange.call))
        except CallError as error:
            self._record_failure(error, exchange.call, permit)
            raise
        except FatalError as error:
            self._limiter.halt(StopRequest(str(error)))
            raise
        else:
            self._record_success(exchange, permit)
            return answer
        finally:
            self._limiter.release()

    async def _send_with_timeout(self, call: Call) -> bytes:
        try:
            async with asyncio.timeout(self._timeout):
                return await self._client.send(call)
        except TimeoutError:
            message = f"No reply within limits.row_timeout ({self._timeout:g} s)."
            raise CallError("timeout", message) from None

    def _record_success(self, exchange: Exchange[object], permit: Permit) -> None:
        self._limiter.record_success(permit)
        self._success_sent_at = max(self._success_sent_at, permit.sent_at)
        # The smallest good call is the cheapest probe.
        if not self._known_good or len(exchange.call.body) < len(self._known_good.call.body):
            self._known_good = Exchange(exchange.call, exchange.read)
        if self._streak:
            self._end_streak()

    def _record_failure(self, error: CallError, call: Call, permit: Permit) -> None:
        if error.overloaded:
            self._limiter.record_throttle(permit)
        if error.retry_after > self._outage_timeout:
            message = (
                f"The endpoint asks for a wait of {error.retry_after:g} s, which is longer than "
                f"limits.outage_timeout. {error}"
            )
            self._limiter.halt(StopRequest(message))
        elif error.retry_after:
            self._limiter.pause(error.retry_after)

        self._failed_at = self._clock()
        if not self._streak:
            self._streak_began_at = self._failed_at
        self._streak += 1 if error.is_refusal else 3
        if self._streak >= _SUSPICIOUS_STREAK:
            self._suspicious_streak_at = self._failed_at
        if self._in_outage:
            # The longer an outage lasts, the further apart the calls are.
            outage_seconds = self._clock() - self._streak_began_at
            interval = min(max(outage_seconds / 6, 0.1), 4)
            self._limiter.set_min_interval(interval * random.uniform(0.75, 1.25))
        if (self._in_outage and not error.is_refusal) or error.kind == "timeout":
            self._warn_or_stop(error, call)

    def _warn_or_stop(self, error: CallError, call: Call) -> None:
        """Log that the endpoint is failing, or stop the run at the outage timeout."""
        now = self._clock()
        detail = f"The request was {call}. {error}"
        failing_since = self._streak_began_at
        if error.kind == "throttled":
            # Under a very low quota, other workers may be getting all of it.
            failing_since = max(failing_since, self._limiter.last_success)
        if now - failing_since > self._outage_timeout:
            message = f"The endpoint kept failing for {self._outage_timeout:g} s. {detail}"
            self._limiter.halt(StopRequest(message))
        elif now - failing_since > 2 and now - self._warned_at > _SECONDS_BETWEEN_WARNINGS:
            self._warned_at = now
            _log.warning("Waiting up to %g s for the endpoint. %s", self._outage_timeout, detail)

    def _end_streak(self) -> None:
        self._streak = 0
        self._limiter.set_min_interval(0)
