"""Input that moves, vanishes or is away for a while, and the verdict that a rerun gives."""

import os
import shutil
import threading
from collections import Counter
from itertools import count

import pytest

from shardwork import JobError, Stopped, TooManyFailures
from shardwork.connectors.errors import StoreError
from shardwork.jobs.commands.verify.verify import verify
from tests.support.drivers import Intercept
from tests.support.harness import (
    InProcessExecutor,
    changed,
    cli,
    echo_job,
    ended,
    errors,
    job_file,
    jsonl,
    listener_job,
    numbered,
    put,
    rows,
    run,
    started_tuned,
    tuned,
    wait_for,
    wav,
)


def before_unit(number, action):
    """An executor that does something just before it runs its nth unit."""
    units = iter(range(1000))
    return InProcessExecutor(lambda work: action() if next(units) == number else None)


def project(base, kind):
    if kind == "records":
        put(base / "in/a.jsonl", numbered(30, "a"))
        put(base / "in/deep/b.jsonl", numbered(20, "b"))
        return lambda at: echo_job(at, resources__unit_rows=8, input=f"{at}/in")
    for number in range(50):
        put(base / f"in/{number % 2}/{number}.wav", wav(0.01))
    return lambda at: listener_job(at, resources__unit_rows=8)


@pytest.mark.parametrize("kind", ["records", "recordings"])
@pytest.mark.parametrize("limit", [None, 12])
def test_a_moved_project_keeps_its_rows_and_their_sources(tmp_path, kind, limit):
    old, new = tmp_path / "old", tmp_path / "new"
    job_at = project(old, kind)
    run(job_at(old), limit=limit)
    before = rows(old / "out")
    old.rename(new)
    summary = run(job_at(new))
    assert (summary.rows, summary.processed, summary.removed) == (50, 50 - len(before), [])
    assert before.items() <= rows(new / "out").items()
    assert not any("old" in id for id in rows(new / "out"))
    assert verify(str(new / "out")).ok
    new.rename(old)
    assert run(job_at(old)).processed == 0


def test_a_moved_file_with_another_version_is_refused_by_name(tmp_path):
    old, new = tmp_path / "old", tmp_path / "new"
    job_at = project(old, "records")
    run(job_at(old))
    shutil.copytree(old, new)
    os.utime(new / "in/a.jsonl", (1, 1))
    with pytest.raises(Stopped, match=r"new/in/a\.jsonl") as refused:
        run(job_at(new), allow_change=True)
    assert refused.value.summary.rows == 50
    assert (
        run(changed(job_at(new), input={"uri": f"{new}/in", "on_change": "replace"})).processed
        == 30
    )
    assert len(rows(new / "out")) == 50
    assert verify(str(new / "out")).ok


def test_a_root_that_widens_or_whose_files_move_up_doubles_no_row(tmp_path):
    put(tmp_path / "in/night1/a.jsonl", numbered(5, "a"))
    job = echo_job(tmp_path)
    run(changed(job, input__uri=f"{tmp_path}/in/night1"))
    put(tmp_path / "in/night2/a.jsonl", numbered(5, "b"))
    with pytest.raises(JobError, match=r"input\.root"):
        run(job)
    assert run(job, allow_change=True).rows == 10
    (tmp_path / "in/night1/a.jsonl").rename(tmp_path / "in/a.jsonl")
    assert run(job).rows == 10


@pytest.mark.parametrize(("moved_to", "uri"), [("new", "new/deep"), ("in/v1", "in/v1")])
def test_files_at_other_paths_are_refused_with_the_root_that_keeps_them(tmp_path, moved_to, uri):
    job = project(tmp_path, "records")(tmp_path)
    run(job)
    (tmp_path / "in").rename(tmp_path / "away")
    (tmp_path / moved_to).parent.mkdir(exist_ok=True)
    (tmp_path / "away").rename(tmp_path / moved_to)
    for allow_change in (False, True):
        with pytest.raises(JobError, match=f"twice. Set input.root to {tmp_path / moved_to}/,"):
            run(changed(job, input=f"{tmp_path}/{uri}"), allow_change=allow_change)
    summary = run(
        changed(job, input={"uri": f"{tmp_path}/{uri}", "root": f"{tmp_path}/{moved_to}/"})
    )
    assert (summary.rows, summary.processed) == (50, 0)


