"""What a unit's crashes say about its rows."""

import pytest

from shardwork.jobs.worker.poison_rows import CrashRecord, crashes_outside_rows, plan_retry

SEGFAULT, TIMEOUT, KILL = "Fatal Python error: Segmentation fault", "Timeout (0:05:00)!", ""


def crash(rows, trace=SEGFAULT, phase="run", calls=0, **fields):
    return CrashRecord(rows, calls, trace, phase, **fields)


@pytest.mark.parametrize(
    ("crashes", "suspect"),
    [
        ([crash([1, 2])], None),
        ([crash([1, 2]), crash([2])], (2, "worker_crash", 1)),
        # Only a death in a fresh worker, just after a control, counts as a repeat.
        ([crash([1], TIMEOUT)] * 2, (1, "timeout", 1)),
        ([crash([1], KILL), *[crash([1], KILL, "trial")] * 2], (1, "killed", 3)),
        (
            [crash([1]), crash([1], phase="trial"), crash([], phase="control")],
            (1, "worker_crash", 1),
        ),
        ([crash([1]), crash([], phase="control", calls=1, has_answered=True)], None),
    ],
)
def test_the_evidence_against_a_row(crashes, suspect):
    plan = plan_retry(crashes, 300)
    assert (plan.suspect and (plan.suspect.row, *plan.suspect[2:4])) == suspect
    assert not plan.poison_rows


def test_a_verdict_outlasts_later_crashes():
    plan = plan_retry(
        [crash([1], TIMEOUT), crash([1], TIMEOUT, "trial"), crash([5], blamed=1)], 300
    )
    assert {row: error.cause for row, error in plan.poison_rows.items()} == {1: "timeout"}
    assert plan.suspect.row == 5


def test_a_kill_in_an_old_worker_leaves_its_batch_whole():
    plan = plan_retry([crash([1, 2, 3], KILL, has_answered=True)], 300)
    assert plan.suspect_batches == [[1, 2, 3]]
    assert plan.max_batch_size > 3


def test_only_deaths_with_no_progress_stop_the_run():
    assert crashes_outside_rows([crash([], KILL)] * 6)
    assert not crashes_outside_rows([crash([], KILL, calls=3), crash([], KILL, "bystander")] * 20)


def test_a_crash_in_a_large_batch_is_narrowed_in_few_calls():
    crashes = [CrashRecord(list(range(8192)), 0, SEGFAULT)]
    batches = plan_retry(crashes, 300).suspect_batches
    assert (len(batches), [row for batch in batches for row in batch]) == (256, list(range(8192)))
    crashes.append(CrashRecord(batches[100], 100, SEGFAULT))
    assert plan_retry(crashes, 300).suspect_batches[:32] == [[row] for row in batches[100]]
