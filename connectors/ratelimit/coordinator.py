"""The coordinator that divides a run's rate limits, concurrency limit and budgets among workers.

Workers report ten times a second, so no message is sent per call. The cluster's calls go out on
numbered, evenly spaced ticks, and each worker owns every n-th tick. A share is reassigned only once
its last owner has reported releasing it, or has timed out.
"""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from shardwork.connectors.endpoints.calls import MAX_WORKER_CONCURRENCY
from shardwork.connectors.ratelimit.adaptive import AdaptiveConcurrency, AdaptiveRate, Traffic
from shardwork.connectors.ratelimit.budget import CapRequest, CostBudget, Ledger, Tariff
from shardwork.connectors.ratelimit.tokens import TokenGrant, TokenQuota, TokenReport
from shardwork.connectors.text import counted

REPORT_SECONDS = 0.1
"""The interval between the reports of an active worker."""
GRANT_SECONDS = 2.0
"""How long a grant is valid. A worker that gets no new one stops sending."""

_WORKER_TIMEOUT_SECONDS = 3.0
_MIN_ALLOWANCE = 32


class Quota(NamedTuple):
    """The limits on the whole cluster's calls to an endpoint."""

    rate: float = math.inf
    """Requests a second."""
    concurrency: float = math.inf
    """Requests in flight."""
    search: bool = False
    """Whether to start low and search for the endpoint's own limits."""
    budget: int | None = None
    """Requests in total."""
    has_success: bool = False
    """Whether some row is known to have succeeded."""
    fail_fast: bool = True
    """False if the job accepts any failure rate."""
    counts_tokens: bool = False
    """Whether replies say how many tokens their calls took."""
    tokens_per_minute: float = math.inf
    tariff: Tariff | None = None
    max_cost: float | None = None
    """Of all that the ledger has."""
    ledger: Ledger | None = None
    """Where the workers record their spending, if it `is_metered`."""

    @property
    def is_metered(self) -> bool:
        return self.counts_tokens or self.tariff is not None


class StopRequest(NamedTuple):
    """An instruction to every worker to stop calling the endpoint."""

    message: str
    cancel_in_flight: bool = True
    """Whether calls in flight are cancelled instead of awaited."""


@dataclass(slots=True)
class WorkerReport:
    """A worker's message to the coordinator: its state, and its counts since its last report."""

    worker: str
    decreases: int = 0
    """The coordinator's count of rate decreases when the measured calls were sent."""
    active: bool = False
    """Whether the worker wants a share of the quota."""
    waiting: bool = False
    """Whether it has calls queued."""
    in_flight: int = 0
    concurrency: int = 0
    """The concurrency that it holds."""
    total_sent: int = 0
    allowance: float = 0
    """The part of the request budget that it holds and has not spent."""

    sent: int = 0
    succeeded: int = 0
    total_latency: float = 0
    """In seconds, summed over the calls that succeeded."""
    throttled: int = 0
    measured: int = 0
    """The calls that count as evidence about the current rate."""
    measured_throttled: int = 0
    pause: float = 0
    """The seconds that remain of a wait that the endpoint asked for."""
    restores_rate: bool = False
    """Whether its throttles have turned out to follow certain rows, and not the rate."""
    stop: StopRequest | None = None
    tokens: TokenReport = field(default_factory=TokenReport)
    cap: CapRequest = field(default_factory=CapRequest)


class Usage(NamedTuple):
    """The whole cluster's use of the endpoint so far."""

    requests: int = 0
    throttled: int = 0
    saturated_share: float = 0
    """The share of the time in which the concurrency limit made calls wait."""
    latency: float = 0
    """The mean seconds of a call that succeeded."""


