"""What a cloud job's lost requests mean: send them again, fail their rows, or stop."""

from typing import Literal, NamedTuple

from shardwork.connectors.ratelimit.coordinator import REFUSALS_TO_STOP

Verdict = Literal["again", "fail", "stop"]


class Losses(NamedTuple):
    ending: str | None
    alone: bool
    """No request could take another down."""
    lost: int
    gained: int
    """Requests that were answered for the first time."""
    witness: bool | None
    """Whether a request that had been answered before was answered again. None if none was sent."""


def judge(losses: Losses, has_success: bool, lands_all: bool) -> Verdict:
    """`has_success` if the output has a success. `lands_all` for a retry, or any failure rate."""
    ending, alone, lost, gained, witness = losses
    if ending == "cancelled" or (not gained and (ending == "aborted" or witness is False)):
        return "stop"
    many = lost >= REFUSALS_TO_STOP
    # Where a job has lost most of its requests, it may have broken off without saying so.
    if ending == "aborted" or not alone or witness is False or (many and lost > gained > 0):
        return "again"
    return "fail" if gained or witness or lands_all or (has_success and not many) else "stop"
