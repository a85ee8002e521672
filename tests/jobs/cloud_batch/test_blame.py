"""A batch service's row fails only while a control gets through in the same cloud job."""

import json
import os

import pytest

from shardwork import Stopped, TooManyFailures
from tests.jobs.cloud_batch.test_cloud_batch import check_complete
from tests.support.batch_services import echo
from tests.support.harness import changed, errors, numbered, put, rows, run, wav

BROKEN_MODELS = {
    "raises": (500, b"no model"),
    "names an error": (200, b'{"error": {"cause": "model_error", "message": "CUDA error"}}'),
    "sends a page": (200, b"<html>Down for maintenance</html>"),
    "sends other JSON": (200, b'{"status": "loading"}'),
}


@pytest.fixture(params=["transform", pytest.param("prediction", marks=pytest.mark.slow)])
def service(request):
    return request.getfixturevalue(request.param)


@pytest.mark.parametrize("fault", BROKEN_MODELS)
def test_a_model_that_breaks_overnight_fails_no_row(tmp_path, transform, fault):
    put(tmp_path / "in/a.jsonl", numbered(2))
    job = transform.job(tmp_path, backend__response={"name": "id"})
    run(job)
    put(tmp_path / "in/b.jsonl", numbered(3, "b"))
    transform.container = lambda body, kind: BROKEN_MODELS[fault]
    with pytest.raises(Stopped, match="stay pending"):
        run(job)
    assert (len(rows(tmp_path / "out")), errors(tmp_path / "out")) == (2, {})
    transform.container = echo
    assert (run(job).succeeded, transform.staged) == (5, [])


def test_a_lone_bad_row_fails_beside_an_earlier_success(tmp_path, service):
    put(tmp_path / "in/a.jsonl", numbered(2))
    job = service.job(tmp_path)
    run(job)
    put(tmp_path / "in/b.jsonl", numbered(1, "b", **{"raise": [0]}))
    with pytest.raises(TooManyFailures):
        run(job)
    assert (errors(tmp_path / "out"), len(rows(tmp_path / "out"))) == ({"b0": "rejected"}, 3)
    assert (len(service.jobs), service.staged) == (3, [])


def test_an_earlier_recording_is_a_control_too(tmp_path, transform):
    good, bad = wav(0.1), wav(0.2)
    transform.container = lambda body, kind: (200, b'{"text": "a"}') if body == good else (500, b"")
    put(tmp_path / "in/a.wav", good)
    job = transform.job(tmp_path, "transcribe")
    run(job)
    put(tmp_path / "in/b.wav", bad)
    with pytest.raises(TooManyFailures):
        run(job)
    assert errors(tmp_path / "out") == {"b.wav": "rejected"}


def test_with_no_control_a_row_fails_only_if_any_failure_rate_is_accepted(tmp_path, transform):
    put(tmp_path / "in/a.jsonl", numbered(2))
    job = transform.job(tmp_path)
    run(job)
    os.remove(tmp_path / "in/a.jsonl")
    put(tmp_path / "in/b.jsonl", numbered(1, "b", **{"raise": [0]}))
    with pytest.raises(Stopped, match="max_failure_rate to 1"):
        run(job)
    assert errors(tmp_path / "out") == {}
    assert run(changed(job, limits__max_failure_rate=1)).causes == {"rejected": 1}


def test_a_job_that_died_blames_nobody_at_any_failure_rate(tmp_path, transform):
    put(tmp_path / "in/a.jsonl", numbered(4))
    job = transform.job(tmp_path, limits__max_failure_rate=1)
    transform.ending = ("Failed", "InternalServerError")
    transform.container = lambda body, kind: (
        echo(body, kind) if json.loads(body)["id"] == "0" else BROKEN_MODELS["names an error"]
    )
    with pytest.raises(Stopped, match="stay pending"):
        run(job)
    assert (list(rows(tmp_path / "out")), errors(tmp_path / "out")) == (["0"], {})
    transform.ending, transform.container = None, echo
    run(job)
    check_complete(tmp_path, 4)


def test_a_named_error_beside_a_good_answer_needs_no_second_job(tmp_path, transform):
    put(tmp_path / "in/a.jsonl", numbered(3, **{"raise": [1]}))
    transform.container = lambda body, kind: (
        BROKEN_MODELS["names an error"] if b"raise" in body else echo(body, kind)
    )
    run(transform.job(tmp_path, limits__max_failure_rate=0.5))
    assert (errors(tmp_path / "out"), len(transform.jobs)) == ({"1": "model_error"}, 1)


def test_a_few_unreadable_answers_are_kept_like_many(tmp_path, transform):
    put(tmp_path / "in/a.jsonl", numbered(2))
    job = transform.job(tmp_path, backend__response={"n": "di"})
    with pytest.raises(Stopped, match=r"Fix backend\.response"):
        run(job)
    run(changed(job, backend__response={"name": "id"}))
    check_complete(tmp_path, 2)
    assert len(transform.jobs) == 1


@pytest.mark.slow
def test_a_clean_function_that_hangs_or_crashes_fails_only_its_rows(tmp_path, transform):
    for tenths in range(1, 7):
        put(tmp_path / f"in/{tenths}.wav", wav(tenths / 10))
    transform.container = lambda body, kind: (200, b'{"text": "%d"}' % (len(body) // 3200))
    job = transform.job(tmp_path, "transcribe", clean=["tests.support.wearing:fragile_clean"])
    run(changed(job, limits={"row_timeout": 1, "max_failure_rate": 1}))
    causes = {"2.wav": "timeout", "3.wav": "worker_crash", "4.wav": "model_error"}
    assert (errors(tmp_path / "out"), rows(tmp_path / "out")["5.wav"]["text"]) == (causes, "<5>")
    assert len(transform.jobs) == 1