class Grant(NamedTuple):
    """The coordinator's reply to a report: the worker's share, and the state of the cluster."""

    concurrency: int = 0
    rate: float = math.inf
    """The whole cluster's ticks a second."""
    tick: float = 0
    """The number of the tick that is due now."""
    offset: int = 0
    stride: int = 1
    """The worker owns each tick for which `tick % stride == offset`."""
    allowance: float = 0
    """How many more calls the worker gets from the request budget."""
    pause: float = 0
    decreases: int = 0
    in_flight: int = 0
    """The whole cluster's calls in flight."""
    seconds_since_success: float = math.inf
    has_success: bool = False
    fail_fast: bool = True
    stop: StopRequest | None = None
    usage: Usage = Usage()
    tokens: TokenGrant = TokenGrant()
    cap: float = 0
    """What the worker may have spent in all, under a limit on cost."""


@dataclass(slots=True)
class _WorkerShare:
    """The part of the quota that one worker holds."""

    last_report_at: float = 0
    active: bool = False
    in_flight: int = 0
    concurrency: int = 0
    tick_fraction: float = 0
    sent: int = 0
    allowance: float = 0


class RateCoordinator:
    """The one owner of a run's quota. It is given the time with each report.

    Its only I/O is to read the ledger as it starts, so a restart forgets no spending.
    """

    def __init__(self, quota: Quota) -> None:
        self._quota = quota
        self._adaptive_rate = AdaptiveRate(quota.rate, quota.search)
        self._adaptive_concurrency = AdaptiveConcurrency()
        self._tokens = TokenQuota(quota.tokens_per_minute)
        self._costs = None
        if quota.max_cost and quota.ledger:
            self._costs = CostBudget(quota.max_cost, quota.ledger.read())
        self._live: dict[str, _WorkerShare] = {}
        self._timed_out: dict[str, _WorkerShare] = {}
        self._last_report_at: float | None = None
        self._tick = 0.0
        self._paused_until = 0.0
        self._successes = 0
        self._total_latency = 0.0
        self._throttled = 0
        self._succeeded_at = -math.inf
        self._active_reports = 0
        self._saturated_reports = 0
        self._stop: StopRequest | None = None

    def grant(self, report: WorkerReport, now: float) -> Grant:
        """Record a worker's report, and return what it may send until its next one."""
        self._tokens.observe(report.tokens, report.succeeded, report.throttled, now)
        self._adapt(report, now)
        self._add_to_totals(report, now)
        share = self._register(report, now)
        all_shares = [*self._live.values(), *self._timed_out.values()]
        total_sent = sum(each.sent for each in all_shares)
        cap = self._costs.cap(report.worker, report.cap) if self._costs else 0
        self._stop = self._stop or report.stop or self._reason_to_stop(report, total_sent, now)

        senders = self._senders()
        offset = next((index for index, sender in enumerate(senders) if sender is share), None)
        concurrency = 0
        if offset is not None:
            concurrency = self._assign(share, offset, len(senders))
        allowance = self._allowance(report, all_shares, len(senders)) if concurrency else 0.0
        share.allowance += allowance
        return Grant(
            concurrency=concurrency,
            rate=self._adaptive_rate.rate,
            tick=self._tick,
            offset=offset or 0,
            stride=len(senders) or 1,
            allowance=allowance,
            pause=max(self._paused_until - now, 0),
            decreases=self._adaptive_rate.decreases,
            in_flight=sum(each.in_flight for each in self._live.values()),
            seconds_since_success=now - self._succeeded_at,
            has_success=self._quota.has_success or self._successes > 0,
            fail_fast=self._quota.fail_fast,
            stop=self._stop,
            usage=Usage(
                total_sent,
                self._throttled,
                self._saturated_reports / max(self._active_reports, 1),
                self._total_latency / max(self._successes, 1),
            ),
            tokens=self._tokens.book(report.tokens.wanted, now),
            cap=cap,
        )

    @property
    def _max_concurrency(self) -> float:
        return (
            self._adaptive_concurrency.concurrency
            if self._quota.search
            else self._quota.concurrency
        )

    def _adapt(self, report: WorkerReport, now: float) -> None:
        """Advance the ticks, and update the rate, the concurrency and the pause."""
        previous = now if self._last_report_at is None else self._last_report_at
        self._last_report_at = now
        elapsed = now - previous
        # If no worker has reported, the coordinator itself may have stalled, so none times out.
        if elapsed > 1:
            for share in self._live.values():
                share.last_report_at += elapsed
        paused = max(min(self._paused_until, now) - previous, 0)
        # A longer gap is one in which no worker had anything to send.
        seconds = min(elapsed - paused, 3 * REPORT_SECONDS)
        if math.isfinite(self._adaptive_rate.rate):
            self._tick += elapsed * self._adaptive_rate.rate
        if report.restores_rate:
            self._adaptive_rate.restore()
        measured = throttled = 0
        if report.decreases == self._adaptive_rate.decreases:
            measured, throttled = report.measured, report.measured_throttled
        if self._tokens.explains_throttles(now):
            throttled = 0
        traffic = Traffic(seconds, paused, report.sent, report.succeeded, measured, throttled)
        self._adaptive_rate.observe(traffic, has_retry_after=bool(report.pause and throttled))
        self._adaptive_concurrency.observe(seconds, report.succeeded, report.total_latency)
        self._paused_until = max(self._paused_until, now + report.pause)

    def _add_to_totals(self, report: WorkerReport, now: float) -> None:
        self._successes += report.succeeded
        self._total_latency += report.total_latency
        if report.succeeded:
            self._succeeded_at = now
        self._throttled += report.throttled
        if report.active and report.concurrency:
            self._active_reports += 1
            if report.waiting and report.in_flight >= report.concurrency:
                self._saturated_reports += 1

    def _register(self, report: WorkerReport, now: float) -> _WorkerShare:
        """Replace the worker's share with what it reports, and time out the silent workers."""
        self._timed_out.pop(report.worker, None)
        self._live[report.worker] = share = _WorkerShare(
            last_report_at=now,
            active=report.active,
            in_flight=report.in_flight,
            concurrency=max(report.concurrency, report.in_flight),
            sent=report.total_sent,
            allowance=report.allowance,
        )
        for worker, other in list(self._live.items()):
            if now - other.last_report_at > _WORKER_TIMEOUT_SECONDS:
                self._timed_out[worker] = self._live.pop(worker)
        return share

    def _senders(self) -> list[_WorkerShare]:
        """The workers that may send. With too little concurrency for all, the earliest."""
        active = [share for share in self._live.values() if share.active]
        return active[: int(min(self._max_concurrency, len(active)))]

    def _assign(self, share: _WorkerShare, offset: int, senders: int) -> int:
        """Give a worker its ticks, unless others still hold them. Returns its concurrency."""
        others = [other for other in self._live.values() if other is not share]
        if sum(other.tick_fraction for other in others) + 1 / senders >= 1.0001:
            return 0
        total = int(min(self._max_concurrency, MAX_WORKER_CONCURRENCY * senders))
        fair_share, remainder = divmod(total, senders)
        if offset < remainder:
            fair_share += 1
        unassigned = total - sum(other.concurrency for other in others)
        concurrency = max(min(fair_share, unassigned), 0)
        share.tick_fraction = 1 / senders
        share.concurrency = max(share.concurrency, concurrency)
        return concurrency

    def _allowance(
        self, report: WorkerReport, all_shares: list[_WorkerShare], senders: int
    ) -> float:
        """How many more calls to give this worker from the request budget."""
        if self._quota.budget is None:
            return math.inf
        remaining = self._quota.budget - sum(share.sent + share.allowance for share in all_shares)
        wanted = max(2 * report.sent, _MIN_ALLOWANCE) - report.allowance
        return max(min(wanted, math.ceil(remaining / senders)), 0)

    def _reason_to_stop(
        self, report: WorkerReport, total_sent: int, now: float
    ) -> StopRequest | None:
        budget = self._quota.budget
        if budget and report.waiting:
            # A dead worker may have spent its whole allowance.
            spent = total_sent + sum(share.allowance for share in self._timed_out.values())
            if spent >= budget:
                message = f"limits.max_requests is spent ({counted(budget, 'request')})."
                return StopRequest(message, cancel_in_flight=False)
        if self._costs and (
            why := self._costs.why_spent(report.worker, report.cap, self._live, now)
        ):
            return StopRequest(why, cancel_in_flight=False)
        return None