def test_a_dangling_link_that_is_restored_is_read_by_the_next_run(tmp_path):
    put(tmp_path / "in/b.jsonl", numbered(20, "b"))
    (tmp_path / "in/a.jsonl").symlink_to(tmp_path / "target")
    job = echo_job(tmp_path, limits__max_failure_rate=0.5)
    assert run(job).causes == {"missing": 1}
    put(tmp_path / "target", numbered(5, "a"))
    assert "To read them, run the job" in run(job, retry=True).warnings[0]
    summary = run(job)
    assert (summary.succeeded, summary.failed, summary.processed) == (25, 0, 5)


def test_a_large_local_file_that_is_away_while_it_is_decoded_is_waited_for(tmp_path):
    for name in "ab":
        put(tmp_path / f"in/{name}.wav", wav(1))
    reads = count()

    def away(call):
        is_range = call.method == "read" and call.uri.endswith("b.wav") and call.arguments[0]
        if is_range and next(reads) == 0:
            raise StoreError("missing", "No such file")
        return call.proceed()

    stores = tuned(Intercept(away), media_head_bytes=1000, backoff_scale=0)
    assert run(listener_job(tmp_path), stores).succeeded == 2
    assert next(reads) > 1


def test_a_record_file_deleted_midway_leaves_the_output_incomplete(tmp_path, executor):
    gone = put(tmp_path / "in/a.jsonl", numbered(200, "a"))
    put(tmp_path / "in/b.jsonl", numbered(5, "b"))
    options = {"gate": f"{tmp_path}/gate", "journal": f"{tmp_path}/seen"}
    resources = {"unit_rows": 10, "workers": 1, "executor": executor}
    job = echo_job(tmp_path, backend__options=options, resources=resources)
    job = changed(job, limits__max_failure_rate=1)
    with started_tuned(job, {"recovery_seconds": 1}) as driver:
        wait_for((tmp_path / "seen").exists)
        gone.rename(tmp_path / "away")
        put(tmp_path / "gate", "")
        summary = ended(driver, 1)
    assert (summary["complete"], summary["failed"]) == (False, 0)
    assert "a.jsonl" in summary["error"]
    assert not verify(str(tmp_path / "out")).ok
    (tmp_path / "away").rename(gone)
    assert run(job).succeeded == 205


@pytest.mark.parametrize("unit", [0, 1])
def test_what_is_still_gone_at_the_next_listing_becomes_missing(tmp_path, unit):
    gone = put(tmp_path / "in/a.jsonl", numbered(20, "a"))
    put(tmp_path / "in/b.jsonl", numbered(5, "b"))
    job = echo_job(tmp_path, resources__unit_rows=10, limits__max_failure_rate=1)
    with pytest.raises(Stopped, match="could not be read to their end"):
        run(job, executor=before_unit(unit, gone.unlink))
    summary = run(job)
    assert (summary.complete, summary.succeeded) == (True, 5 + 10 * unit)
    assert summary.causes == {"missing": 2 - unit}


