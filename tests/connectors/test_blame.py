"""The properties of the rule for blame, over all evidence."""

from typing import get_args

from hypothesis import given, settings
from hypothesis import strategies as st

from shardwork.connectors.blame import Control, Evidence, Fault, judge

FAULTS = {fault for literal in get_args(Fault) for fault in get_args(literal)}
PROVEN = {"corrupt", "invalid_record", "too_large", "archived"}

every_case = settings(max_examples=300)


def evidence(faults=FAULTS - PROVEN, **fixed):
    fields = {name: st.booleans() for name in Evidence._fields} | {
        "fault": st.sampled_from(sorted(faults)),
        "repeats": st.integers(0, 12),
        "control": st.sampled_from(get_args(Control)),
    }
    return st.builds(Evidence, **fields | {name: st.just(value) for name, value in fixed.items()})


@given(evidence(PROVEN))
def test_what_a_rows_bytes_prove_needs_nothing_else(known):
    assert judge(known) == "blame"


@every_case
@given(evidence())
def test_no_row_is_blamed_without_a_control_unless_the_job_accepts_any_failure(known):
    if judge(known) == "blame" and known.control != "passed":
        assert (known.control, known.fail_fast) == ("none", False)
        assert known.is_overdue or not known.has_success
        assert known.fault not in ("unavailable", "throttled", "no_access")


@given(evidence(control="passed"))
def test_nothing_stops_or_waits_while_a_control_passes(known):
    assert judge(known) in ("blame", "retry", "rest")


@every_case
@given(evidence(repeats=10, is_overdue=True, is_rested=True))
def test_every_fault_comes_to_an_end(known):
    assert judge(known) in ("blame", "stop")


@every_case
@given(evidence())
def test_less_doubt_never_acquits_a_row(known):
    surer = known._replace(
        repeats=known.repeats + 1, has_failure_near=False, is_flaky=False, is_rested=True
    )
    assert judge(known) != "blame" or judge(surer) == "blame"


@given(evidence({"throttled"}, is_rested=False))
def test_a_throttle_counts_only_with_the_quota_rested(known):
    assert judge(known) != "blame"


@given(evidence(repeats=1, control="passed", has_failure_near=True))
def test_a_fault_beside_another_must_repeat(known):
    assert judge(known) == "retry"
