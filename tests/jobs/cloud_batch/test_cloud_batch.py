"""The batch services: every row once, whatever a cloud job loses, and never a second job."""

import json
import os
import signal
import threading
import time

import pytest
import yaml

from shardwork import JobError, Stopped
from shardwork.connectors.errors import SetupError
from tests.support.batch_services import Transform, echo
from tests.support.endpoints import RESET, aws_error, google_error
from tests.support.harness import (
    changed,
    errors,
    invoke,
    job_file,
    jsonl,
    numbered,
    put,
    rows,
    run,
    started,
    wait_for,
    wav,
)


@pytest.fixture(params=["transform", "prediction"])
def service(request):
    return request.getfixturevalue(request.param)


def check_complete(folder, count, failed=()):
    written = rows(folder / "out")
    assert written.keys() == set(map(str, range(count)))
    assert set(errors(folder / "out")) == set(map(str, failed))
    assert all(
        json.loads(row["prediction"])["id"] == id for id, row in written.items() if not row["error"]
    )
    assert (folder / "out/_SUCCESS").exists()
    assert not (folder / "out/_shardwork/batch").exists()


def test_one_bad_record_among_a_thousand_costs_one_row(tmp_path, service):
    put(tmp_path / "in/a.jsonl", numbered(1000, **{"raise": [617]}))
    job = service.job(tmp_path, backend__request__batch_size=50, resources__unit_rows=100)
    run(job)
    check_complete(tmp_path, 1000, failed=[617])
    assert (len(service.jobs), service.staged) == (2, [])
    assert run(job).processed == 0

    service.container = lambda body, kind: echo(body.replace(b"raise", b"pass"), kind)
    assert run(job, retry=True).processed == 1
    check_complete(tmp_path, 1000)


@pytest.mark.parametrize("size", [1, 2, 8])
def test_five_records_in_a_file_are_five_rows(tmp_path, service, size):
    put(tmp_path / "in/a.jsonl", numbered(5))
    run(service.job(tmp_path, backend__request__batch_size=size))
    check_complete(tmp_path, 5)
    assert len(service.jobs) == 1


@pytest.mark.parametrize("named", [False, True])
def test_a_single_file_that_is_lost_whole(tmp_path, service, named):
    put(tmp_path / "in/a.jsonl", numbered(30, **{"raise": [3]}) + b"{\n")
    service.named_errors = named
    run(service.job(tmp_path, resources__unit_rows=100))
    assert sorted(errors(tmp_path / "out").values()) == ["invalid_record", "rejected"]
    reason = "See logs" if isinstance(service, Transform) else "ValueError: why"
    assert len(rows(tmp_path / "out")) == 31
    assert reason in rows(tmp_path / "out")["3"]["error_message"]


def test_only_the_body_is_staged(tmp_path, service):
    put(tmp_path / "in/a.jsonl", jsonl([{"id": "private-id", "text": "hi", "ssn": "private"}]))
    staged = []
    service.hook = lambda step: staged.extend(map(service.bucket.get, service.staged))
    run(service.job(tmp_path, backend__request__body="{a: text}", input__keep=["ssn"]))
    assert b'"a":"hi"' in b"".join(staged)
    assert b"private" not in b"".join(staged)
    assert rows(tmp_path / "out")["private-id"]["input_ssn"] == "private"


