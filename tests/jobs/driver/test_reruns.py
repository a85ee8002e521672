"""What a second run does: nothing, the rest, a refusal, or a retry."""

import json
import os
import shutil

import pytest

import shardwork
from shardwork import JobError, Stopped, TooManyFailures
from shardwork.connectors.errors import SetupError
from shardwork.jobs.commands.status import job_to_retry, status
from tests.support import models
from tests.support.drivers import Intercept
from tests.support.endpoints import Reply
from tests.support.harness import (
    InProcessExecutor,
    changed,
    echo_job,
    errors,
    files,
    journal,
    listener_job,
    numbered,
    put,
    rows,
    run,
    tuned,
    wav,
)


@pytest.fixture
def job(tmp_path):
    put(tmp_path / "in/a.jsonl", numbered(10, "a"))
    put(tmp_path / "in/b.jsonl", numbered(2, "b"))
    put(tmp_path / "in/c.jsonl", numbered(2, "c"))
    return echo_job(tmp_path, resources__unit_rows=4, backend__options__journal=f"{tmp_path}/seen")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def parts(out):
    return {path: path.stat().st_mtime_ns for path in out.glob("part-*")}


def test_with_nothing_to_do_no_executor_starts_and_no_part_is_read(job, out, monkeypatch):
    run(job)
    starts, before, driver = InProcessExecutor.starts, parts(out), Intercept()
    monkeypatch.delattr(models, "Echo")
    summary = run(job, tuned(connect=driver))
    assert (summary.rows, summary.processed, summary.complete) == (14, 0, True)
    assert (InProcessExecutor.starts, parts(out)) == (starts, before)
    read = [call.uri for call in driver.calls if call.method == "read"]
    assert read
    assert not [uri for uri in read if "/part-" in uri]


def test_each_run_records_its_version(job, out):
    run(job, limit=4)
    run(job)
    run(job, retry=True)
    history = [json.loads(path.read_text()) for path in out.glob("_shardwork/history/*")]
    assert [entry["version"] for entry in history] == [shardwork.__version__] * 3


def test_only_new_files_are_run_and_the_uri_may_move_within_the_root(job, tmp_path, out):
    run(job)
    put(tmp_path / "in/tonight/d.jsonl", '{"id": null}')
    summary = run(changed(job, input__uri=f"{tmp_path}/in/tonight"))
    assert (summary.rows, summary.processed, summary.removed) == (15, 1, [])
    assert "tonight/d.jsonl#0" in rows(out)
    put(tmp_path / "elsewhere/e.jsonl", numbered(1))
    with pytest.raises(JobError, match=r"input\.root"):
        run(changed(job, input__uri=f"{tmp_path}/elsewhere"))


def test_pending_rows_outside_the_uri_are_left_alone(job, tmp_path, out):
    run(job, limit=1)
    summary = run(changed(job, input__uri=f"{tmp_path}/in/b.jsonl"))
    assert (summary.rows, summary.complete) == (3, False)
    assert "stay pending" in summary.warnings[0]
    assert run(job).rows == len(rows(out)) == 14


def test_limit_gives_the_model_exactly_that_many_rows(job, tmp_path, out):
    for limit in (3, 3, 9, 13):
        summary = run(job, limit=limit)
        assert summary.rows == len(rows(out)) == len(journal(tmp_path / "seen")) == limit
        assert (summary.complete, summary.pending) == (False, 14 - limit)
        assert not (out / "_SUCCESS").exists()
    assert run(job).processed == 1
    assert (out / "_SUCCESS").exists()


def test_a_changed_file_waits_for_a_choice(job, tmp_path, out):
    run(job)
    put(tmp_path / "in/b.jsonl", numbered(3, "B"))
    put(tmp_path / "in/d.jsonl", numbered(1, "d"))
    with pytest.raises(Stopped, match=r"in/b\.jsonl.*replace.*keep") as stopped:
        run(job)
    assert stopped.value.summary.processed == 1
    assert run(changed(job, input__on_change="replace")).processed == 3
    assert {id for id in rows(out) if id[0] != "a"} == {"B0", "B1", "B2", "c0", "c1", "d0"}

    put(tmp_path / "in/c.jsonl", numbered(5, "C"))
    assert run(changed(job, input__on_change="keep")).processed == 0
    (tmp_path / "in/d.jsonl").unlink()
    summary = run(job)
    assert (summary.rows, summary.changed, summary.removed) == (16, [], [f"{tmp_path}/in/d.jsonl"])


def test_a_change_is_seen_in_every_store(store):
    store.put("in/a.wav", wav(0.1, level=0.1))
    run(listener_job(store.uri))
    store.put("in/a.wav", wav(0.1, level=0.9))
    run(listener_job(store.uri, input__on_change="replace"))
    assert [round(row["peak"], 1) for row in store.rows("out")] == [0.9]


