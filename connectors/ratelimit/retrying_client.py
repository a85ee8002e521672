"""A client that retries calls. It gathers the evidence on each fault, and `judge` decides."""

import asyncio
import itertools
import logging
import math
import random
from collections import Counter
from collections.abc import AsyncIterator, Callable
from typing import NoReturn, TypeVar

from shardwork.connectors import blame
from shardwork.connectors.blame import Control, Evidence, Fault
from shardwork.connectors.endpoints.calls import (
    AccessError,
    Call,
    CallError,
    EndpointClient,
    Exchange,
)
from shardwork.connectors.errors import FatalError
from shardwork.connectors.ratelimit.controls import ControlCall, ControlCalls
from shardwork.connectors.ratelimit.coordinator import StopRequest
from shardwork.connectors.ratelimit.history import CallHistory, Failure
from shardwork.connectors.ratelimit.limiter import Permit, RateLimiter
from shardwork.connectors.retry import backoff

T = TypeVar("T")

_KNOWN_GOOD_CALLS_TO_TRY = 3
# A gateway may refuse everything during a deployment, but a wrong key is not worth a longer wait.
_NO_ACCESS_SECONDS = 10
# Quotas are mostly by the minute.
_FULL_REST_SECONDS = 61
_SHORT_REST_SECONDS = 5
_SECONDS_BETWEEN_WARNINGS = 15

_log = logging.getLogger(__name__)


