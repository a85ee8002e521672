"""A fault counts against a row only if it follows that row while a good one gets through."""

from collections import Counter

import pytest

from shardwork import Stopped
from tests.support.harness import (
    changed,
    cli,
    echo_job,
    ended,
    errors,
    job_file,
    journal,
    jsonl,
    listener_job,
    numbered,
    put,
    rows,
    run,
    started_tuned,
    tuned,
    wav,
)


def job_with(tmp_path, name, options=None, **settings):
    backend = {"class": f"tests.support.wearing:{name}", "options": options or {}}
    return changed(echo_job(tmp_path, backend=backend), **settings)


def test_a_model_that_leaks_is_restarted_and_blames_no_row(tmp_path, executor):
    put(tmp_path / "in/a.jsonl", numbered(512))
    options = {"how": "kill", "rows": 128, "journal": f"{tmp_path}/seen"}
    resources = {"unit_rows": 256, "workers": 1, "executor": executor}
    job = job_with(tmp_path, "WearsOut", options, resources=resources)
    result = cli("run", job_file(tmp_path, job))
    assert result.returncode == 0, result.stderr
    assert (len(rows(tmp_path / "out")), errors(tmp_path / "out")) == (512, {})
    assert "leaking memory" in result.stderr
    assert len({process for process, _ in journal(tmp_path / "seen")}) <= 6


@pytest.mark.slow
def test_a_leak_is_outlasted_where_units_travel_together(tmp_path, executor):
    for number in range(12):
        put(tmp_path / f"in/{number}.jsonl", numbered(20_000, f"{number}-"))
    resources = {"workers": 1, "executor": executor}
    job = job_with(tmp_path, "WearsOut", {"how": "kill", "rows": 50_000}, resources=resources)
    with started_tuned(job) as driver:
        assert ended(driver)["succeeded"] == 240_000


@pytest.mark.parametrize("max_failure_rate", [0.1, 1])
@pytest.mark.parametrize(("how", "lasts"), [("raise", 9), ("raise", 20), ("oom", 20)])
def test_a_worker_that_wears_out_otherwise_blames_no_row(tmp_path, how, lasts, max_failure_rate):
    put(tmp_path / "in/a.jsonl", numbered(50, **{"raise": [30]}))
    job = job_with(tmp_path, "WearsOut", {"how": how, "rows": lasts}, resources__unit_rows=25)
    job = changed(job, backend__batch_size=4, limits__max_failure_rate=max_failure_rate)
    summary = run(job)
    assert summary.complete
    assert errors(tmp_path / "out") == {"30": "model_error"}


@pytest.mark.parametrize("calls", [1, 2, 3])
def test_even_a_worker_that_lasts_a_few_calls_gets_every_row_done(tmp_path, calls):
    put(tmp_path / "in/a.jsonl", numbered(10))
    job = job_with(tmp_path, "WearsOut", {"how": "raise", "rows": calls}, backend__batch_size=1)
    assert run(changed(job, resources__unit_rows=10)).succeeded == 10


@pytest.mark.parametrize("bad", [0, 5, 39])
def test_a_row_that_breaks_the_model_for_all_others_fails_alone(tmp_path, bad):
    put(tmp_path / "in/a.jsonl", numbered(40, **{"raise": [bad]}))
    run(job_with(tmp_path, "BrokenByARow", resources__unit_rows=40))
    assert (len(rows(tmp_path / "out")), errors(tmp_path / "out")) == (
        40,
        {str(bad): "model_error"},
    )


@pytest.mark.parametrize("max_failure_rate", [0.1, 1])
def test_an_outage_of_the_models_own_service_is_waited_out(tmp_path, max_failure_rate):
    put(tmp_path / "in/a.jsonl", numbered(60))
    options = {"clock": f"{tmp_path}/clock", "down_at": "30", "seconds": 0.5}
    job = job_with(tmp_path, "NeedsAService", options, resources__unit_rows=20)
    job = changed(job, limits__max_failure_rate=max_failure_rate)
    assert run(job, tuned(recovery_seconds=60)).succeeded == 60


def test_a_longer_outage_leaves_the_rest_pending(tmp_path):
    put(tmp_path / "in/a.jsonl", numbered(60))
    options = {"clock": f"{tmp_path}/clock", "down_at": "30", "seconds": 1000}
    job = job_with(tmp_path, "NeedsAService", options, resources__unit_rows=20)
    with pytest.raises(Stopped, match=r"stay pending.*service is down") as stopped:
        run(changed(job, limits__max_failure_rate=1))
    assert (stopped.value.summary.failed, stopped.value.summary.succeeded) == (0, 20)


