"""A token quota for the whole cluster.

The quota is a timeline on which each token takes the same time. A worker books stretches of it just
ahead of need, and sends a call once its stretches have covered the call's tokens. So the calls of
all workers are evenly spaced by their size.
"""

import math
from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

# Clocks and estimates are a little off, and a refusal costs more than this margin.
_FILL = 0.98
_LOOKAHEAD_SECONDS = 0.3
_CATCH_UP_SECONDS = 0.1
_MINUTE = 60

_THROTTLES_TO_COUNT_MAX_TOKENS = 3
_FIRST_RETEST_SECONDS = 60
# A paced run tolerates this share of throttles, and leaves more to the adaptive request rate.
_TOLERATED_SHARE = 0.06
_EXCESS_TO_ADAPT = 8


@dataclass(slots=True)
class TokenReport:
    """A worker's part of a report."""

    wanted: float = 0
    """The tokens to book."""
    with_max_tokens: float = 0
    """What its new calls that were not refused take from a quota in which `max_tokens` counts."""
    largest: float = 0
    """The most that one answered call has taken from such a quota."""
    advertised: float = math.inf
    """The tokens a minute that a reply's headers gave."""


class TokenGrant(NamedTuple):
    """The coordinator's reply to a `TokenReport`."""

    rate: float = math.inf
    """The cluster's tokens a second."""
    counts_max_tokens: bool = False
    tokens: float = 0
    ends_in: float = 0
    """The seconds until the stretch with these tokens ends."""


@dataclass(slots=True)
class _ThrottlesAtPeak:
    """The throttles since the overdraft last grew."""

    peak: float
    since: float
    count: int = 0


class TokenQuota:
    """The coordinator's timeline, and what throttles show of how the provider counts.

    It starts by counting the tokens that are used. The overdraft is how far that has put the run
    ahead of a provider that counts `max_tokens`. Such a provider keeps throttling, and the
    overdraft stops growing, at its burst limit of at most a minute's quota. Any other throttles
    only for as long as one large call overfills its window.
    """

    def __init__(self, per_minute: float) -> None:
        self._per_minute = per_minute
        self._is_stated = math.isfinite(per_minute)
        self._booked_until: float | None = None
        self._observed_at: float | None = None
        self._advertised = math.inf
        self._has_success = False

        self._counts_max_tokens = False
        self._retest_at = math.inf
        self._retest_seconds = _FIRST_RETEST_SECONDS
        self._overdraft = self._peak = self._largest = 0.0
        self._throttles: _ThrottlesAtPeak | None = None

        self._excess = 0.0
        self._is_in_throttles = False

    def explains_throttles(self, now: float) -> bool:
        """Whether it is the limit that binds, and is throttled too rarely to be a wrong one."""
        is_binding = self._booked_until is not None and self._booked_until > now - 1
        return is_binding and self._excess < _EXCESS_TO_ADAPT

    def observe(self, report: TokenReport, succeeded: int, throttled: int, now: float) -> None:
        self._follow_headers(report, throttled)
        if math.isinf(self._per_minute):
            return
        elapsed = 0 if self._observed_at is None else now - self._observed_at
        self._observed_at = now
        self._has_success |= succeeded > 0
        self._largest = max(self._largest, report.largest)
        drained = max(self._overdraft - elapsed * self._per_minute / _MINUTE, 0)
        self._overdraft = max(drained + report.with_max_tokens, 0)
        self._peak = max(self._peak, self._overdraft)
        if now > self._retest_at:
            self._counts_max_tokens, self._retest_at = False, math.inf
            self._peak, self._throttles = 0, None
        if throttled and self._has_success and not self._counts_max_tokens:
            self._weigh_max_tokens(throttled, now)
        self._count_excess(succeeded, throttled)

    def book(self, tokens: float, now: float) -> TokenGrant:
        rate = _FILL * self._per_minute / _MINUTE
        if math.isinf(rate) or not tokens:
            return TokenGrant(rate, self._counts_max_tokens)
        if self._booked_until is None:
            # The run's first call goes at once, however large.
            self._booked_until = now - max(tokens / rate - _LOOKAHEAD_SECONDS, 0)
        else:
            self._booked_until = max(self._booked_until, now - _CATCH_UP_SECONDS)
        self._booked_until += tokens / rate
        return TokenGrant(rate, self._counts_max_tokens, tokens, self._booked_until - now)

    def _follow_headers(self, report: TokenReport, throttled: int) -> None:
        """A stated quota gives way to a lower one only once the provider has enforced that."""
        if math.isfinite(report.advertised):
            self._advertised = report.advertised
        if not self._is_stated or (throttled and self._advertised < self._per_minute):
            self._per_minute = self._advertised

    def _weigh_max_tokens(self, throttled: int, now: float) -> None:
        per_second = self._per_minute / _MINUTE
        if not self._largest < self._peak <= 2 * self._per_minute:
            return
        if not self._throttles or self._peak > self._throttles.peak + self._largest / 2:
            self._throttles = _ThrottlesAtPeak(self._peak, now)
        self._throttles.count += throttled
        is_lasting = now - self._throttles.since > self._largest / per_second + _LOOKAHEAD_SECONDS
        if not (is_lasting and self._throttles.count >= _THROTTLES_TO_COUNT_MAX_TOKENS):
            return
        # Paying the overdraft back lets the provider's window empty, and costs no throughput.
        wait = min(self._overdraft / per_second, _MINUTE)
        self._booked_until = max(self._booked_until or now, now + wait)
        self._counts_max_tokens = True
        self._excess = 0
        # The throttles may have had another cause, which has passed by then.
        self._retest_at = now + wait + self._retest_seconds
        self._retest_seconds *= 4

    def _count_excess(self, succeeded: int, throttled: int) -> None:
        """Throttles with no success between them count as one."""
        self._excess = max(self._excess - _TOLERATED_SHARE * succeeded, 0)
        if throttled and (succeeded or not self._is_in_throttles):
            count = min(throttled, max(succeeded, 1))
            self._excess = min(self._excess + count, 2 * _EXCESS_TO_ADAPT)
        if succeeded or throttled:
            self._is_in_throttles = bool(throttled)


