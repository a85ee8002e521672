"""The progress line, in simulated time."""

import io

import pytest

from shardwork.jobs.monitoring.progress import Progress
from shardwork.jobs.output.counts import RowCounts


def line_after(pauses):
    """Ten rows land after each pause but the last."""
    now = 0.0
    progress = Progress(io.StringIO(), clock=lambda: now)
    progress.begin(lambda: (10_000, True), "1 worker")
    for pause in pauses[:-1]:
        now += pause
        progress.advance(RowCounts(rows=10), 10)
    now += pauses[-1]
    return progress.line()


@pytest.mark.parametrize(
    ("pauses", "ending"),
    [
        ([90], "0/10,000 rows, 0 failed, 0:01:30 so far"),
        ([1] * 100 + [10], "1,000/10,000 rows, 0 failed, 10.0 rows/s, 0:15:00 left"),
        ([1] * 100 + [65], "1,000/10,000 rows, 0 failed, waiting 0:01:05 for the next rows"),
        # Slow units, also where fifty workers commit together.
        ([100] * 3 + [150], " left"),
        ([100, *[0] * 49] * 3 + [150], " left"),
        ([100] * 3 + [400], "0 failed, waiting 0:06:40 for the next rows"),
        # Rows that land end the wait, and one long outage does not hide the next.
        ([1] * 100 + [65, 1], " left"),
        ([1, 7200, 1, 700], "0 failed, waiting 0:11:40 for the next rows"),
    ],
)
def test_a_run_that_stands_still_shows_its_wait_in_place_of_a_rate(pauses, ending):
    assert line_after(pauses).endswith(ending)
