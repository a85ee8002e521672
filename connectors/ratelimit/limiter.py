"""A worker's rate limiter, which admits calls one by one within the worker's share of the quota."""

import asyncio
import math
import uuid
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, NamedTuple

from shardwork.connectors.endpoints.calls import Demand, Tokens
from shardwork.connectors.endpoints.quota_headers import QuotaHeaders
from shardwork.connectors.errors import FatalError, describe
from shardwork.connectors.ratelimit.coordinator import (
    GRANT_SECONDS,
    REPORT_SECONDS,
    Grant,
    Quota,
    StopRequest,
    Usage,
    WorkerReport,
)
from shardwork.connectors.ratelimit.meter import Meter, Reservation

CoordinatorLink = Callable[[WorkerReport], Awaitable[Grant]]
"""Sends a report to the `RateCoordinator`, and returns its reply."""

# A tick that a busy machine has missed by more than this is dropped, so that none pile up.
_MAX_LATENESS_SECONDS = 0.04


class Permit(NamedTuple):
    """The permission to send one call."""

    sent_at: float
    number: int
    """How many calls the worker has sent before it."""
    decreases: int | None
    """The count of rate decreases when the call was sent. None if the call is not measured."""
    reservation: Reservation | None = None


class _QueuedCall(NamedTuple):
    """A call that waits for its permit."""

    admitted: asyncio.Future[Permit]
    measured: bool
    urgent: bool
    demand: Demand


