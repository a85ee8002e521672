"""Turns what a cloud job has answered and lost into the evidence that the rule for blame needs."""

from typing import NamedTuple

from shardwork.connectors.blame import FAILED_ROWS_TO_STOP, Control, Fault, needs_control
from shardwork.connectors.errors import RowError


class JobCounts(NamedTuple):
    """How one cloud job did."""

    has_finished: bool
    """The service says that it has tried every row."""
    gained: int
    """Requests that got their first good answer."""
    lost: int
    """Requests that got no response of their own."""
    control_passed: bool | None
    """Whether a request that is known to be good was answered. None if none was sent."""

    @property
    def has_died(self) -> bool:
        return not self.has_finished or self.control_passed is False

    @property
    def control(self) -> Control:
        """Whether the job was working while its requests failed. Any good answer is a control."""
        # One that has lost most of its requests may have died without saying so.
        lost_most = self.lost >= FAILED_ROWS_TO_STOP and self.lost > self.gained > 0
        if self.has_died or lost_most:
            return "failed"
        return "passed" if self.gained or self.control_passed else "none"


def fault_of(error: RowError | None) -> Fault:
    """What has become of a request.

    A container that names an error has done its own retries, so that is its refusal.
    """
    if error is None:
        return "missing"
    return "rejected" if needs_control(error.cause) else error.cause
