"""Decides what a cloud job's unanswered requests mean: resubmit them, fail their rows, or stop."""

from typing import Literal, NamedTuple

from shardwork.connectors.blame import FAILED_ROWS_TO_STOP


class Losses(NamedTuple):
    """How one cloud job did."""

    ending: str | None
    isolated: bool
    """No request could take another down."""
    lost: int
    gained: int
    """Requests that were answered for the first time."""
    control_passed: bool | None
    """Whether a request that had been answered before was answered again. None if none was sent."""


def decide(
    losses: Losses, *, has_success: bool, fail_fast: bool
) -> Literal["resubmit", "fail", "stop"]:
    """What to do with the lost requests. `has_success` if the output has a successful row."""
    ending, isolated, lost, gained, control_passed = losses
    job_is_at_fault = ending == "aborted" or control_passed is False
    if ending == "cancelled" or (job_is_at_fault and not gained):
        return "stop"
    lost_many = lost >= FAILED_ROWS_TO_STOP
    # Where a job has lost most of its requests, it may have ended early without saying so.
    if job_is_at_fault or not isolated or (lost_many and lost > gained > 0):
        return "resubmit"
    if gained or control_passed or not fail_fast or (has_success and not lost_many):
        return "fail"
    return "stop"
