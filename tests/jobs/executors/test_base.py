"""`drain`, which collects what the workers still hold when a whole run stops."""

from shardwork.connectors.ratelimit.coordinator import Usage
from shardwork.jobs.executors.base import drain
from shardwork.jobs.messages import Abort, InputChanged, PartialResult, UnitResult
from shardwork.jobs.output.counts import RowCounts


def result(unit, requests=0):
    return UnitResult(unit, f"staged/{unit}", True, RowCounts(1), RowCounts(1), Usage(requests))


def stopped(unit, rows_done=None, requests=0):
    return PartialResult(unit, f"stopped in {unit}", rows_done, Usage(requests))


def drained(outcomes, started):
    """What `drain` yields, and the outcomes that it did not wait for."""
    remaining = iter(outcomes)
    return list(drain(remaining, lambda: set(started))), list(remaining)


def test_without_a_stop_every_outcome_passes():
    outcomes = [result("a"), InputChanged("c", "file"), Abort("broken"), result("b")]
    assert drained(outcomes, "ab") == (outcomes, [])


def test_a_stop_waits_for_the_running_units_and_no_others():
    outcomes = [result("a"), stopped("b"), result("c"), result("d"), result("not started")]
    assert drained(outcomes, "abcd") == (
        [result("a"), result("c"), result("d"), stopped("b")],
        [result("not started")],
    )


def test_a_stop_with_nothing_else_running_waits_for_nothing():
    assert drained([stopped("a"), result("b")], "a") == ([stopped("a")], [result("b")])


def test_other_stopped_units_give_their_rows_and_the_first_stop_has_the_latest_usage():
    outcomes = [stopped("a", requests=1), stopped("b", result("b"), 9), stopped("c", requests=5)]
    assert drained(outcomes, "abc") == ([result("b"), stopped("a", requests=9)], [])


def test_an_abort_or_the_end_of_the_outcomes_ends_the_wait():
    assert drained([stopped("a"), Abort("broken"), result("b")], "ab") == (
        [stopped("a")],
        [result("b")],
    )
    assert drained([stopped("a")], "ab") == ([stopped("a")], [])