class _Stretch(NamedTuple):
    """A part of the timeline that a worker has booked."""

    total: float
    """The worker's booked tokens up to its end."""
    ends_at: float
    rate: float


class TokenPacer:
    """A worker's stretches of the timeline, and the tokens that it has taken from them."""

    def __init__(self) -> None:
        self.grant = TokenGrant()
        self._stretches: deque[_Stretch] = deque()
        self._booked = self._taken = 0.0

    @property
    def is_on(self) -> bool:
        return math.isfinite(self.grant.rate)

    def bookable(self, tokens: float) -> float:
        """A call that is over a minute's quota is likely to be refused, so no call waits for it."""
        return tokens if tokens <= _MINUTE * self.grant.rate else self.grant.rate

    def due(self, tokens: float) -> float:
        """When a call of this size may go. It is infinite until enough is booked."""
        if not self.is_on:
            return -math.inf
        total = self._taken + tokens
        for stretch in self._stretches:
            if stretch.total >= total:
                return stretch.ends_at - (stretch.total - total) / stretch.rate
        return math.inf

    def take(self, tokens: float) -> None:
        if self.is_on:
            self._taken += tokens

    def give_back(self, tokens: float, usual: float, now: float) -> None:
        """Return what a call did not use, up to a second's quota or a `usual` call in hand."""
        if not self.is_on:
            return
        passed = [stretch.total for stretch in self._stretches if stretch.ends_at <= now]
        in_hand = (passed[-1] if passed else self._taken) - self._taken
        self._taken -= min(tokens, max(self.grant.rate + usual - max(in_hand, 0), 0))

    def wanted(self, next_call: float | None, senders: int) -> float:
        """What to book. With no call waiting, it is only what earlier ones have overdrawn."""
        if not self.is_on:
            return 0
        ahead = 0.0
        if next_call is not None:
            ahead = next_call + self.grant.rate * _LOOKAHEAD_SECONDS / senders
        return max(self._taken + ahead - self._booked, 0)

    def apply(self, grant: TokenGrant, pause: float, now: float) -> None:
        """What falls due in a long `pause` is lost, or it would all go at once afterwards."""
        if grant.counts_max_tokens and not self.grant.counts_max_tokens:
            self._taken = max(self._taken, self._booked)
        self.grant = grant
        while len(self._stretches) > 1 and self._stretches[0].total < self._taken:
            self._stretches.popleft()
        if grant.tokens:
            self._booked += grant.tokens
            self._stretches.append(_Stretch(self._booked, now + grant.ends_in, grant.rate))
        if pause > _LOOKAHEAD_SECONDS:
            for total, ends_at, rate in self._stretches:
                self._taken = max(self._taken, total - max(ends_at - now - pause, 0) * rate)
