"""Row counts and the failure rate."""

from shardwork.jobs.output.counts import RowCounts


def test_archived_rows_are_outside_the_failure_rate():
    counts = RowCounts(1000, {"archived": 900, "corrupt": 5})
    assert counts.failure_rate == 0.05
    assert not counts.should_stop(0.01)
