"""`plan`: what it tries, what it leaves alone, and how it works out its ranges."""

import json

import pytest

from shardwork.connectors.errors import FatalError, SetupError
from shardwork.connectors.ratelimit.coordinator import Quota, Usage
from shardwork.jobs.commands.plan import forecast
from shardwork.jobs.commands.plan.estimate import EstimateOptions, estimate
from shardwork.jobs.commands.plan.text import estimate_lines
from shardwork.jobs.config.load import build_job
from shardwork.jobs.executors.sizing import Pool
from shardwork.jobs.messages import UnitResult
from shardwork.jobs.monitoring.timing import Timing
from shardwork.jobs.output.counts import RowCounts
from tests.support.endpoints import Reply
from tests.support.harness import (
    InProcessExecutor,
    changed,
    cli,
    echo_job,
    files,
    job_file,
    listener_job,
    numbered,
    put,
    run,
    runtime,
    wav,
)


def plan(job, **options):
    return estimate(build_job(job), EstimateOptions(**options), runtime())


def test_a_corpus_of_recordings_before_during_and_after(tmp_path):
    for number in range(100):
        put(
            tmp_path / f"in/{number}.{'WAV' if number % 4 else 'mp3'}",
            wav(0.9) if number % 4 else "broken",
        )
    job = listener_job(tmp_path, output=f"{tmp_path}/deep/out", limits={})
    found = plan(job, sample=20, price_per_hour=36)
    assert not (tmp_path / "deep").exists()
    assert (found.rows, found.sampled, found.formats) == (100, 20, {"wav": 75, "mp3": 25})
    assert found.failures["corrupt"].low < found.failures["corrupt"].expected == 25
    assert found.audio_hours == pytest.approx(75 * 0.9 / 3600)
    assert found.cost.high == pytest.approx(found.seconds.high / 100)
    text = "\n".join(estimate_lines(found))
    assert all(words in text for words in ("text: heard", "above limits.max_failure_rate", "Cost:"))

    run(job := changed(job, limits__max_failure_rate=1), limit=60)
    before = files(tmp_path / "deep")
    found = plan(job)
    assert (found.landed, found.rows, files(tmp_path / "deep")) == (60, 40, before)
    with pytest.raises(SetupError, match="other settings"):
        plan(changed(job, backend__version="2"))
    run(job)
    starts = InProcessExecutor.starts
    assert (plan(job).rows, InProcessExecutor.starts) == (0, starts)


def test_an_endpoint_gets_the_calls_that_were_announced(tmp_path, http, capsys):
    put(tmp_path / "in/a.jsonl", numbered(5000))
    printed = []
    http.answer = lambda request: printed.append(capsys.readouterr().err) or request.json
    found = plan(
        http.job(tmp_path, backend__rate={"requests_per_second": 50}), price_per_request=0.01
    )
    assert "about 32 paid calls" in "".join(printed[:8])
    assert (
        len(http.requests)
        == found.sample_requests
        == len({r.json["id"] for r in http.requests})
        == 32
    )
    assert max(int(request.json["id"]) for request in http.requests) > 2500
    assert (found.cost.expected, found.limited_by) == (pytest.approx(50), "backend.rate")
    assert found.seconds.expected > 100

    http.answer = lambda request: Reply(401)
    with pytest.raises(FatalError, match="401"):
        plan(http.job(tmp_path))
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("name", ["transform", "prediction"])
def test_a_batch_service_starts_no_job(tmp_path, request, name):
    service = request.getfixturevalue(name)
    put(tmp_path / "in/a.jsonl", numbered(9) + b"broken\n")
    found = plan(service.job(tmp_path), price_per_request=1)
    assert (len(service.jobs), service.staged, found.seconds) == (0, [], None)
    assert (found.failed.expected, found.cost.expected) == (1, 9)


def test_an_output_that_cannot_be_written_and_a_model_that_cannot_load(tmp_path, s3, proxy):
    put(tmp_path / "in/a.jsonl", numbered(3))
    with pytest.raises(FatalError, match="no weights"):
        plan(
            echo_job(
                tmp_path, output=f"{s3.uri}/out", backend__class="tests.support.models:FailsToLoad"
            )
        )
    assert not s3.keys()
    proxy.fault = lambda method, path: (403, "AccessDenied") if method == "PUT" else None
    with pytest.raises(FatalError, match="cannot be written"):
        plan(echo_job(tmp_path, output=f"{s3.uri}/out"))


@pytest.mark.parametrize(
    ("quota", "throttled", "rows_per_second"),
    [(Quota(10, 8), 0, 20), (Quota(100, 8), 0, 32), (Quota(100, 80), 5, 16)],
)
def test_the_speed_of_an_endpoint(quota, throttled, rows_per_second):
    """32 rows in 16 calls of half a second, which took 2 s in all."""
    result = UnitResult("", "", True, RowCounts(32), RowCounts(32), timing=Timing(answering=2))
    usage = Usage(16 + throttled, throttled, latency=0.5)
    speed = forecast.endpoint_speed([result], usage, quota, Pool(1, 1, 0, 0, 0))
    assert speed.rows_per_second == rows_per_second


def test_the_command_on_a_quick_model(tmp_path, executor):
    put(tmp_path / "in/a.jsonl", numbered(200_000))
    job = echo_job(tmp_path, resources__executor=executor)
    result = cli("plan", job_file(tmp_path, job), "--json")
    found = json.loads(result.stdout)
    assert (found["sampled"], found["workers"] > 0, result.returncode) == (32, True, 0)
    assert not (tmp_path / "out").exists()


def test_written_rows_are_not_tried_and_a_long_recording_counts(tmp_path):
    for number in range(40):
        put(tmp_path / f"in/{number:02}.wav", "broken" if number < 30 else wav(0.1))
    run(
        job := listener_job(tmp_path, resources__unit_rows=40, limits__max_failure_rate=1), limit=30
    )
    found = plan(job)
    assert (found.sampled, found.failed.expected) == (10, 0)
    put(tmp_path / "in/long.wav", wav(60))
    job = listener_job(tmp_path, input=f"{tmp_path}/in/[3l]*", output=f"{tmp_path}/other")
    assert plan(job, sample=2).audio_hours * 3600 == pytest.approx(61, rel=0.05)
