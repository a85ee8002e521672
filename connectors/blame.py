"""The one rule for whether a fault counts against a row.

It does only if it follows that row while a control gets through. A control is another row, best one
that is known to be good, which is tried after the fault and in the same place. Readers, local
models, `clean`, endpoints and cloud batches gather the evidence in their own ways, and all ask
`judge`.
"""

from typing import Literal, NamedTuple

from shardwork.connectors.errors import Cause

Fault = Cause | Literal["throttled", "killed"]
"""What went wrong. `killed` is a worker's death that left no trace."""

Control = Literal["passed", "failed", "none"]
"""`none` if no row is known to be good, and no other row that was tried has got through."""

Verdict = Literal["blame", "retry", "wait", "stop"]
"""Write the row as failed; try it again; wait or restart, and count anew; or leave it pending."""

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
    "missing": 2,
    "denied": 2,
    "model_error": 2,
    "timeout": 2,
    "worker_crash": 2,
    "killed": 3,
    "throttled": 3,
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


def needs_control(fault: Fault) -> bool:
    """False for a fault that the row's own bytes prove."""
    return fault not in _PROVEN_BY_THE_ROW


def judge(evidence: Evidence) -> Verdict:
    """What to do about a row that has failed."""
    fault, repeats, control, has_success, fail_fast, is_overdue = evidence
    if not needs_control(fault):
        return "blame"
    follows_the_row: Verdict = "blame" if repeats >= _REPEATS_TO_BLAME[fault] else "retry"
    if control == "passed":
        return follows_the_row
    # What has never worked is more likely a mistake in the job than an outage.
    may_recover = has_success or control == "failed" or fault in _TRANSIENT
    if may_recover and not is_overdue:
        return "wait"
    if control == "none" and not fail_fast and fault not in _TRANSIENT:
        return follows_the_row
    return "stop"


def no_success_message(example: object) -> str:
    """Why a run stops on the verdict `stop` with no control."""
    return (
        "Every row that was tried has failed, so they stay pending. Fix the cause, or set "
        f"limits.max_failure_rate to 1 to write them as failed rows. {example}"
    )