class RateLimiter:
    """A queue of calls that wait for a tick, and a background task that reports on them.

    Create and use it on one event loop.
    """

    def __init__(self, link: CoordinatorLink, quota: Quota | None = None) -> None:
        self.stop: StopRequest | None = None
        self.last_success = -math.inf
        """When a call last succeeded on any worker, as of this worker's latest report."""
        self._link = link
        self._loop = asyncio.get_running_loop()
        self._report = WorkerReport(uuid.uuid4().hex)
        self._has_stated_rate = bool(quota and math.isfinite(quota.rate))
        self._meter = Meter(self._report.worker, quota) if quota and quota.ledger else None
        self._recorder: asyncio.Task[None] | None = None
        self._grant = Grant()
        self._granted_at = -math.inf
        self._allowance = 0.0
        self._active = False

        self._waiting: deque[_QueuedCall] = deque()
        self._sending_tasks: set[asyncio.Task[Any] | None] = set()
        self._in_flight = 0
        self._total_sent = 0
        self._next_tick = 0
        self._paused_until = -math.inf
        self._is_held = False
        self._min_interval = 0.0
        self._interval_ends_at = -math.inf
        self._timer: asyncio.TimerHandle | None = None

        self._stopped = asyncio.Event()
        self._report_due = asyncio.Event()
        self._reporting = asyncio.Lock()
        self._reporter = asyncio.create_task(self._keep_reporting())

    @property
    def busy(self) -> bool:
        """Whether any call is queued or in flight."""
        return bool(self._waiting or self._in_flight)

    @property
    def has_success(self) -> bool:
        """Whether some row has succeeded, on any worker or in an earlier run."""
        return self._grant.has_success or self.last_success > -math.inf

    @property
    def fail_fast(self) -> bool:
        """False if the job accepts any failure rate."""
        return self._grant.fail_fast

    @property
    def is_slowed(self) -> bool:
        """Whether a minimum interval is set."""
        return bool(self._min_interval)

    async def acquire(self, demand: Demand, *, measured: bool, urgent: bool) -> Permit:
        """Wait until a call may be sent. Call `release` when it has ended.

        A `measured` call counts as evidence about the rate, and an `urgent` one goes to the front
        of the queue. Raises FatalError once the run has stopped.
        """
        if self.stop:
            raise FatalError(self.stop.message)
        admitted: asyncio.Future[Permit] = self._loop.create_future()
        if urgent:
            self._waiting.appendleft(_QueuedCall(admitted, measured, urgent, demand))
        else:
            self._waiting.append(_QueuedCall(admitted, measured, urgent, demand))
        if not self._active:
            self._report_due.set()
        if not self._timer:
            self._admit()
        permit = await admitted
        self._sending_tasks.add(asyncio.current_task())
        return permit

    def release(self, permit: Permit, outcome: Tokens | BaseException | None) -> None:
        """Record how the current task's call has ended: with its tokens if known, or its error."""
        self._sending_tasks.discard(asyncio.current_task())
        self._in_flight -= 1
        if self._meter and permit.reservation:
            if isinstance(outcome, BaseException):
                # A call that is cancelled has been sent.
                may_be_billed = getattr(
                    outcome, "may_be_billed", not isinstance(outcome, FatalError)
                )
                self._meter.settle_failed(permit.reservation, may_be_billed=may_be_billed)
            else:
                self._meter.settle_answered(permit.reservation, outcome, self._loop.time())
        if self._meter or not self._timer:
            self._admit()

    def follow_headers(self, headers: QuotaHeaders, demand: Demand, *, was_refused: bool) -> float:
        """Take note of a reply's headers, and return the seconds that they ask to wait.

        A quota that the run is paced to is always nearly used up, so only a refusal waits for that.
        """
        tokens = 0.0
        if meter := self._meter:
            meter.note_headers(headers)
            if was_refused or not (meter.is_paced or math.isfinite(headers.tokens_per_minute)):
                tokens = meter.tokens_at_most(demand)
        return headers.wait_for(int(was_refused or not self._has_stated_rate), tokens)

    async def sleep(self, seconds: float) -> None:
        """Wait. Raises FatalError as soon as the run has stopped."""
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._stopped.wait()
        if self.stop:
            raise FatalError(self.stop.message)

    async def wait_for_first_success(self) -> None:
        """While no row has succeeded, wait until the cluster has no call in flight."""
        while not self.has_success:
            await self.report()
            if not self._grant.in_flight:
                return
            await self.sleep(REPORT_SECONDS)

    def record_success(self, permit: Permit) -> None:
        """Record that a call has succeeded."""
        self.last_success = self._loop.time()
        self._report.succeeded += 1
        self._report.total_latency += self._loop.time() - permit.sent_at

    def record_throttle(self, permit: Permit) -> None:
        """Record that a call was throttled."""
        self._report.throttled += 1
        if permit.decreases == self._grant.decreases:
            self._report.measured_throttled += 1
        if self._meter and self._meter.is_paced:
            self._report_due.set()

    def restore_rate(self) -> None:
        """Give the cluster the rate that it had before any throttle."""
        self._report.restores_rate = True

    def pause(self, seconds: float) -> None:
        """Pause the calls of the whole cluster."""
        self._paused_until = max(self._paused_until, self._loop.time() + seconds)
        self._report.pause = seconds
        self._report_due.set()

    def hold(self) -> None:
        """Admit only urgent calls, until the next `set_min_interval`."""
        self._is_held = True

    def set_min_interval(self, seconds: float) -> None:
        """Set the minimum interval between this worker's calls. 0 removes it."""
        if self._is_held:
            self._is_held = False
            self._loop.call_soon(self._admit)
        if bool(seconds) != bool(self._min_interval):
            self._interval_ends_at = self._loop.time() + seconds
            self._loop.call_soon(self._admit)
        self._min_interval = seconds

    def halt(self, stop: StopRequest) -> None:
        """Stop the whole run."""
        if self.stop:
            return
        self.stop = stop
        self._stopped.set()
        self._report_due.set()
        while self._waiting:
            self._waiting.popleft().admitted.cancel()
        if stop.cancel_in_flight:
            for task in self._sending_tasks - {asyncio.current_task()}:
                assert task
                task.cancel()

    async def report(self) -> Usage:
        """Report to the coordinator, apply its grant, and return the cluster's usage."""
        async with self._reporting:
            report = self._finish_report()
            try:
                grant = await self._link(report)
            except Exception as error:
                self.halt(StopRequest(f"The run's driver cannot be reached. {describe(error)}"))
            else:
                if self._meter and grant.cap < report.cap.needed:
                    self._put_cheapest_first(self._meter)
                self._apply(grant)
            return self._grant.usage

    async def record_spending(self) -> None:
        """Bring the worker's entry in the ledger up to date."""
        if not self._meter:
            return
        try:
            await self._meter.account.record()
        except Exception as error:
            message = f"The run's spending cannot be recorded. {error}"
            self.halt(StopRequest(message, cancel_in_flight=False))
        self._admit()

    async def _keep_reporting(self) -> None:
        while True:
            await self._report_due.wait()
            self._report_due.clear()
            await self.report()
            if self._active or self.busy:
                timer = self._loop.call_later(REPORT_SECONDS, self._report_due.set)
                await self._report_due.wait()
                timer.cancel()

    def _finish_report(self) -> WorkerReport:
        """Complete the current report, and start the next. An idle worker releases its share."""
        report = self._report
        self._report = WorkerReport(report.worker, self._grant.decreases)
        self._active = bool(self._waiting or report.sent)
        if not (self._active and self._grant.concurrency):
            self._grant = self._grant._replace(concurrency=0)
            self._allowance = 0
        report.active = self._active
        report.waiting = bool(self._waiting)
        report.in_flight = self._in_flight
        report.concurrency = self._grant.concurrency
        report.total_sent = self._total_sent
        report.allowance = self._allowance
        if report.pause:
            report.pause = max(self._paused_until - self._loop.time(), 1e-6)
        report.stop = self.stop
        if self._meter:
            demand = self._waiting[0].demand if self._waiting else None
            # A crash forfeits what is set aside, so that grows only as fast as calls really go.
            soon = 1 + max(self._in_flight, 2 * report.sent)
            calls = min(len(self._waiting), self._grant.concurrency - self._in_flight, soon)
            self._meter.complete(report, demand, calls, self._grant.stride)
        return report

    def _put_cheapest_first(self, meter: Meter) -> None:
        """So that a call for which the budget has no room holds up no other."""
        self._waiting = deque(
            sorted(self._waiting, key=lambda call: meter.cost_at_most(call.demand))
        )

    def _apply(self, grant: Grant) -> None:
        now = self._loop.time()
        previous = self._grant
        self.last_success = max(self.last_success, now - grant.seconds_since_success)
        if grant.tick < previous.tick:
            # The coordinator has been restarted.
            self._next_tick = 0
        reassigned = (grant.offset, grant.stride) != (previous.offset, previous.stride)
        if reassigned or not previous.concurrency:
            # The ticks that are past were another worker's.
            self._next_tick = max(self._next_tick, math.ceil(grant.tick))
        if grant.decreases != previous.decreases:
            self._report.decreases = grant.decreases
            self._report.measured = self._report.measured_throttled = 0
        self._grant = grant
        self._granted_at = now
        self._allowance += grant.allowance
        self._paused_until = max(self._paused_until, now + grant.pause)
        if self._meter:
            self._meter.apply(grant, now)
            if self._meter.account.is_record_due:
                self._recorder = asyncio.create_task(self.record_spending())
        if grant.stop:
            self.halt(grant.stop)
        self._admit()

    def _admit(self) -> None:
        """Give permits to the calls that may go now, and set a timer for the next one."""
        if self._timer:
            self._timer.cancel()
            self._timer = None
        now = self._loop.time()
        grant = self._grant
        if now - self._granted_at > GRANT_SECONDS:
            return
        while self._waiting and self._in_flight < grant.concurrency and self._allowance:
            if self._is_held and not self._waiting[0].urgent:
                return
            tick, tick_at = self._next_own_tick(now)
            due = max(tick_at, self._paused_until, self._interval_ends_at)
            if self._meter:
                due = max(due, self._meter.due(self._waiting[0].demand, self._in_flight))
            if due > now + 1e-6:
                if math.isfinite(due):
                    self._timer = self._loop.call_at(due, self._admit)
                return
            admitted, measured, _, demand = self._waiting.popleft()
            if admitted.cancelled():
                continue
            is_measured = measured and not self._min_interval
            self._report.measured += is_measured
            decreases = grant.decreases if is_measured else None
            reservation = self._meter.reserve(demand) if self._meter else None
            admitted.set_result(Permit(now, self._total_sent, decreases, reservation))
            self._count_call(now, tick)

    def _next_own_tick(self, now: float) -> tuple[int, float]:
        """The number and the time of this worker's next tick."""
        grant = self._grant
        if math.isinf(grant.rate):
            return self._next_tick - 1, now
        current = grant.tick + (now - self._granted_at) * grant.rate
        max_late_ticks = max(_MAX_LATENESS_SECONDS * grant.rate, 0.5)
        earliest = max(self._next_tick, math.ceil(current - max_late_ticks))
        tick = earliest + (grant.offset - earliest) % grant.stride
        return tick, now + (tick - current) / grant.rate

    def _count_call(self, now: float, tick: int) -> None:
        self._next_tick = tick + 1
        self._interval_ends_at = now + self._min_interval
        self._in_flight += 1
        self._total_sent += 1
        self._allowance -= 1
        self._report.sent += 1
        if not self._allowance:
            self._report_due.set()