def test_a_model_that_raises_on_every_row_fails_none_unless_any_rate_is_accepted(tmp_path):
    put(tmp_path / "in/a.jsonl", numbered(30, **{"raise": range(30)}))
    with pytest.raises(Stopped, match=r"Every row that was tried.*told to fail") as stopped:
        run(echo_job(tmp_path))
    assert (stopped.value.summary.rows, stopped.value.summary.pending) == (0, 30)
    assert run(echo_job(tmp_path, limits__max_failure_rate=1)).causes == {"model_error": 30}


def test_rows_from_elsewhere_are_tried_when_the_first_all_fail(tmp_path):
    put(tmp_path / "in/a.jsonl", numbered(200, **{"raise": range(60)}))
    summary = run(echo_job(tmp_path, resources__unit_rows=20, limits__max_failure_rate=0.5))
    assert (summary.succeeded, summary.failed) == (140, 60)


def test_a_row_that_only_raises_costs_no_restart_and_no_good_row_runs_again(tmp_path):
    put(tmp_path / "in/a.jsonl", numbered(40, **{"raise": [3, 4, 20]}))
    options = {"journal": f"{tmp_path}/seen"}
    run(
        echo_job(tmp_path, backend__options=options, backend__batch_size=1, resources__unit_rows=40)
    )
    times = Counter(id for _, id in journal(tmp_path / "seen"))
    assert times == {str(row): 2 if row in (3, 4, 20) else 1 for row in range(40)}


@pytest.mark.parametrize("hangs", [1, pytest.param(9, marks=pytest.mark.slow)])
def test_loading_has_a_time_limit(tmp_path, executor, hangs):
    put(tmp_path / "in/a.jsonl", numbered(8))
    job = job_with(tmp_path, "HangsOnRestart", {"loads": f"{tmp_path}/loads", "hangs": hangs})
    job = changed(job, limits__row_timeout=0.4, resources={"workers": 1, "executor": executor})
    with started_tuned(job, {"min_load_seconds": 1}) as driver:
        stdout, stderr = driver.communicate(timeout=200)
    assert "Waiting up to 4 s for the model to load" in stderr
    assert driver.returncode == (hangs > 1), stderr
    assert ('"succeeded": 8' if hangs == 1 else "hung 2 times while loading the model") in stdout


def recordings(tmp_path):
    for tenths in range(1, 7):
        put(tmp_path / f"in/{tenths}.wav", wav(tenths / 10))
    return listener_job(tmp_path, backend__class="tests.support.wearing:Timer")


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["python", "http"])
def test_a_clean_function_that_hangs_crashes_or_raises_costs_one_row(
    tmp_path, executor, backend, http
):
    job = recordings(tmp_path)
    if backend == "http":
        http.answer = lambda request: {"text": str(len(request.body) // 3200)}
        job = changed(job, backend={"type": "http", "url": http.url}, resources__unit_rows=2)
    job = changed(job, clean=["tests.support.wearing:fragile_clean"], resources__executor=executor)
    job = changed(job, limits={"row_timeout": 2, "max_failure_rate": 0.6})
    result = cli("run", job_file(tmp_path, job))
    assert result.returncode == 0, result.stderr
    expected = {"2.wav": "timeout", "3.wav": "worker_crash", "4.wav": "model_error"}
    assert errors(tmp_path / "out") == expected
    assert [rows(tmp_path / "out")[f"{n}.wav"]["text"] for n in "156"] == ["<1>", "<5>", "<6>"]


def test_a_clean_function_that_waits_for_ever_just_after_the_model_is_timed_out(tmp_path):
    job = changed(recordings(tmp_path), clean=["tests.support.wearing:sleepy_clean"])
    job = changed(job, limits={"row_timeout": 1, "max_failure_rate": 0.6})
    assert "while running the steps" in cli("run", job_file(tmp_path, job)).stderr
    assert errors(tmp_path / "out") == {"2.wav": "timeout"}


def test_a_clean_function_that_always_raises_fails_no_row(tmp_path):
    with pytest.raises(Stopped, match="no word list") as stopped:
        run(changed(recordings(tmp_path), clean=["tests.support.wearing:broken_clean"]))
    assert (stopped.value.summary.rows, stopped.value.summary.pending) == (0, 6)


def test_a_manifest_whose_paths_are_all_wrong_fails_no_row(tmp_path):
    put(tmp_path / "in/a.jsonl", jsonl({"audio": f"{row}.wav"} for row in range(5)))
    job = listener_job(tmp_path, input__media="audio")
    with pytest.raises(Stopped, match=r"Every row that was tried.*\.wav"):
        run(job)
    assert run(changed(job, limits__max_failure_rate=1)).causes == {"missing": 5}


@pytest.mark.slow
def test_a_unit_may_hold_over_2_gib_of_answers(tmp_path):
    put(tmp_path / "in/a.jsonl", numbered(8192, **{"raise": [100]}))
    options = {"tag": "x" * 270_000}
    summary = run(echo_job(tmp_path, backend__options=options, resources__unit_rows=8192))
    assert (summary.succeeded, summary.failed) == (8191, 1)
