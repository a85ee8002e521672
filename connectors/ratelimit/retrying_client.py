"""Sends a call until it is answered, and tells a call at fault from an endpoint that is failing."""

import asyncio
import logging
import math
import random
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

from shardwork.connectors.endpoints.calls import Call, CallError, Client
from shardwork.connectors.errors import FatalError
from shardwork.connectors.ratelimit.coordinator import Stop
from shardwork.connectors.ratelimit.limiter import Permit, RateLimiter
from shardwork.connectors.retry import backoff

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)

_TRIES = {"unavailable": 10, "model_error": 3, "timeout": 2}
_TRIES_BEFORE_SPLITTING = 2
# A refusal counts one towards these, and any other fault three.
_STREAK_OF_AN_OUTAGE = 20
_STREAK_OF_DOUBT = 4
_WARNING_SECONDS = 15

_log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Exchange(Generic[T_co]):
    call: Call
    read: Callable[[bytes], T_co]
    """Parses the reply, or raises a Fault."""
    rows: int = 1


class RetryingClient:
    """A fault counts against a call only while other calls get through."""

    def __init__(
        self,
        client: Client,
        limiter: RateLimiter,
        timeout: float,
        outage_timeout: float,
        find_good: Callable[[], Awaitable[Exchange[object] | None]],
        lands_all: bool = False,
        delay: Callable[[int], float] = backoff,
    ) -> None:
        """`find_good` gives a call that has succeeded elsewhere, if one has."""
        self._lands_all = lands_all
        self._delay = delay
        self._client, self._limiter, self._find_good = client, limiter, find_good
        self._timeout, self._outage_timeout = timeout, outage_timeout
        self._clock = asyncio.get_running_loop().time
        self._good: Exchange[object] | None = None
        self._probe: asyncio.Task[bool] | None = None
        self._streak = 0
        self._good_sent = self._probe_failed = self._failing_since = self._warned = -math.inf
        self._faulted = self._long_streak = -math.inf
        self._flaky: set[str] = set()

    async def ask(self, exchange: Exchange[T], sent: Callable[[], None] = lambda: None) -> T:
        """Raises the Fault that is this call's own, or FatalError. `sent` is told of each try."""
        tries = strikes = 0
        kinds: set[str] = set()
        while True:
            try:
                answer = await self._send(exchange, sent, first=not tries)
            except CallError as fault:
                tries += 1
                if fault.kind == "throttled":
                    await asyncio.sleep(self._delay(tries - 1))
                elif fault.fatal:
                    await self._stop_unless_alone(fault.fatal)
                    raise
                elif fault.is_refusal:
                    if exchange.rows > 1 and not fault.of_each_row:
                        raise
                    if await self._refusal_stands(again=fault.kind in kinds):
                        raise
                else:
                    strikes += await self._counts(fault, tries, exchange.rows)
                    if strikes >= self._strikes_allowed(fault, exchange.rows):
                        raise
                kinds.add(fault.kind)
            else:
                self._flaky |= kinds
                return answer

    @property
    def _down(self) -> bool:
        return self._streak >= _STREAK_OF_AN_OUTAGE

    def _strikes_allowed(self, fault: CallError, rows: int) -> int:
        if rows > 1:
            return _TRIES_BEFORE_SPLITTING
        # Once a call has got over a fault of this kind, a few in a row may be chance.
        return _TRIES["unavailable" if fault.kind in self._flaky else fault.kind]

    async def _refusal_stands(self, again: bool) -> bool:
        """A maintenance page refuses everything, so one in a run of refusals is tried once more."""
        since, streak_began = self._faulted, self._failing_since
        witnessed = await self._watch(since)
        doubtful = self._long_streak >= since and not again
        if not witnessed and (doubtful or self._down) and not await self._try_good():
            self._recover()
            return True
        return not doubtful and self._probe_failed < streak_began

    async def _stop_unless_alone(self, message: str) -> None:
        since = self._faulted
        if not await self._watch(since):
            await self._try_good()
        if self._good_sent < since:
            self._limiter.halt(Stop(message))
            raise FatalError(message)

    async def _counts(self, fault: CallError, tries: int, rows: int) -> bool:
        """Waits for the call's next try, and says whether other calls got through meanwhile."""
        since = self._faulted
        await asyncio.sleep(self._delay(tries))
        suspect = tries > 1 or fault.kind == "timeout"
        if not suspect or await self._watch(since) or await self._try_good():
            return self._good_sent >= since
        # No call is known to be good. A batch's halves may show one. A crash says that the
        # endpoint is up, and the governor stops a job whose first rows all end so.
        if fault.kind == "model_error" and (self._lands_all or not self._limiter.has_success):
            self._recover()
            return True
        return rows > 1

    async def _watch(self, since: float) -> bool:
        """Whether a call sent since then succeeds, for as long as there are calls to wait for."""
        while self._good_sent < since and self._limiter.busy and not self._down:
            await asyncio.sleep(0.05)
        return self._good_sent >= since

    async def _try_good(self) -> bool:
        """Send a call that is known to be good, once for all who ask. False if there is none."""
        if not self._probe or self._probe.done():
            self._probe = asyncio.create_task(self._send_good())
        return await asyncio.shield(self._probe)

    async def _send_good(self) -> bool:
        if not (good := self._good or await self._find_good()):
            return False
        self._good = good
        try:
            await self._send(good, lambda: None, first=False, urgent=True)
        except (CallError, FatalError) as error:
            self._probe_failed = self._clock()
            if isinstance(error, CallError):
                self._bear(error, good.call)
        return True

    async def _send(
        self, exchange: Exchange[T], sent: Callable[[], None], first: bool, urgent: bool = False
    ) -> T:
        # A call that is refused again and again says nothing of the rate.
        ticket = await self._limiter.enter(judged=first, urgent=urgent)
        try:
            sent()
            answer = exchange.read(await self._transmit(exchange.call))
        except CallError as fault:
            self._note(fault, exchange.call, ticket)
            raise
        except FatalError as error:
            self._limiter.halt(Stop(str(error)))
            raise
        else:
            self._limiter.succeeded(ticket)
            self._good_sent = max(self._good_sent, ticket.at)
            if not self._good or len(exchange.call.body) < len(self._good.call.body):
                self._good = Exchange(exchange.call, exchange.read)
            if self._streak:
                self._recover()
            return answer
        finally:
            self._limiter.leave()

    async def _transmit(self, call: Call) -> bytes:
        try:
            async with asyncio.timeout(self._timeout):
                return await self._client.send(call)
        except TimeoutError:
            message = f"No reply within limits.row_timeout ({self._timeout:g} s)."
            raise CallError("timeout", message) from None

    def _note(self, fault: CallError, call: Call, ticket: Permit) -> None:
        if fault.crowded:
            self._limiter.throttled(ticket)
        if fault.wait > self._outage_timeout:
            message = f"The endpoint asks for a wait of {fault.wait:g} s, which is longer than"
            self._limiter.halt(Stop(f"{message} limits.outage_timeout. {fault}"))
        elif fault.wait:
            self._limiter.pause(fault.wait)
        self._faulted = self._clock()
        if not self._streak:
            self._failing_since = self._faulted
        self._streak += 1 if fault.is_refusal else 3
        if self._streak >= _STREAK_OF_DOUBT:
            self._long_streak = self._faulted
        if self._down:
            failing = self._clock() - self._failing_since
            self._limiter.space(min(max(failing / 6, 0.1), 4) * random.uniform(0.75, 1.25))
        if (self._down and not fault.is_refusal) or fault.kind == "timeout":
            self._bear(fault, call)

    def _bear(self, fault: CallError, call: Call) -> None:
        """Say that the endpoint is failing, and give up on it in the end."""
        now, about = self._clock(), f"The request was {call}. {fault}"
        # Under a very low quota, other workers may be getting all of it.
        others = self._limiter.last_success if fault.kind == "throttled" else -math.inf
        failing = now - max(self._failing_since, others)
        if failing > self._outage_timeout:
            self._limiter.halt(
                Stop(f"The endpoint kept failing for {self._outage_timeout:g} s. {about}")
            )
        elif failing > 2 and now - self._warned > _WARNING_SECONDS:
            self._warned = now
            _log.warning("Waiting up to %g s for the endpoint. %s", self._outage_timeout, about)

    def _recover(self) -> None:
        self._streak = 0
        self._limiter.space(0)
