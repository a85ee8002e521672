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
from shardwork.connectors.endpoints.calls import AccessError, CallError, EndpointClient, Exchange
from shardwork.connectors.errors import FatalError
from shardwork.connectors.ratelimit.caller import Caller
from shardwork.connectors.ratelimit.controls import ControlCall, Controls
from shardwork.connectors.ratelimit.coordinator import StopRequest
from shardwork.connectors.ratelimit.history import Failure
from shardwork.connectors.ratelimit.limiter import RateLimiter
from shardwork.connectors.retry import backoff

T = TypeVar("T")

# A gateway may refuse everything during a deployment, but a wrong key is not worth a longer wait.
_NO_ACCESS_SECONDS = 10
# Quotas are mostly by the minute.
_FULL_REST_SECONDS = 61
_SHORT_REST_SECONDS = 5
_SECONDS_BETWEEN_WARNINGS = 15

_log = logging.getLogger(__name__)


class RetryingClient:
    """An endpoint's client, with rate limiting, retries and outage detection."""

    def __init__(
        self,
        client: EndpointClient,
        limiter: RateLimiter,
        timeout: float,
        outage_timeout: float,
        find_controls: Callable[[], AsyncIterator[ControlCall]],
        backoff_scale: float = 1,
    ) -> None:
        self._caller = Caller(client, limiter, timeout, outage_timeout)
        self._controls = Controls(self._caller, find_controls)
        self._history = self._caller.history
        self._limiter = limiter
        self._backoff_scale = backoff_scale
        self._clock = asyncio.get_running_loop().time
        self._warned_at = -math.inf

    async def send(self, exchange: Exchange[T], sent: Callable[[], None] = lambda: None) -> T:
        """Send a call until it is answered, and return the parsed reply.

        `sent` is called as it first goes out. Raises CallError if its row is to blame or its batch
        must be split, and FatalError if the run has stopped.
        """
        # A call that fails repeatedly is no evidence about the rate.
        outcome = await self._caller.attempt(exchange, sent, measured=True)
        repeats = Counter[Fault]()
        faults: list[Fault] = []
        while isinstance(outcome, Failure):
            failure = outcome
            faults.append(failure.error.fault)
            if await self._weigh(exchange, failure, repeats, len(faults)) == "rest":
                outcome = await self._attempt_until_rested(exchange, failure)
                continue
            await self._limiter.sleep(failure.at + self._wait_asked(failure.error) - self._clock())
            # Until a throttle has hit a good row, it is not known that the rate had to drop.
            urgent = faults[-1] == "throttled" and not self._history.has_reached_quota
            outcome = await self._caller.attempt(
                exchange, urgent=urgent and not self._history.is_failing
            )
        for fault in faults:
            self._history.record_chance(fault)
        return outcome

    async def _weigh(
        self, exchange: Exchange[object], failure: Failure, repeats: Counter[Fault], attempts: int
    ) -> blame.Verdict:
        """Gather the evidence on a failure, and act on the verdict. Returns to try again."""
        error, fault = failure.error, failure.error.fault
        if fault == "timeout":
            self._warn(error, exchange)
        # Most faults pass at the first retry, which is cheaper than a control.
        asks_too_much = error.retry_after > self._caller.outage_timeout
        counts = attempts > 1 or error.is_verdict or fault == "timeout" or asks_too_much
        if not self._history.is_failing:
            if not error.is_verdict:
                await self._limiter.sleep(backoff(attempts, self._backoff_scale))
            elif exchange.rows > 1:
                raise error  # Its halves are each other's controls.
            if not counts:
                return "retry"

        control = await self._control(failure)
        if asks_too_much and control != "passed":
            self._halt(
                f"The endpoint asks for a wait of {error.retry_after:g} s, which is longer than "
                f"limits.outage_timeout. {error}"
            )
        if counts:
            repeats[fault] += 1
            if fault == "throttled" and control == "passed":
                self._caller.discount_throttles()
        evidence = Evidence(
            fault,
            repeats[fault],
            control,
            has_success=self._limiter.has_success,
            fail_fast=self._limiter.fail_fast,
            is_overdue=self._is_overdue(error),
            has_failure_near=self._history.has_failure_near(failure),
            is_flaky=self._history.is_flaky(fault),
            is_rested=failure.rested >= self._rest_needed(exchange, error),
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

    async def _control(self, failure: Failure) -> Control:
        if not blame.needs_control(failure.error.fault):
            return "none"
        # A control would only take from the rows what little of a spent quota comes back.
        is_spent = (
            failure.error.fault == "throttled"
            and self._limiter.is_slowed
            and self._caller.seconds_failing < _FULL_REST_SECONDS * self._backoff_scale
        )
        return await self._controls.after(failure, may_send=not is_spent)

    def _wait_asked(self, error: CallError) -> float:
        """A wait that is too long to keep says nothing, while other rows get through."""
        return error.retry_after if error.retry_after <= self._caller.outage_timeout else 0

    def _patience(self, error: CallError) -> float:
        """For how many seconds to wait for the endpoint."""
        if isinstance(error, AccessError):
            return min(_NO_ACCESS_SECONDS * self._backoff_scale, self._caller.outage_timeout)
        return self._caller.outage_timeout

    def _is_overdue(self, error: CallError) -> bool:
        # A row's own 404 during an outage of another kind must not shorten the wait.
        seconds = min(self._caller.seconds_failing, self._clock() - self._history.other_fault_at)
        return self._caller.is_overdue or seconds > self._patience(error)

    def _rest_needed(self, exchange: Exchange[object], error: CallError) -> float:
        """After how many seconds with no success the quota has room for this call."""
        known_good = self._history.known_good
        control_bytes = len(known_good[0].call.body) if known_good else 0
        is_longer = len(exchange.call.body) > 1.1 * control_bytes + 100
        may_be_quota = is_longer or self._history.has_reached_quota
        seconds = _FULL_REST_SECONDS if may_be_quota else _SHORT_REST_SECONDS
        return max(seconds * self._backoff_scale, self._wait_asked(error))

    async def _attempt_until_rested(self, exchange: Exchange[T], failure: Failure) -> T | Failure:
        """Retry a call that alone is throttled, until the quota has rested before an attempt.

        Nothing is paused for it. The rest comes when the other rows of the open units are done.
        """
        for attempts in itertools.count(1):
            rested_at = self._limiter.last_success + self._rest_needed(exchange, failure.error)
            wait = min(attempts * backoff(attempts, self._backoff_scale), rested_at - self._clock())
            await self._limiter.sleep(max(wait, self._wait_asked(failure.error), 0.01))
            outcome = await self._caller.attempt(exchange, expects_throttle=True)
            if not isinstance(outcome, Failure) or outcome.error.fault != "throttled":
                break
            failure = outcome
            if failure.rested >= self._rest_needed(exchange, failure.error):
                break
        return outcome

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
        if self._caller.seconds_failing > 2 and now - self._warned_at > _SECONDS_BETWEEN_WARNINGS:
            self._warned_at = now
            message = "Waiting up to %g s for the endpoint to answer a row. The request was %s. %s"
            _log.warning(message, self._patience(error), exchange, error)

    def _stop(self, error: CallError, exchange: Exchange[object], evidence: Evidence) -> NoReturn:
        detail = f"The request was {exchange}. {error}"
        if isinstance(error, AccessError):
            message = f"{error.diagnosis} {error}"
        elif evidence.is_overdue:
            message = f"The endpoint kept failing for {self._caller.outage_timeout:g} s. {detail}"
        else:
            message = blame.no_success_message(detail)
        self._halt(message)

    def _halt(self, message: str) -> NoReturn:
        # Only in a long outage are the calls in flight not worth waiting for.
        self._limiter.halt(StopRequest(message, cancel_in_flight=self._caller.is_overdue))
        raise FatalError(message)
