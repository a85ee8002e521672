"""The one rule for whether a fault counts against a row.

It does only if it follows that row while a control gets through. A control is another row, best one
that is known to be good, which is tried after the fault and in the same place. Readers, local
models, steps, endpoints and cloud batches gather the evidence in their own ways, and all ask
`judge`.
"""

from typing import Literal, NamedTuple

from shardwork.connectors.errors import Cause

Fault = Cause | Literal["throttled", "killed", "error_page", "no_access"]
"""What went wrong. `killed` is a worker's death that left no trace.

From an endpoint, an `error_page` is a reply that may be a proxy's or a maintenance page, and
`no_access` is one that is usually about the address, the credentials or the account.
"""

Control = Literal["passed", "failed", "none"]
"""`none` if no row is known to be good, and no other row that was tried has got through."""

Verdict = Literal["blame", "retry", "rest", "wait", "stop"]
"""Write the row as failed; try it again; try it once the quota has rested; wait or restart, and
count anew; or leave it pending."""

FAILED_ROWS_TO_STOP = 20
"""With no success at all, so many failed rows are enough to stop paying for more."""

_PROVEN_BY_THE_ROW: frozenset[Fault] = frozenset(
    {"corrupt", "invalid_record", "too_large", "archived"}
)
# These say nothing about a row by themselves, and may end without anything being fixed.
_TRANSIENT: frozenset[Fault] = frozenset({"unavailable", "throttled"})
# A fault that may be chance must follow the row more often.
_REPEATS_TO_BLAME: dict[Fault, int] = {
    "rejected": 1,
    "bad_response": 1,
    "error_page": 2,
    "missing": 2,
    "denied": 2,
    "model_error": 2,
    "timeout": 2,
    "worker_crash": 2,
    "killed": 3,
    "throttled": 3,
    "no_access": 4,
    "unavailable": 10,
}


class Evidence(NamedTuple):
    """What is known after a row has failed alone."""

    fault: Fault
    repeats: int
    """How often it has followed the row, this time included, since the verdict was last `wait`."""
    control: Control
    has_success: bool
    """Whether any row has ever got through here, in this run or an earlier one."""
    fail_fast: bool
    """False if the job accepts any failure rate."""
    is_overdue: bool = False
    """Whether the wait has outlasted its limit."""
    has_failure_near: bool = False
    """Whether a row that was tried just before or after it has failed too."""
    is_flaky: bool = False
    """Whether this fault has lately hit a row that is good."""
    is_rested: bool = True
    """For `throttled`: whether the quota had been unused for long enough to have room for it."""


def needs_control(fault: Fault) -> bool:
    """False for a fault that the row's own bytes prove."""
    return fault not in _PROVEN_BY_THE_ROW


def judge(evidence: Evidence) -> Verdict:
    """What to do about a row that has failed."""
    fault, control = evidence.fault, evidence.control
    if not needs_control(fault):
        return "blame"
    if control == "passed":
        return _judge_repeats(evidence)
    # What has never worked is more likely a mistake in the job than an outage.
    may_recover = evidence.has_success or control == "failed" or fault in _TRANSIENT
    if may_recover and not evidence.is_overdue:
        return "wait"
    is_maintenance = fault == "error_page" and evidence.has_success
    is_the_worlds = fault in _TRANSIENT or fault == "no_access" or is_maintenance
    if control == "none" and not evidence.fail_fast and not is_the_worlds:
        return _judge_repeats(evidence)
    return "stop"


def _judge_repeats(evidence: Evidence) -> Verdict:
    """Whether the fault has followed the row too often to be chance."""
    needed = _REPEATS_TO_BLAME[evidence.fault]
    if evidence.is_flaky:
        needed = _REPEATS_TO_BLAME["unavailable"]
    elif evidence.has_failure_near and evidence.control == "passed":
        needed = max(needed, 2)
    if evidence.repeats < needed:
        return "retry"
    return "rest" if evidence.fault == "throttled" and not evidence.is_rested else "blame"


def no_success_message(example: object) -> str:
    """Why a run stops on the verdict `stop` with no control."""
    return (
        "Every row that was tried has failed, so they stay pending. Fix the cause, or set "
        f"limits.max_failure_rate to 1 to write them as failed rows. {example}"
    )
