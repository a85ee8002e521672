"""The record of how a worker's recent calls have ended."""

import math
from collections import deque
from typing import NamedTuple

from shardwork.connectors.blame import FAILED_ROWS_TO_STOP, Fault
from shardwork.connectors.endpoints.calls import CallError, Exchange

KNOWN_GOOD_CALLS = 3
"""How many are tried as controls before the endpoint is taken to be down."""

# A fault that has hit a good row is taken for chance until so many more calls have succeeded.
_FLAKY_FOR_SUCCESSES = 1000
# Calls that go out together may reach the endpoint in a slightly different order.
_NEIGHBOURS = (-2, -1, 1, 2)


class Failure(NamedTuple):
    """One failed attempt at a call."""

    error: CallError
    number: int
    """Its place in the order in which the worker sent its calls."""
    at: float
    rested: float
    """For how many seconds before it was sent no call of the cluster had succeeded."""


class CallHistory:
    """What a worker's calls show about the endpoint. It does no I/O, and decides nothing."""

    def __init__(self) -> None:
        self.failures_in_a_row = 0
        self.failing_since = math.inf
        self.other_fault_at = -math.inf
        """When a call last failed with another fault than `no_access`."""
        self.successes = 0
        self.known_good: deque[Exchange[object]] = deque(maxlen=KNOWN_GOOD_CALLS)
        """The latest calls that have succeeded, newest first."""
        self._success_sent_at = -math.inf
        self._failed_numbers: deque[int] = deque(maxlen=1024)
        # For each fault that has hit a good row, the count of successes when it last did.
        self._hit_a_good_row: dict[Fault, int] = {}

    @property
    def is_failing(self) -> bool:
        """Whether so many calls in a row have failed that more should wait for a control."""
        return self.failures_in_a_row >= FAILED_ROWS_TO_STOP

    @property
    def has_reached_quota(self) -> bool:
        """Whether a good row has ever been throttled."""
        return "throttled" in self._hit_a_good_row

    def record_success(self, exchange: Exchange[object] | None, sent_at: float) -> None:
        """`exchange` is None for a call that must not be a control."""
        if exchange:
            if exchange in self.known_good:
                self.known_good.remove(exchange)
            self.known_good.appendleft(exchange)
        self.successes += 1
        self._success_sent_at = max(self._success_sent_at, sent_at)
        self.failures_in_a_row = 0
        self.failing_since = math.inf

    def record_failure(self, failure: Failure) -> None:
        self.failures_in_a_row += 1
        self.failing_since = min(self.failing_since, failure.at)
        if failure.error.fault != "no_access":
            self.other_fault_at = failure.at
        self._failed_numbers.append(failure.number)

    def record_chance(self, fault: Fault) -> None:
        """Record that this fault has hit a row that is good."""
        self._hit_a_good_row[fault] = self.successes

    def has_success_after(self, failure: Failure) -> bool:
        """Whether a call that was sent after the failure has succeeded."""
        return self._success_sent_at >= failure.at

    def has_failure_near(self, failure: Failure) -> bool:
        """Whether a call that was sent just before or after it has failed too."""
        return any(failure.number + step in self._failed_numbers for step in _NEIGHBOURS)

    def is_flaky(self, fault: Fault) -> bool:
        """Whether the fault has hit a good row lately."""
        return self.successes - self._hit_a_good_row.get(fault, -math.inf) < _FLAKY_FOR_SUCCESSES