def test_media_in_the_bucket_is_listed_and_each_id_gets_its_own_result(tmp_path, service):
    bucket, staged = service.bucket, set()
    for number in range(1, 19):
        bucket.put(f"in/{number % 3}/take {number // 3}.wav", wav(number / 10))
    put(tmp_path / "local.wav", wav(2.5))
    files = [f"{bucket.uri}/in/{n % 3}/take {n // 3}.wav" for n in (*range(1, 19), 1)]
    put(
        tmp_path / "in/a.jsonl",
        jsonl({"id": n, "f": f} for n, f in enumerate([*files, "../local.wav"])),
    )

    def measure(body, content_type):
        if b'"instances"' not in body:
            return 200, json.dumps({"text": str((len(body) - 44) // 3200)}).encode()
        texts = [str(len(one["b64"]) * 3 // 4 // 3200) for one in json.loads(body)["instances"]]
        return 200, json.dumps({"predictions": texts}).encode()

    service.container = measure
    service.hook = lambda step: staged.update(key for key in service.staged if "/in/" in key)
    given = {"uri": f"{tmp_path}/in", "media": "f", "id": "id"}
    run(service.job(tmp_path, "transcribe", input=given, resources__unit_rows=6))
    texts = {int(id): int(row["text"]) for id, row in rows(tmp_path / "out").items()}
    assert texts == dict(enumerate([*range(1, 19), 1, 25]))
    assert (len(staged), service.staged, len(bucket.keys())) == (1, [], 18)


@pytest.mark.parametrize("how", ["cancelled", "aborted"])
def test_a_job_that_ends_early(tmp_path, service, how):
    put(tmp_path / "in/a.jsonl", numbered(64))
    job, aws = service.job(tmp_path), isinstance(service, Transform)
    service.share = 0.5
    if how == "aborted":
        service.ending = ("Failed", "InternalServerError") if aws else ("EXPIRED", "")
        service.hook = lambda step: vars(service).update(
            {"share": 0} if len(service.jobs) > 1 else {}
        )
    else:
        service.ending = ("Stopped" if aws else "CANCELLED", "")
    with pytest.raises(Stopped, match="stay pending") as stop:
        run(job)
    assert (stop.value.summary.succeeded, stop.value.summary.failed) == (32, 0)
    vars(service).update(share=1, ending=None, hook=lambda step: None)
    assert run(job).processed == 32
    check_complete(tmp_path, 64)


def test_a_model_that_answers_nothing_leaves_the_rows_pending(tmp_path, service):
    put(tmp_path / "in/a.jsonl", numbered(300, **{"raise": range(300)}))
    with pytest.raises(Stopped, match="no answer at all"):
        run(service.job(tmp_path))
    assert (rows(tmp_path / "out"), len(service.jobs), service.staged) == ({}, 2, [])


def test_a_wrong_path_is_fixed_without_a_second_job(tmp_path, service):
    put(tmp_path / "in/a.jsonl", numbered(30))
    job = service.job(tmp_path, backend__response={"n": "di"})
    with pytest.raises(Stopped, match=r"Fix backend\.response"):
        run(job)
    with pytest.raises(JobError, match=r"another backend\.request\.params"):
        run(changed(job, backend__request__params={"a": 1}))
    run(changed(job, backend__response={"name": "id"}))
    check_complete(tmp_path, 30)
    assert len(service.jobs) == 1


@pytest.mark.parametrize("step", ["request", "created"])
def test_a_lost_reply_makes_one_job(tmp_path, service, step):
    put(tmp_path / "in/a.jsonl", numbered(5))
    lost = [RESET]
    service.hook = lambda now: lost.pop() if now == step and lost else None
    run(service.job(tmp_path))
    check_complete(tmp_path, 5)
    assert (len(service.jobs), lost) == (1, [])


def test_a_run_that_cannot_be_sure_starts_no_second_job(tmp_path, prediction):
    put(tmp_path / "in/a.jsonl", numbered(5))

    def hook(step):
        prediction.listing = google_error(403, "PERMISSION_DENIED")
        return RESET if step == "created" else None

    prediction.hook = hook
    for options in ({}, {}, {"overwrite": True}):
        with pytest.raises(Stopped, match="is not known whether"):
            run(prediction.job(tmp_path), **options)
    prediction.listing = None
    run(prediction.job(tmp_path))
    check_complete(tmp_path, 5)
    assert len(prediction.jobs) == 1


def test_a_refused_job_leaves_nothing_behind(tmp_path, transform):
    put(tmp_path / "in/a.jsonl", numbered(5))
    transform.hook = lambda step: aws_error(400, "ResourceLimitExceeded", "The limit is 0.")
    with pytest.raises(Stopped, match="The limit is 0"):
        run(transform.job(tmp_path))
    assert not transform.staged
    transform.hook = lambda step: None
    run(transform.job(tmp_path, backend__request__params={"a": 1}))
    check_complete(tmp_path, 5)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ({"model": "my_model"}, "backend.model is not a name"),
        ({"model": "absent"}, "must name a model"),
        ({"instance_type": "ml.g5.xlarg"}, "ml.g5.xlarge"),
        ({"instance_count": 101}, "less than or equal to 100"),
        ({"concurrency": 17}, "at most 100 MB"),
        ({"staging": "gs://bucket/a"}, "s3://bucket/prefix"),
    ],
)
def test_names_and_limits_are_checked_first(tmp_path, transform, setting, message):
    put(tmp_path / "in/a.jsonl", numbered(1))
    with pytest.raises((SetupError, JobError), match=message):
        run(transform.job(tmp_path, backend=transform.backend | setting))
    assert (transform.jobs, transform.staged) == ({}, [])


def test_through_a_pipeline(tmp_path, prediction):
    put(tmp_path / "in/a.jsonl", numbered(100, **{"raise": [7]}))
    lost = [RESET]
    prediction.hook = lambda step: lost.pop() if step == "created" and lost else None
    run(prediction.job(tmp_path, backend__via="pipeline", backend__request__params={"a": 'b"'}))
    check_complete(tmp_path, 100, failed=[7])
    assert len(prediction.pipelines) == len(prediction.jobs) == 2


def test_a_rendered_pipeline_has_a_list_for_one_source(tmp_path, prediction):
    source = f"{prediction.bucket.uri}/in/a.jsonl"
    job = prediction.job(tmp_path, input=source, backend__endpoint_url=None)
    result = invoke("render", "vertex-pipeline", job_file(tmp_path, job), tmp_path / "p.yaml")
    assert (result.returncode, result.stderr) == (0, "")
    spec = yaml.safe_load((tmp_path / "p.yaml").read_text())
    values = {
        k: v["defaultValue"] for k, v in spec["root"]["inputDefinitions"]["parameters"].items()
    }

    def launch(values):
        return prediction.launched(
            {"pipelineSpec": spec, "runtimeConfig": {"parameterValues": values}}
        )

    assert launch(values)["inputConfig"]["gcsSource"]["uris"] == [source]
    with pytest.raises(json.JSONDecodeError):
        launch(values | {"gcs_source_uris": source})


@pytest.mark.slow
def test_ctrl_c_says_that_the_job_runs_on(tmp_path, transform):
    put(tmp_path / "in/a.jsonl", numbered(40))
    go, job = threading.Event(), transform.job(tmp_path)
    transform.hook = lambda step: go.wait(300) and None if step == "running" else None
    with started("run", job_file(tmp_path, job)) as process:
        wait_for(lambda: transform.jobs)
        time.sleep(1)
        process.send_signal(signal.SIGINT)
        stderr = process.communicate(timeout=60)[1]
    assert process.returncode == 1
    assert (
        f"stop-transform-job --region us-east-1 --transform-job-name {min(transform.jobs)}"
        in stderr
    )
    with pytest.raises(Stopped, match="still running"):
        run(job, overwrite=True)
    go.set()
    run(job)
    check_complete(tmp_path, 40)
    assert len(transform.jobs) == 1


def test_a_request_that_arrives_late_is_waited_for(tmp_path, prediction):
    put(tmp_path / "in/a.jsonl", numbered(5))
    respond, held, listings = prediction.respond, [], []

    def slow(request):
        if request.method == "POST" and not held:
            held.append(request)
            return RESET
        reply = respond(request)
        listings.extend(held)
        if len(listings) == 2:
            respond(held[0])
        return reply

    prediction.respond = slow
    run(prediction.job(tmp_path))
    check_complete(tmp_path, 5)
    assert len(prediction.jobs) == 1


def test_a_second_job_that_dies_fails_no_row(tmp_path, service):
    put(tmp_path / "in/a.jsonl", numbered(100, **{"raise": [7]}))
    service.container = lambda *call: echo(*call) if len(service.jobs) == 1 else (500, b"no model")
    with pytest.raises(Stopped, match="no answer at all") as stop:
        run(service.job(tmp_path, backend__request__batch_size=25))
    assert (stop.value.summary.succeeded, stop.value.summary.failed) == (75, 0)


def test_overwrite_keeps_paid_answers_until_it_has_passed_its_checks(tmp_path, transform):
    put(tmp_path / "in/a.jsonl", numbered(30))
    job = transform.job(tmp_path, backend__response={"n": "di"})
    for _ in range(2):
        with pytest.raises(Stopped, match="Fix"):
            run(job, overwrite=True)
    other = changed(job, backend__request__params={"a": 1}, backend__response={})
    with pytest.raises(JobError, match="instance_type"):
        run(changed(other, backend__instance_type="ml.x"), overwrite=True)
    assert (len(transform.jobs), bool(transform.staged)) == (1, True)
    run(other, overwrite=True)
    assert (len(transform.jobs), transform.staged) == (2, [])


@pytest.mark.slow
@pytest.mark.parametrize("moment", ["staging", "request", "created", "running"])
def test_kill_9_around_the_submission_makes_one_job(tmp_path, service, moment):
    put(tmp_path / "in/a.jsonl", numbered(200))
    job = service.job(tmp_path, resources__unit_rows=8, backend__request__batch_size=4)
    killed = threading.Event()

    def kill():
        os.killpg(process.pid, signal.SIGKILL)
        killed.set()

    def hook(step):
        if killed.is_set() or step != moment:
            return None
        time.sleep(1 if step == "running" else 0)
        kill()
        return RESET if moment == "request" else None

    with started("run", job_file(tmp_path, job)) as process:
        service.hook = hook
        if moment == "staging":
            wait_for(lambda: service.staged)
            kill()
        assert process.wait(200) == -signal.SIGKILL
    run(job)
    check_complete(tmp_path, 200)
    assert (len(service.jobs), service.staged) == (1, [])


def test_text_with_a_line_break_costs_one_row(tmp_path, transform):
    put(tmp_path / "in/a.jsonl", jsonl({"id": n, "text": "a" + "\nb" * (n == 1)} for n in range(3)))
    transform.container = lambda body, kind: (200, b"1\n" * len(body.splitlines()))
    request = {"body": "text", "content_type": "text/csv"}
    run(transform.job(tmp_path, backend__request=request, limits__max_failure_rate=1))
    assert (len(rows(tmp_path / "out")), errors(tmp_path / "out")) == (3, {"1": "invalid_record"})