class RetryingClient:
    """An endpoint's client, with rate limiting, retries and outage detection.

    Any call that is sent after a fault is a control for it. An extra one is sent only if there is
    no other, or if many calls in a row have failed.
    """

    def __init__(
        self,
        client: EndpointClient,
        limiter: RateLimiter,
        timeout: float,
        outage_timeout: float,
        find_controls: Callable[[], AsyncIterator[ControlCall]],
        backoff_scale: float = 1,
    ) -> None:
        self._client = client
        self._limiter = limiter
        self._timeout = timeout
        self._outage_timeout = outage_timeout
        self._backoff_scale = backoff_scale
        self._clock = asyncio.get_running_loop().time
        self._history = CallHistory()
        self._controls = ControlCalls(find_controls)
        self._probe: asyncio.Task[bool] | None = None
        self._has_throttled_row = False
        self._warned_at = -math.inf

    async def send(self, exchange: Exchange[T], sent: Callable[[], None] = lambda: None) -> T:
        """Send a call until it is answered, and return the parsed reply.

        `sent` is called as it first goes out. Raises CallError if its row is to blame or its batch
        must be split, and FatalError if the run has stopped.
        """
        # A call that fails repeatedly is no evidence about the rate.
        outcome = await self._attempt(exchange, sent, measured=True)
        repeats = Counter[Fault]()
        faults: list[Fault] = []
        while isinstance(outcome, Failure):
            failure = outcome
            faults.append(failure.error.fault)
            if await self._weigh(exchange, failure, repeats, len(faults)) == "rest":
                outcome = await self._attempt_until_rested(exchange, failure)
                continue
            await self._limiter.sleep(failure.at + failure.error.retry_after - self._clock())
            # Until a throttle has hit a good row, it is not known that the rate had to drop.
            urgent = faults[-1] == "throttled" and not self._is_quota_reached
            outcome = await self._attempt(exchange, urgent=urgent and not self._is_failing)
        for fault in faults:
            self._history.record_chance(fault)
        return outcome

    async def _weigh(
        self, exchange: Exchange[object], failure: Failure, repeats: Counter[Fault], attempts: int
    ) -> blame.Verdict:
        """Gather the evidence on a failure, and act on the verdict. Returns to try again."""
        error, fault = failure.error, failure.error.fault
        # Most faults pass at the first retry, which is cheaper than a control.
        counts = attempts > 1 or error.is_verdict or fault == "timeout"
        if not self._is_failing:
            if not error.is_verdict:
                await self._limiter.sleep(backoff(attempts, self._backoff_scale))
            elif exchange.rows > 1:
                raise error  # Its halves are each other's controls.
            if not counts:
                return "retry"

        control = await self._control(failure) if blame.needs_control(fault) else "none"
        if counts:
            repeats[fault] += 1
            if fault == "throttled" and control == "passed" and not self._is_quota_reached:
                self._has_throttled_row = True
                self._limiter.restore_rate()
        evidence = Evidence(
            fault,
            repeats[fault],
            control,
            has_success=self._limiter.has_success,
            fail_fast=self._limiter.fail_fast,
            is_overdue=self._is_overdue(error),
            has_failure_near=self._history.has_failure_near(failure),
            is_flaky=self._history.is_flaky(fault),
            is_rested=failure.rested >= self._rest_needed(exchange.call, error),
        )
        verdict = blame.judge(evidence)
        if verdict == "stop":
            self._stop(error, exchange, evidence)
        if verdict == "wait":
            repeats.clear()
            self._slow_down(error, exchange)
        elif control == "none" and blame.needs_control(fault):
            self._accept_failures()
        may_split = exchange.rows > 1 and control != "failed" and fault != "throttled"
        if verdict == "blame" or may_split:
            raise error
        return verdict

    @property
    def _is_failing(self) -> bool:
        return self._history.failures_in_a_row >= blame.FAILED_ROWS_TO_STOP

    @property
    def _is_quota_reached(self) -> bool:
        return self._history.has_hit_a_good_row("throttled")

    @property
    def _seconds_failing(self) -> float:
        # Under a very low quota, other workers may be getting all of it.
        return self._clock() - max(self._history.failing_since, self._limiter.last_success)

    def _patience(self, error: CallError) -> float:
        """For how many seconds to wait for the endpoint."""
        if isinstance(error, AccessError):
            return min(_NO_ACCESS_SECONDS * self._backoff_scale, self._outage_timeout)
        return self._outage_timeout

    def _is_overdue(self, error: CallError) -> bool:
        return self._seconds_failing > self._patience(error)

    async def _control(self, failure: Failure) -> Control:
        """Wait for a call that is sent after the failure to succeed."""
        while not self._history.has_success_after(failure):
            is_stalled = self._is_failing or self._seconds_failing > self._outage_timeout
            if self._limiter.busy and not is_stalled:
                await self._limiter.sleep(0.05)
                continue
            is_spent = failure.error.fault == "throttled" and self._limiter.is_slowed
            if is_spent and self._seconds_failing < _FULL_REST_SECONDS * self._backoff_scale:
                break  # A control would only take from the rows what little quota comes back.
            if self._is_failing:
                self._limiter.hold()
            if not self._probe or self._probe.done():
                self._probe = asyncio.create_task(self._send_controls())
            if not await asyncio.shield(self._probe):
                break
        else:
            return "passed"
        return "failed" if self._controls.has_known_good else "none"

    async def _send_controls(self) -> bool:
        """Send controls for all the calls that wait for one. Returns whether any call succeeded."""
        successes = self._history.successes
        known_good_failures = 0
        while control := await self._controls.take():
            outcome = await self._attempt(control.exchange, urgent=True)
            if not isinstance(outcome, Failure) or self._history.successes > successes:
                return True
            if control.is_known_good:
                known_good_failures += 1
                self._history.record_chance(outcome.error.fault)
            # In an outage, controls and rows take turns.
            is_outage = self._limiter.is_slowed or self._seconds_failing > self._outage_timeout
            if is_outage or known_good_failures == _KNOWN_GOOD_CALLS_TO_TRY:
                break
        # Refusals come back sooner than answers.
        await self._limiter.wait_for_first_success()
        return self._history.successes > successes

    def _rest_needed(self, call: Call, error: CallError) -> float:
        """After how many seconds with no success the quota has room for this call."""
        is_longer = len(call.body) > 1.1 * self._controls.latest_bytes + 100
        may_be_quota = is_longer or self._is_quota_reached
        seconds = _FULL_REST_SECONDS if may_be_quota else _SHORT_REST_SECONDS
        return max(seconds * self._backoff_scale, error.retry_after)

    async def _attempt_until_rested(self, exchange: Exchange[T], failure: Failure) -> T | Failure:
        """Retry a call that alone is throttled, until the quota has rested before an attempt.

        Nothing is paused for it. The rest comes when the other rows of the open units are done.
        """
        for attempts in itertools.count(1):
            rested_at = self._limiter.last_success + self._rest_needed(exchange.call, failure.error)
            wait = min(attempts * backoff(attempts, self._backoff_scale), rested_at - self._clock())
            await self._limiter.sleep(max(wait, failure.error.retry_after, 0.01))
            outcome = await self._attempt(exchange, expects_throttle=True)
            if not isinstance(outcome, Failure) or outcome.error.fault != "throttled":
                break
            failure = outcome
            if failure.rested >= self._rest_needed(exchange.call, failure.error):
                break
        return outcome

    async def _attempt(
        self,
        exchange: Exchange[T],
        sent: Callable[[], None] = lambda: None,
        *,
        measured: bool = False,
        urgent: bool = False,
        expects_throttle: bool = False,
    ) -> T | Failure:
        """Make one attempt, within the rate limit, and record its outcome."""
        permit = await self._limiter.acquire(measured=measured, urgent=urgent)
        try:
            sent()
            answer = exchange.read(await self._send_with_timeout(exchange.call))
        except CallError as error:
            rested = permit.sent_at - self._limiter.last_success
            failure = Failure(error, permit.number, self._clock(), rested)
            is_throttled = error.fault == "throttled"
            if blame.needs_control(error.fault) and not (expects_throttle and is_throttled):
                self._history.record_failure(failure)
            # Throttles that have only ever followed certain rows are no reason to slow the others.
            follows_rows = self._has_throttled_row and not self._is_quota_reached
            self._obey(error, permit, ignore=is_throttled and (expects_throttle or follows_rows))
            if error.fault == "timeout":
                self._warn(error, exchange)
            return failure
        except FatalError as error:
            self._limiter.halt(StopRequest(str(error)))
            raise
        else:
            self._limiter.record_success(permit)
            self._limiter.set_min_interval(0)
            self._history.record_success(permit.sent_at)
            self._controls.remember(exchange)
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

    def _obey(self, error: CallError, permit: Permit, *, ignore: bool) -> None:
        """Slow or pause the cluster, as the endpoint asks. With `ignore`, only this call waits."""
        if error.overloaded:
            self._limiter.record_throttle(permit._replace(decreases=None) if ignore else permit)
        if error.retry_after > self._outage_timeout:
            message = (
                f"The endpoint asks for a wait of {error.retry_after:g} s, which is longer than "
                f"limits.outage_timeout. {error}"
            )
            self._limiter.halt(StopRequest(message, cancel_in_flight=False))
        elif error.retry_after and not ignore:
            self._limiter.pause(error.retry_after)

    def _slow_down(self, error: CallError, exchange: Exchange[object]) -> None:
        """Wait for the endpoint. The longer an outage lasts, the further apart the calls are."""
        seconds = self._clock() - self._history.failing_since
        interval = min(max(seconds / 6, 0.1), 4)
        self._limiter.set_min_interval(interval * random.uniform(0.75, 1.25))
        self._controls.renew()
        self._warn(error, exchange)

    def _accept_failures(self) -> None:
        """Go on at full speed, in a job that writes its failures although no control passes."""
        self._limiter.set_min_interval(0)
        self._history.failures_in_a_row = 0
        if not self._limiter.has_success:
            self._history.failing_since = math.inf

    def _warn(self, error: CallError, exchange: Exchange[object]) -> None:
        now = self._clock()
        if self._seconds_failing > 2 and now - self._warned_at > _SECONDS_BETWEEN_WARNINGS:
            self._warned_at = now
            message = "Waiting up to %g s for the endpoint to answer a row. The request was %s. %s"
            _log.warning(message, self._patience(error), exchange, error)

    def _stop(self, error: CallError, exchange: Exchange[object], evidence: Evidence) -> NoReturn:
        detail = f"The request was {exchange}. {error}"
        if isinstance(error, AccessError):
            message = f"{error.diagnosis} {error}"
        elif evidence.is_overdue:
            message = f"The endpoint kept failing for {self._outage_timeout:g} s. {detail}"
        else:
            message = blame.no_success_message(detail)
        # Only in a long outage are the calls in flight not worth waiting for.
        is_hopeless = self._seconds_failing > self._outage_timeout
        self._limiter.halt(StopRequest(message, cancel_in_flight=is_hopeless))
        raise FatalError(message)