def test_a_file_that_changes_while_it_is_read_commits_nothing(job, tmp_path, out):
    def change_the_file(work):
        put(tmp_path / "in/a.jsonl", numbered(11, "A"))

    with pytest.raises(Stopped, match="changed while being read"):
        run(job, executor=InProcessExecutor(before_unit=change_the_file))
    assert rows(out).keys() == {"b0", "b1", "c0", "c1"}
    assert run(job).rows == 15


def test_other_settings_are_refused_and_shown(job, out):
    run(job, limit=4)
    run(changed(job, backend__batch_size=2, resources__workers=1, limits__row_timeout=9), limit=8)
    other = changed(job, backend__version="2")
    with pytest.raises(JobError, match=r'backend\.version: null -> "2"'):
        run(other)
    with pytest.raises(JobError, match="with more: int64"):
        run(changed(job, backend__class="tests.support.models:Wider"), allow_change=True)
    assert run(other, allow_change=True).processed == 6
    recorded = json.loads((out / "_shardwork/job.json").read_text())["changes"]
    assert [change["settings"] for change in recorded] == [{"backend.version": [None, "2"]}]
    assert (
        run(changed(job, backend__class="tests.support.models:Wider"), overwrite=True).processed
        == 14
    )
    assert all("more" in row for row in rows(out).values())


def test_anything_may_change_while_no_part_exists(job, out):
    with pytest.raises(Stopped, match="RuntimeError: no weights"):
        run(changed(job, backend={"class": "tests.support.models:FailsToLoad"}, input__keep=["do"]))
    assert status(str(out)).pending == 14
    assert run(job).succeeded == 14


def test_stored_defaults_outlive_a_change_of_default(job, out):
    run(job, limit=4)
    state = json.loads((out / "_shardwork/job.json").read_text())
    state["settings"]["backend.version"] = "an earlier default"
    put(out / "_shardwork/job.json", json.dumps(state))
    assert run(job).complete
    assert "an earlier default" in (out / "_shardwork/job.json").read_text()
    put(out / "_shardwork/job.json", json.dumps({**state, "format": 3}))
    with pytest.raises(JobError, match="newer Shardwork"):
        run(job)


@pytest.mark.parametrize(
    "mistake",
    [
        {"backend__class": "tests.support.models:Typo"},
        {"backend__class": "tests.support.models:Clashing"},
        {"backend__options": {"typo": 1}},
        {"resources__gpus_per_worker": 1},
        {"input__root": "/elsewhere"},
    ],
)
def test_a_mistake_with_overwrite_deletes_nothing(job, out, mistake):
    run(job)
    before = files(out)
    with pytest.raises(JobError):
        run(changed(job, **mistake), overwrite=True)
    assert files(out) == before


@pytest.mark.parametrize("name", ["notes.txt", "part-00000-000000.parquet", "sub/a.txt"])
def test_an_output_with_other_files_is_refused(job, out, name):
    put(out / name, "precious")
    with pytest.raises(JobError, match="did not write"):
        run(job, overwrite=True)
    assert files(out) == {out / name: b"precious"}


def test_an_output_that_holds_the_input_is_refused(job, tmp_path):
    with pytest.raises(JobError, match="holds the input"):
        run(changed(job, output=str(tmp_path)))


def test_a_moved_output_resumes_and_a_deleted_part_is_redone(job, tmp_path, out):
    run(job)
    moved = shutil.copytree(out, tmp_path / "moved", copy_function=shutil.copyfile)
    put(moved / ".DS_Store", "x")
    os.unlink(min(moved.glob("part-*")))
    assert not status(str(moved)).complete
    assert run(changed(job, output=str(moved))).processed == 4
    assert rows(moved).keys() == rows(out).keys()


def test_retry_replaces_only_the_chosen_failures(job, tmp_path, out):
    put(tmp_path / "in/a.jsonl", numbered(10, "a", **{"raise": [1, 7]}) + b"broken\n")
    job = changed(job, limits__max_failure_rate=1)
    run(job)
    before = rows(out)
    fixed = changed(job, backend__options__fixed=True)
    summary = run(fixed, retry=True, causes=["model_error"], allow_change=True)
    assert (summary.processed, summary.causes, summary.complete) == (2, {"invalid_record": 1}, True)
    assert {id for id, row in rows(out).items() if row != before[id]} == {"a1", "a7"}
    assert [id for _, id in journal(tmp_path / "seen")[-2:]] == ["a1", "a7"]

    put(tmp_path / "in/a.jsonl", numbered(11, "a"))
    with pytest.raises(Stopped, match="replace"):
        run(fixed, retry=True)
    assert len(rows(out)) == 15


