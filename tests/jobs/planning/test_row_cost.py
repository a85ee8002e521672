"""Units and batches are sized by what a row turns out to cost."""

from dataclasses import replace

import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardwork import Stopped
from shardwork.inference.unit_size import UnitSize
from shardwork.jobs.monitoring.timing import Timing
from tests.support.harness import (
    InProcessExecutor,
    changed,
    echo_job,
    invoke,
    listener_job,
    numbered,
    put,
    run,
    wav,
)


class Costing(InProcessExecutor):
    """Reports so many seconds a row, and a warm-up on the first unit."""

    def __init__(self, seconds):
        super().__init__()
        self.seconds = seconds

    def run(self, context, work_items, pool):
        for number, result in enumerate(super().run(context, work_items, pool)):
            seconds = self.seconds * result.processed.rows + (60 if number == 0 else 0)
            yield replace(result, timing=Timing(answering=seconds), preprocessing=0)


def part_sizes(output):
    return [pq.read_metadata(part).num_rows for part in sorted(output.glob("part-*"))]


def job_of(folder, count, model="Sizes", **settings):
    put(folder / "in/a.jsonl", numbered(count))
    return echo_job(folder, backend__class=f"tests.support.models:{model}", **settings)


@pytest.mark.parametrize(
    ("count", "seconds", "low", "high"),
    [(4000, 0.1, 100, 100), (4000, 0.003, 400, 500), (300_000, 1e-6, 50_000, 75_000)],
)
def test_units_take_some_seconds_at_the_measured_cost(tmp_path, count, seconds, low, high):
    assert run(job_of(tmp_path, count), executor=Costing(seconds)).succeeded == count
    sizes = part_sizes(tmp_path / "out")
    assert low <= max(sizes) <= high
    assert len(sizes) <= count / low + 12
    assert invoke("verify", tmp_path / "out").returncode == 0


def test_slow_recordings_get_small_units(tmp_path):
    for number in range(200):
        put(tmp_path / f"in/{number}.wav", wav(0.01))
    assert run(listener_job(tmp_path), executor=Costing(2)).succeeded == 200
    assert max(part_sizes(tmp_path / "out")) == 5


def test_unit_rows_is_kept_to(tmp_path):
    run(job_of(tmp_path, 3000, resources__unit_rows=1000))
    assert part_sizes(tmp_path / "out") == [1000] * 3


@pytest.mark.parametrize("limit", [5, 500])
def test_a_limit_leaves_the_rest_planned_and_in_large_units(tmp_path, limit):
    job = job_of(tmp_path, 8000)
    assert run(job, executor=Costing(1e-6), limit=limit).pending == 8000 - limit
    assert run(job).processed == 8000 - limit
    assert len(part_sizes(tmp_path / "out")) <= 13


def test_a_run_that_stops_during_the_trial_counts_every_row_as_pending(tmp_path):
    with pytest.raises(Stopped, match="no weights") as stopped:
        run(job_of(tmp_path, 8000, "FailsToLoad"))
    assert stopped.value.summary.pending == 8000


@pytest.mark.parametrize(
    ("model", "batch_size", "largest"),
    [
        ("Sizes", None, 64),
        ("Sizes", 3000, 3000),
        ("ArrowSizes", None, 8192),
        ("ArrowSizes", 10, 10),
    ],
)
def test_only_an_arrow_classs_batches_grow_by_themselves(tmp_path, model, batch_size, largest):
    job = job_of(tmp_path, 40_000, model, backend__batch_size=batch_size)
    run(changed(job, resources__unit_rows=10_000))
    assert max(pq.read_table(tmp_path / "out")["size"].to_pylist()) == largest


@given(total=st.integers(1, 3000), workers=st.integers(1, 64))
def test_a_small_corpus_gives_every_worker_a_unit(total, workers):
    rows = UnitSize(16, 8192, 1 << 20, workers).for_corpus(total).rows(total)
    assert -(-total // rows) >= min(workers, total)
