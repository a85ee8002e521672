"""JSON Lines give the same rows on the fast path as on the general one."""

import tempfile
from pathlib import Path

import pyarrow.parquet as pq
from hypothesis import example, given, settings
from hypothesis import strategies as st

from shardwork.jobs.worker.preprocess import preprocess
from tests.support.harness import InProcessExecutor, echo_job, put, run, tuned

PLAIN = '{"id": "a", "k": 1}'
LINES = [
    PLAIN,
    '{"id": "é\\n", "k": "2", "n": 123456789012345678901234567890}',
    '{"id": 7, "k": null}\r',
    '{"id": 18446744073709551616}',
    ' {"id": "b", "k": [1.10]}',
    '{"id": 1.10}',
    '{"id": ""}',
    '{"id": true}',
    '{"id": "\\ud800"}',
    '{"id": "c", "k": NaN}',
    '{"id": "d", "do": "raise"}',
    '\ufeff{"id": "e"}',
    "[]",
    '{"id": "f"} {"id": "g"}',
    "",
]
EACH_TWICE = [line for line in LINES for _ in range(2)]


class PathRecorder(InProcessExecutor):
    """Records whether each unit takes the fast path, which alone keeps the decoded records."""

    def run(self, context, work_items, pool):
        work_items = list(work_items)
        self.fast = [preprocess(context, work, None).decoded is not None for work in work_items]
        return super().run(context, work_items, pool)


def run_on_path(job, *, fast):
    """The output, and for each unit whether it took the fast path."""
    executor = PathRecorder()
    run(job, tuned(jsonl_fast_path=fast), executor, overwrite=True)
    return pq.read_table(job["output"]).drop_columns("processed_at"), executor.fast


@settings(max_examples=30)
@given(
    lines=st.lists(st.sampled_from(LINES), min_size=1, max_size=12),
    keep=st.sampled_from([["k"], {"k": "int64"}]),
    id=st.sampled_from(["id", None]),
)
@example(lines=EACH_TWICE, keep=["k"], id="id")
@example(lines=EACH_TWICE, keep=["k"], id=None)
@example(lines=EACH_TWICE, keep={"k": "int64"}, id="id")
@example(lines=EACH_TWICE, keep={"k": "int64"}, id=None)
def test_the_fast_path_gives_the_rows_of_the_general_path(lines, keep, id):
    with tempfile.TemporaryDirectory() as folder:
        put(Path(folder, "in/a.jsonl"), "\n".join([PLAIN, PLAIN, *lines]))
        job = echo_job(
            folder,
            input__keep=keep,
            input__id=id,
            resources__unit_rows=2,
            limits__max_failure_rate=1,
        )
        actual, took_fast_path = run_on_path(job, fast=True)
        expected, reference_took_fast_path = run_on_path(job, fast=False)
    assert actual == expected
    assert not any(reference_took_fast_path)
    # A unit has two lines, and the first three kinds of line need nothing special.
    assert took_fast_path[0]
    if lines == EACH_TWICE:
        assert took_fast_path[1:4] == [True] * 3
        assert not all(took_fast_path)
