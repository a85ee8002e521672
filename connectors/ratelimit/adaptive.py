"""Estimators of an endpoint's real rate and concurrency limits, from throttles and latency."""

import math
from collections import deque
from typing import NamedTuple

DEFAULT_CONCURRENCY = 8

_INITIAL_RATE = 8.0
_MIN_RATE = 0.05
_GROWTH_PER_SECOND = 2.0
# After a decrease, the rate is this fraction of the estimated limit.
_SAFETY_FACTOR = 0.9
# One decrease leaves the estimated limit at no less than this fraction of the sending rate.
_MIN_DECREASE_FACTOR = 0.25
_SECONDS_BETWEEN_DECREASES = 0.4
_MIN_BACKGROUND_SHARE = 0.01


class Traffic(NamedTuple):
    """Counts of the calls made in one interval."""

    seconds: float = 0
    """The length of the interval, without any pause that the endpoint asked for."""
    paused: float = 0
    sent: int = 0
    succeeded: int = 0
    measured: int = 0
    """The calls sent since the latest decrease. Only they are evidence about the current rate."""
    throttled: int = 0
    """How many of the measured calls were throttled."""

    def plus(self, other: "Traffic") -> "Traffic":
        return Traffic._make(a + b for a, b in zip(self, other, strict=True))

    def minus(self, other: "Traffic") -> "Traffic":
        return Traffic._make(a - b for a, b in zip(self, other, strict=True))


class AdaptiveRate:
    """A request rate that follows the endpoint's limit, much like TCP's CUBIC congestion control.

    When throttled, it drops to just below the rate that succeeds. It stays near that rate for a
    while, and then climbs past it. With `search`, it starts low and doubles each second.
    """

    def __init__(self, max_rate: float, search: bool) -> None:
        self.rate = min(max_rate, _INITIAL_RATE) if search else max_rate
        self.decreases = 0
        self._max_rate = max_rate
        self._unthrottled_rate: float | None = None  # The rate before the first decrease.
        self._recent: deque[Traffic] = deque()
        self._window = Traffic()  # The sum of `_recent`.
        self._since_decrease = Traffic()
        self._estimated_limit = 0.0
        self._climb_seconds = 0.0
        self._plateau_seconds = 0.0
        self._background = _BackgroundThrottles()

    def observe(self, traffic: Traffic, has_retry_after: bool) -> None:
        """Update the rate with the traffic since the last call."""
        # An endpoint at which nothing succeeds is down or starting, and no rate would suit it.
        if not (self._recent or traffic.succeeded):
            return
        self._add_to_window(traffic)
        self._background.observe(traffic)
        sending_rate = min(self._window.sent / max(self._window.seconds, 0.01), self.rate)
        evidence = min(self._since_decrease, self._window, key=lambda interval: interval.seconds)
        overloaded = self._is_overloaded(evidence, has_retry_after)
        if overloaded and evidence.throttled and self._since_decrease.succeeded and sending_rate:
            self._decrease(sending_rate, evidence.throttled / max(evidence.measured, 1))
        elif sending_rate >= self.rate / 2:
            self._increase(traffic.seconds)

    def restore(self) -> None:
        """Undo every decrease, since the throttles were not about the rate."""
        if self._unthrottled_rate:
            self.rate = self._unthrottled_rate
            self._unthrottled_rate = None
            self._since_decrease = Traffic()

    def _is_overloaded(self, evidence: Traffic, has_retry_after: bool) -> bool:
        if has_retry_after and not self._background.is_detected:
            return True
        if self._since_decrease.seconds < _SECONDS_BETWEEN_DECREASES:
            return False
        return self._background.is_exceeded_by(evidence)

    def _add_to_window(self, traffic: Traffic) -> None:
        self._since_decrease = self._since_decrease.plus(traffic)
        self._recent.append(traffic)
        self._window = self._window.plus(traffic)
        # The window covers one second, or ten calls if those take longer.
        while self._window.seconds - self._recent[0].seconds >= max(1, 10 / self.rate):
            self._window = self._window.minus(self._recent.popleft())

    def _decrease(self, sending_rate: float, throttled_share: float) -> None:
        limit = self._background.rate_to_restore(
            sending_rate, throttled_share, self._since_decrease
        )
        if not limit:
            limit = max(sending_rate * max(1 - throttled_share, _MIN_DECREASE_FACTOR), _MIN_RATE)
        # A limit that was hit twice at about the same rate is worth staying near for longer.
        is_confirmed = 0.8 < self._estimated_limit / limit < 1.25
        self._plateau_seconds = 12 if is_confirmed else 3
        self._estimated_limit = limit
        self._climb_seconds = 0
        self._since_decrease = Traffic()
        self._unthrottled_rate = self._unthrottled_rate or self.rate
        self.rate = min(limit * _SAFETY_FACTOR, self._max_rate)
        self.decreases += 1

    def _increase(self, seconds: float) -> None:
        if not self._unthrottled_rate:
            self.rate = min(self.rate * _GROWTH_PER_SECOND**seconds, self._max_rate)
            return
        # At a few calls a second, each throttle is a large share, so they are risked less often.
        self._climb_seconds += seconds * min(self.rate / 2, 1)
        past_plateau = self._climb_seconds - self._plateau_seconds
        if past_plateau > 0:
            gain = (past_plateau / 8) ** 3
        else:
            gain = (1 - _SAFETY_FACTOR) * (past_plateau / self._plateau_seconds) ** 3
        self.rate = min(self._estimated_limit * (1 + gain), self._max_rate)


