"""What a worker's calls take in tokens and money: reserved before each, and settled after it."""

import logging
import math
from typing import NamedTuple

from shardwork.connectors.endpoints.calls import Demand, Tokens
from shardwork.connectors.endpoints.quota_headers import QuotaHeaders
from shardwork.connectors.ratelimit.account import Account
from shardwork.connectors.ratelimit.budget import Tariff
from shardwork.connectors.ratelimit.coordinator import Grant, Quota, WorkerReport
from shardwork.connectors.ratelimit.estimates import TokenEstimator
from shardwork.connectors.ratelimit.tokens import TokenPacer, TokenReport

_log = logging.getLogger(__name__)


class Reservation(NamedTuple):
    """What was set aside for one call."""

    demand: Demand
    tokens: float
    counts_max_tokens: bool
    is_guess: bool
    """Whether it was made before any reply."""
    with_max_tokens: float
    cost: float


class Meter:
    """The limiter's view of the token quota and the budget. Use it on one event loop."""

    def __init__(self, worker: str, quota: Quota) -> None:
        assert quota.ledger
        self.account = Account(worker, quota.ledger, quota.max_cost)
        self._tariff = quota.tariff or Tariff()
        self._counts_tokens = quota.counts_tokens
        self._estimator = TokenEstimator()
        self._pacer = TokenPacer()
        self._report = TokenReport()
        self._has_token_budget = bool(quota.max_cost) and self._tariff.is_by_tokens
        self._most_pixels = -1
        """Of the calls that have been answered."""
        self._has_warned = False

    @property
    def is_paced(self) -> bool:
        return self._pacer.is_on

    def tokens_at_most(self, demand: Demand) -> float:
        """What a provider of either kind may take from its quota for a call."""
        expected = self._estimator.expected(demand)
        return expected.input + (demand.max_output or expected.output)

    def due(self, demand: Demand, in_flight: int) -> float:
        """When the call may go. It is infinite until more is granted, recorded or settled."""
        # Only a reply shows how many tokens the server adds, and what a larger image takes.
        if self._has_token_budget and in_flight and demand.pixels > self._most_pixels:
            return math.inf
        if not self.account.allows(self.cost_at_most(demand)):
            return math.inf
        return self._pacer.due(self._tokens(demand))

    def reserve(self, demand: Demand) -> Reservation:
        reservation = Reservation(
            demand,
            self._tokens(demand),
            self._pacer.grant.counts_max_tokens,
            not (self._estimator.has_learned and self._pacer.is_on),
            self._pacer.bookable(self.tokens_at_most(demand)),
            self.cost_at_most(demand),
        )
        self._pacer.take(reservation.tokens)
        self.account.reserve(reservation.cost)
        self._report.with_max_tokens += reservation.with_max_tokens
        return reservation

    def settle_answered(self, reservation: Reservation, used: Tokens | None, now: float) -> None:
        self._most_pixels = max(self._most_pixels, reservation.demand.pixels)
        self._report.largest = max(self._report.largest, reservation.with_max_tokens)
        if used is None:
            self._settle_without_usage(reservation)
            return
        self.account.settle(reservation.cost, self._tariff.cost(used), used)
        demand = reservation.demand
        self._estimator.learn(demand, used)
        output = demand.max_output if reservation.counts_max_tokens else None
        more = used.input + (output or used.output) - reservation.tokens
        if more > 0:
            self._pacer.take(more)
        # A first guess is high, and giving all of those back would make a burst.
        elif not reservation.is_guess:
            self._pacer.give_back(-more, self._tokens(demand), now)

    def settle_failed(self, reservation: Reservation, *, may_be_billed: bool) -> None:
        """Its tokens are not given back, since providers count refused calls too."""
        self.account.settle(reservation.cost, None if may_be_billed else 0, None)
        if not may_be_billed:
            self._report.with_max_tokens -= reservation.with_max_tokens

    def note_headers(self, headers: QuotaHeaders) -> None:
        if self._counts_tokens:
            self._report.advertised = headers.tokens_per_minute

    def complete(
        self, report: WorkerReport, demand: Demand | None, calls: int, senders: int
    ) -> None:
        """Add its part to a report. `demand` is the next call's, and `calls` could go at once."""
        report.tokens, self._report = self._report, TokenReport()
        report.tokens.wanted = self._pacer.wanted(demand and self._tokens(demand), senders)
        report.cap = self.account.request(demand and self.cost_at_most(demand), calls)

    def apply(self, grant: Grant, now: float) -> None:
        self._pacer.apply(grant.tokens, grant.pause, now)
        self.account.set_cap(grant.cap)

    def _settle_without_usage(self, reservation: Reservation) -> None:
        is_unknown = self._tariff.is_by_tokens
        self.account.settle(reservation.cost, None if is_unknown else reservation.cost, None)
        if is_unknown and not self._has_warned:
            self._has_warned = True
            _log.warning(
                "Warning: the endpoint's replies have no `usage`, so each call counts at the most "
                "that it can cost."
            )

    def _tokens(self, demand: Demand) -> float:
        if self._pacer.grant.counts_max_tokens:
            return self._pacer.bookable(self.tokens_at_most(demand))
        return self._pacer.bookable(sum(self._estimator.expected(demand)))

    def cost_at_most(self, demand: Demand) -> float:
        return self._tariff.cost(self._estimator.at_most(demand))