@pytest.mark.parametrize("kind", ["records", "recordings", "manifest"])
def test_an_input_folder_that_is_away_is_waited_for(tmp_path, kind):
    job = project(tmp_path, "records" if kind == "records" else "recordings")(tmp_path)
    if kind == "manifest":
        paths = sorted((tmp_path / "in").rglob("*.wav"))
        manifest = put(tmp_path / "a.jsonl", jsonl({"audio": str(path)} for path in paths))
        job = changed(job, input={"uri": str(manifest), "media": "audio"})

    def go_away():
        (tmp_path / "in").rename(tmp_path / "away")
        threading.Timer(0.4, (tmp_path / "away").rename, [tmp_path / "in"]).start()

    job = changed(job, limits__max_failure_rate=1)
    assert run(job, executor=before_unit(2, go_away)).succeeded == 50


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.jsonl.gz", "a.parquet"])
def test_a_dangling_link_is_a_failed_row(tmp_path, name):
    put(tmp_path / "in/b.jsonl", numbered(20))
    put(tmp_path / "in/empty.jsonl", "")
    (tmp_path / "in" / name).symlink_to(tmp_path / "nowhere")
    assert run(echo_job(tmp_path)).rows == 21
    assert errors(tmp_path / "out") == {name: "missing"}


@pytest.mark.parametrize("kind", ["records", "recordings"])
def test_a_reply_that_is_cut_short_is_not_the_end_of_a_file(s3, kind):
    s3.put("in/a.jsonl", numbered(50))
    s3.put("in/a.wav", wav(1))
    reads = Counter()

    def cut_every_other(call):
        reads[call.uri, call.method] += 1
        is_cut = call.method == "read" and "/in/a." in call.uri and reads[call.uri, "read"] % 2
        return call.proceed()[:100] if is_cut else call.proceed()

    job = echo_job(s3.uri) if kind == "records" else listener_job(s3.uri)
    run(job, tuned(Intercept(cut_every_other)))
    assert [row.get("samples") for row in s3.rows("out")] == (
        [None] * 50 if kind == "records" else [16000]
    )


def test_media_that_always_fails_gets_about_ten_requests(tmp_path):
    for number in range(80):
        put(tmp_path / f"in/{number}{'bad' * (number % 2)}.wav", wav(0.01))
    requests = Counter()

    def fail_the_bad(call):
        if call.method == "read" and "bad" in call.uri.rpartition("/")[2]:
            requests[call.uri] += 1
            raise StoreError("unavailable", "500")
        return call.proceed()

    job = listener_job(tmp_path, limits__max_failure_rate=0.5, resources__unit_rows=20)
    assert run(job, tuned(Intercept(fail_the_bad), backoff_scale=0)).causes == {"unavailable": 40}
    assert 400 <= requests.total() <= 440


def test_a_run_with_nothing_to_do_repeats_the_last_verdict(tmp_path):
    for number in range(40):
        put(tmp_path / f"in/{number}.wav", wav(0.01))
    job = listener_job(tmp_path)
    run(job)
    for name in "abcd":
        put(tmp_path / f"in/{name}.wav", "noise")
    for whose in ("this call's", "the last run's", "the last run's"):
        with pytest.raises(TooManyFailures, match=f"100.0% of {whose} rows"):
            run(job)
    assert run(changed(job, limits__max_failure_rate=1)).complete
    for name in "abcd":
        put(tmp_path / f"in/{name}.wav", wav(0.01))
    assert run(job, retry=True).failed == run(job).failed == 0


def test_a_good_night_is_not_failed_for_a_bad_one_before_it(tmp_path):
    put(tmp_path / "in/a.wav", "noise")
    with pytest.raises(TooManyFailures):
        run(listener_job(tmp_path))
    put(tmp_path / "in/b.wav", wav())
    assert [run(listener_job(tmp_path)).processed for _ in "12"] == [1, 0]


def test_a_limit_that_is_used_up_is_named(tmp_path):
    put(tmp_path / "in/a.jsonl", numbered(8, "a"))
    run(echo_job(tmp_path))
    put(tmp_path / "in/b.jsonl", numbered(8, "b"))
    result = cli("run", job_file(tmp_path, echo_job(tmp_path)), "--limit", 5)
    assert "--limit 5 counts the rows that the output already has (8)" in result.stderr
    assert "with any --limit raised" in result.stdout
