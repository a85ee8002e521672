"""Which rows are blamed for a worker's crashes."""

import pytest

from shardwork.jobs.worker.poison_rows import CrashRecord, all_rows_crash, plan_retry

SEGFAULT, TIMEOUT, KILL = "Fatal Python error: Segmentation fault", "Timeout (0:05:00)!", ""


@pytest.mark.parametrize(
    ("crashes", "poison_rows", "suspects"),
    [
        ([([1, 2], SEGFAULT)], {}, {1, 2}),
        ([([1, 2], SEGFAULT), ([2], SEGFAULT)], {2: "worker_crash"}, {1}),
        ([([1], TIMEOUT)], {}, {1}),
        ([([1], TIMEOUT), ([1], TIMEOUT)], {1: "timeout"}, set()),
        ([([1, 2], KILL), ([1], KILL), ([1], KILL)], {}, {1, 2}),
        ([([1], KILL)] * 3, {1: "worker_crash"}, set()),
        ([([], KILL)], {}, set()),
    ],
)
def test_blame(crashes, poison_rows, suspects):
    plan = plan_retry([CrashRecord(rows, 0, trace) for rows, trace in crashes], 300)
    assert {row: error.cause for row, error in plan.poison_rows.items()} == poison_rows
    assert sorted(plan.suspect_batches) == [[row] for row in sorted(suspects)]


def test_all_rows_crash_only_if_no_call_has_returned():
    crashes = [CrashRecord([row], 0, SEGFAULT) for row in range(8)] * 2
    assert all_rows_crash(crashes, plan_retry(crashes, 300))
    assert not all_rows_crash([*crashes, CrashRecord([9], 1, SEGFAULT)], plan_retry(crashes, 300))


def test_a_crash_in_a_large_batch_is_narrowed_in_few_calls():
    crashes = [CrashRecord(list(range(8192)), 0, SEGFAULT)]
    batches = plan_retry(crashes, 300).suspect_batches
    assert (len(batches), [row for batch in batches for row in batch]) == (256, list(range(8192)))
    crashes.append(CrashRecord(batches[100], 100, SEGFAULT))
    assert plan_retry(crashes, 300).suspect_batches[:32] == [[row] for row in batches[100]]
