"""A worker's side of the cluster's quota: lets calls out one by one, as its share allows."""

import asyncio
import math
import uuid
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from shardwork.connectors.errors import FatalError, describe
from shardwork.connectors.ratelimit.coordinator import (
    GRANT_SECONDS,
    REPORT_SECONDS,
    Grant,
    Report,
    Stop,
    Usage,
)

Link = Callable[[Report], Awaitable[Grant]]
"""The way to the governor."""

# A beat that a busy machine has missed by more than this is dropped, so that none pile up.
_LATENESS = 0.04


class Permit(NamedTuple):
    at: float
    cuts: int | None
    """The governor's count when the call went out. None if it says nothing of the rate."""


class RateLimiter:
    """Made and used on one event loop."""

    def __init__(self, link: Link) -> None:
        self.stop: Stop | None = None
        self.last_success = -math.inf
        """When this worker last heard of one, anywhere."""
        self._link, self._loop = link, asyncio.get_running_loop()
        self._report, self._grant = Report(uuid.uuid4().hex), Grant()
        self._waiting: deque[tuple[asyncio.Future[Permit], bool]] = deque()
        self._callers: set[asyncio.Task[Any] | None] = set()
        self._in_flight = self._sent = self._next_beat = 0
        self._allowance = self._spacing = 0.0
        self._granted_at = self._paused_until = self._held_until = -math.inf
        self._timer: asyncio.TimerHandle | None = None
        self._active = False
        self._due, self._reporting = asyncio.Event(), asyncio.Lock()
        self._reporter = asyncio.create_task(self._keep_reporting())

    @property
    def busy(self) -> bool:
        return bool(self._waiting or self._in_flight)

    @property
    def has_success(self) -> bool:
        return self._grant.has_success

    async def enter(self, judged: bool, urgent: bool) -> Permit:
        """Wait for a turn, which ends with `leave`. Raises FatalError once the run has stopped."""
        if self.stop:
            raise FatalError(self.stop.message)
        turn = self._loop.create_future()
        (self._waiting.appendleft if urgent else self._waiting.append)((turn, judged))
        if not self._active:
            self._due.set()
        if not self._timer:
            self._admit()
        ticket: Permit = await turn
        self._callers.add(asyncio.current_task())
        return ticket

    def leave(self) -> None:
        self._callers.discard(asyncio.current_task())
        self._in_flight -= 1
        if not self._timer:
            self._admit()

    def succeeded(self, ticket: Permit) -> None:
        self._report.succeeded += 1
        self._report.latencies += self._loop.time() - ticket.at

    def throttled(self, ticket: Permit) -> None:
        self._report.throttles += 1
        self._report.judged_throttles += ticket.cuts == self._grant.cuts

    def pause(self, seconds: float) -> None:
        """For the whole cluster."""
        self._paused_until = max(self._paused_until, self._loop.time() + seconds)
        self._report.pause = seconds
        self._due.set()

    def refused(self, message: str) -> None:
        """A row has failed for good."""
        self._report.refusals += 1
        self._report.refusal = message
        if not self._grant.has_success:
            self._due.set()

    def space(self, seconds: float) -> None:
        """Let this worker's calls out only so often. 0 ends that."""
        if bool(seconds) != bool(self._spacing):
            self._held_until = self._loop.time() + seconds
            self._loop.call_soon(self._admit)
        self._spacing = seconds

    def halt(self, stop: Stop) -> None:
        """Stop the whole run."""
        if self.stop:
            return
        self.stop = stop
        self._due.set()
        while self._waiting:
            self._waiting.popleft()[0].cancel()
        for caller in self._callers - {asyncio.current_task()} if stop.at_once else ():
            assert caller
            caller.cancel()

    async def report(self) -> Usage:
        """Tell the governor what has happened, and take the share that it gives."""
        async with self._reporting:
            try:
                grant = await self._link(self._close_report())
            except Exception as error:
                self.halt(Stop(f"The run's driver cannot be reached. {describe(error)}"))
            else:
                self._take(grant)
            return self._grant.usage

    async def _keep_reporting(self) -> None:
        while True:
            await self._due.wait()
            self._due.clear()
            await self.report()
            if self._active or self.busy:
                timer = self._loop.call_later(REPORT_SECONDS, self._due.set)
                await self._due.wait()
                timer.cancel()

    def _close_report(self) -> Report:
        report, self._report = self._report, Report(self._report.worker, self._grant.cuts)
        self._active = bool(self._waiting or report.sent)
        if not (self._active and self._grant.slots):
            self._grant, self._allowance = self._grant._replace(slots=0), 0
        report.active, report.waiting = self._active, bool(self._waiting)
        report.in_flight, report.slots = self._in_flight, self._grant.slots
        report.sent_in_all, report.allowance = self._sent, self._allowance
        report.pause = report.pause and max(self._paused_until - self._loop.time(), 1e-6)
        report.stop = self.stop
        return report

    def _take(self, grant: Grant) -> None:
        now, mine = self._loop.time(), self._grant
        if grant.successes > mine.successes:
            self.last_success = now
        if grant.beat < mine.beat:
            # The governor has been restarted.
            self._next_beat = 0
        if not mine.slots or (grant.lane, grant.lanes) != (mine.lane, mine.lanes):
            # The beats that are past were another worker's.
            self._next_beat = max(self._next_beat, math.ceil(grant.beat))
        if grant.cuts != self._grant.cuts:
            self._report.cuts = grant.cuts
            self._report.judged = self._report.judged_throttles = 0
        self._grant, self._granted_at = grant, now
        self._allowance += grant.allowance
        self._paused_until = max(self._paused_until, now + grant.pause)
        if grant.stop:
            self.halt(grant.stop)
        self._admit()

    def _admit(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
        now, grant = self._loop.time(), self._grant
        if now - self._granted_at > GRANT_SECONDS:
            return
        while self._waiting and self._in_flight < grant.slots and self._allowance:
            beat, due = self._beat(now)
            if (due := max(due, self._paused_until, self._held_until)) > now + 1e-6:
                self._timer = self._loop.call_at(due, self._admit)
                return
            turn, judged = self._waiting.popleft()
            if not turn.cancelled():
                judged = judged and not self._spacing
                turn.set_result(Permit(now, grant.cuts if judged else None))
                self._report.judged += judged
                self._count(now, beat)

    def _beat(self, now: float) -> tuple[int, float]:
        """The number of this worker's next beat, and its time."""
        grant = self._grant
        if math.isinf(grant.rate):
            return self._next_beat - 1, now
        current = grant.beat + (now - self._granted_at) * grant.rate
        earliest = max(self._next_beat, math.ceil(current - max(_LATENESS * grant.rate, 0.5)))
        beat = earliest + (grant.lane - earliest) % grant.lanes
        return beat, now + (beat - current) / grant.rate

    def _count(self, now: float, beat: int) -> None:
        self._next_beat, self._held_until = beat + 1, now + self._spacing
        self._in_flight += 1
        self._sent += 1
        self._allowance -= 1
        self._report.sent += 1
        if not self._allowance:
            self._due.set()
