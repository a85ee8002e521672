"""The controls that tell a bad row from an outage of the endpoint.

Any call that is sent after a fault is a control for it. An extra one is sent only if there is no
other, or if many calls in a row have failed.
"""

import asyncio
from collections.abc import AsyncIterator, Callable
from typing import NamedTuple

from shardwork.connectors.blame import Control
from shardwork.connectors.endpoints.calls import Exchange
from shardwork.connectors.ratelimit.caller import Caller
from shardwork.connectors.ratelimit.history import KNOWN_GOOD_CALLS, Failure


class ControlCall(NamedTuple):
    """A call whose answer is thrown away."""

    exchange: Exchange[object]
    is_known_good: bool


class Controls:
    """A worker's extra controls: its latest successful calls, and then those that `find` yields."""

    def __init__(self, caller: Caller, find: Callable[[], AsyncIterator[ControlCall]]) -> None:
        self._caller = caller
        self._history = caller.history
        self._limiter = caller.limiter
        self._find = find
        self._probe: asyncio.Task[bool] | None = None
        self._untried = self._all()
        self._untried_since = 0  # The count of successes.
        self._is_exhausted = False
        self._has_known_good = False

    async def after(self, failure: Failure, *, may_send: bool) -> Control:
        """Wait until a call sent after the failure succeeds, or the extra controls fail."""
        while not self._history.has_success_after(failure):
            if self._limiter.busy and not (self._history.is_failing or self._caller.is_overdue):
                await self._limiter.sleep(0.05)
            elif not (may_send and await self._join_probe()):
                return "failed" if self._has_known_good or self._history.known_good else "none"
        return "passed"

    def renew(self) -> None:
        """Start again if all have been tried. Another worker may have written a success by now."""
        if self._is_exhausted:
            self._start_again()

    async def _join_probe(self) -> bool:
        """Send controls, once for all the calls that wait. Returns whether any call succeeded."""
        if self._history.is_failing:
            self._limiter.hold()
        if not self._probe or self._probe.done():
            self._probe = asyncio.create_task(self._send_controls())
        return await asyncio.shield(self._probe)

    async def _send_controls(self) -> bool:
        successes = self._history.successes
        if successes != self._untried_since:
            self._start_again()
        known_good_failures = 0
        async for control in self._untried:
            outcome = await self._caller.attempt(control.exchange, urgent=True)
            if not isinstance(outcome, Failure) or self._history.successes > successes:
                return True
            if control.is_known_good:
                self._has_known_good = True
                known_good_failures += 1
                self._history.record_chance(outcome.error.fault)
            # In an outage, controls and rows take turns.
            is_outage = self._limiter.is_slowed or self._caller.is_overdue
            if is_outage or known_good_failures == KNOWN_GOOD_CALLS:
                break
        # Refusals come back sooner than answers.
        await self._limiter.wait_for_first_success()
        return self._history.successes > successes

    def _start_again(self) -> None:
        self._untried = self._all()
        self._untried_since = self._history.successes
        self._is_exhausted = False

    async def _all(self) -> AsyncIterator[ControlCall]:
        for exchange in list(self._history.known_good):
            yield ControlCall(exchange, is_known_good=True)
        async for control in self._find():
            yield control
        self._is_exhausted = True