def test_a_lost_plan_is_refused(job, tmp_path, out):
    run(job)
    put(tmp_path / "in/d.jsonl", numbered(1, "d"))
    run(job)
    for segment in sorted(out.glob("_shardwork/plan/*")):
        segment.unlink()
        with pytest.raises(Stopped, match="plan"):
            run(job)
    assert run(job, overwrite=True).rows == len(rows(out)) == 15


def test_a_full_output_is_not_emptied_for_replacements(job, tmp_path, out):
    run(job)
    put(tmp_path / "in/a.jsonl", numbered(3, "A"))
    summary = run(changed(job, input__on_change="replace"), limit=5)
    assert (summary.rows, summary.complete) == (14, False)


def test_a_kept_file_cannot_be_retried_but_can_still_be_replaced(job, tmp_path, out):
    put(tmp_path / "in/a.jsonl", numbered(10, "a", **{"raise": [1]}))
    run(job)
    put(tmp_path / "in/a.jsonl", numbered(3, "A"))
    run(changed(job, input__on_change="keep"))
    assert "cannot be retried" in run(job, retry=True).warnings[0]
    os.unlink(min(out.glob("part-*")))
    assert run(changed(job, input__on_change="replace")).rows == 7


def test_recordings_and_manifest_rows_never_share_an_output(tmp_path):
    put(tmp_path / "in/a.wav", wav())
    run(listener_job(tmp_path))
    with pytest.raises(JobError, match="cannot mix"):
        run(listener_job(tmp_path, input__media="audio"), retry=True, allow_change=True)


def test_retry_takes_a_repaired_recording(tmp_path, out):
    put(tmp_path / "in/a.wav", wav())
    put(tmp_path / "in/b.wav", "broken")
    run(listener_job(tmp_path, limits__max_failure_rate=1))
    put(tmp_path / "in/b.wav", wav())
    stored, state = (
        job_to_retry(str(out), []).model_dump(),
        (out / "_shardwork/job.json").read_text(),
    )
    assert run(stored, retry=True).processed == 1
    assert (out / "_shardwork/job.json").read_text() == state
    assert not errors(out)
    assert run(listener_job(tmp_path)).changed == []


def test_the_failure_rate(tmp_path, out):
    put(tmp_path / "in/a.jsonl", numbered(1000, **{"raise": range(0, 1000, 2)}))
    job = echo_job(tmp_path, resources__unit_rows=50)
    with pytest.raises(TooManyFailures, match=r"50\.0% of this call's") as early:
        run(job)
    assert (early.value.summary.rows, early.value.summary.complete) == (200, False)
    assert run(changed(job, limits__max_failure_rate=0.5)).complete
    with pytest.raises(TooManyFailures, match="of the last run's"):
        run(job)
    with pytest.raises(TooManyFailures) as retried:
        run(job, retry=True)
    assert retried.value.summary.processed == 500
    put(tmp_path / "in/b.jsonl", numbered(1, "b"))
    assert run(job).processed == 1


def test_secrets_are_not_stored_or_compared(tmp_path, out):
    put(tmp_path / "in/a.jsonl", numbered(2, **{"raise": [1]}))
    job = echo_job(
        tmp_path, backend__options={"api_key": "hunter22", "tag": None}, limits__max_failure_rate=1
    )
    run(job)
    assert "key <secret>" in rows(out)["1"]["error_message"]
    assert not any(b"hunter22" in data for data in files(out).values())
    assert run(changed(job, backend__options__api_key="another")).complete
    with pytest.raises(SetupError, match="secrets"):
        job_to_retry(str(out), [])
    assert job_to_retry(str(out), ["backend.options.api_key=x"]).backend.options["api_key"] == "x"

    run(changed(job, backend__options={"tag": "https://host/x?sig=1"}), overwrite=True)
    with pytest.raises(SetupError, match="secrets"):
        job_to_retry(str(out), [])


def test_a_retry_of_files_that_stops_midway_keeps_the_other_failed_rows(tmp_path, http):
    for name in "abcd":
        put(tmp_path / f"in/{name}.wav", wav())
    job = http.job(tmp_path, "transcribe", resources__unit_rows=4, limits__max_failure_rate=1)
    http.answer = lambda request: Reply(400, {"error": "no"})
    assert run(job).failed == 4
    http.answer = lambda request: {"text": "heard"}
    with pytest.raises(Stopped, match="max_requests"):
        run(changed(job, limits__max_requests=1), retry=True)
    assert (len(rows(tmp_path / "out")), len(errors(tmp_path / "out"))) == (4, 3)