class _BackgroundThrottles:
    """The share of calls that are throttled at any rate, which would otherwise drive ours to zero.

    Under a real limit, a decrease does not lower the goodput (successes a second). So when a series
    of decreases has halved it, the share that was throttled meanwhile is tolerated from then on.
    """

    def __init__(self) -> None:
        self._share = _MIN_BACKGROUND_SHARE
        self._since_estimate = Traffic()
        self._series = Traffic()
        self._rate_before_series = 0.0
        self._best_goodput = 0.0

    @property
    def is_detected(self) -> bool:
        return self._share > _MIN_BACKGROUND_SHARE

    def observe(self, traffic: Traffic) -> None:
        """Lower the tolerated share, once enough calls show that it has fallen."""
        recent = self._since_estimate = self._since_estimate.plus(traffic)
        if recent.measured * self._share >= 50:
            observed_share = recent.throttled / recent.measured
            self._share = max(min(self._share, 1.2 * observed_share), _MIN_BACKGROUND_SHARE)
            self._since_estimate = Traffic()

    def is_exceeded_by(self, traffic: Traffic) -> bool:
        """Whether the throttles are over three standard deviations above the tolerated share."""
        expected = traffic.measured * self._share
        return traffic.throttled > expected + 3 * math.sqrt(expected * (1 - self._share))

    def rate_to_restore(
        self, sending_rate: float, throttled_share: float, since_decrease: Traffic
    ) -> float | None:
        """Record a decrease. Returns the rate from before its series, if the series was useless."""
        mostly_throttled = throttled_share > 0.6 and since_decrease.throttled >= 8
        if sending_rate >= self._rate_before_series or mostly_throttled:
            # This decrease starts a new series.
            self._rate_before_series = sending_rate
            self._best_goodput = 0
            self._series = Traffic()
            return None
        series = self._series = self._series.plus(since_decrease)
        accepted = series.measured - series.throttled
        if accepted >= 10:
            goodput = accepted / (series.seconds + series.paused)
            self._best_goodput = max(self._best_goodput, goodput)
        if sending_rate > 0.5 * self._best_goodput or series.throttled > accepted:
            return None
        self._share = max(series.throttled / series.measured, self._share)
        rate = self._rate_before_series
        self._rate_before_series = 0
        self._since_estimate = Traffic()
        return rate


class AdaptiveConcurrency:
    """A limit on calls in flight that grows while it adds throughput, and not only queueing."""

    def __init__(self) -> None:
        self.concurrency = DEFAULT_CONCURRENCY
        self._unloaded_latency = math.inf
        self._seconds = 0.0
        self._total_latency = 0.0
        self._successes = 0

    def observe(self, seconds: float, successes: int, total_latency: float) -> None:
        """Update the limit with the calls that succeeded in the last `seconds`."""
        self._seconds += seconds
        self._successes += successes
        self._total_latency += total_latency
        if self._seconds < 0.5 or self._successes < DEFAULT_CONCURRENCY:
            return
        latency = self._total_latency / self._successes
        if self.concurrency == DEFAULT_CONCURRENCY or latency < self._unloaded_latency:
            self._unloaded_latency = latency
        # Little's law gives the concurrency that this throughput needs without a queue.
        needed = self._successes / self._seconds * self._unloaded_latency
        self.concurrency = max(math.ceil(3 * needed), DEFAULT_CONCURRENCY)
        self._seconds = self._total_latency = self._successes = 0
