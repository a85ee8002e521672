"""`serve`, `clean` and the rendered container."""

import base64
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, as_completed

import pytest
import requests

from shardwork.inference.steps.clean import punctuation
from tests.inference.endpoints.test_requests import photo
from tests.support import model_servers
from tests.support.batch_services import Prediction, Transform, at
from tests.support.endpoints import forward
from tests.support.harness import (
    SHARDWORK,
    TINY,
    changed,
    cli,
    errors,
    invoke,
    job_file,
    jsonl,
    listener_job,
    put,
    rows,
    run,
    wait_for,
    wav,
)
from tests.support.loopback import ROOT
from tests.support.servers import free_port, serving
from tests.support.speech import CLIP, SAID

COUNTING = {"task": "transcribe", "backend": {"class": "tests.support.models:Counting"}}


def b64(data):
    return base64.b64encode(data).decode()


def serve(folder, job, **environment):
    command = [*SHARDWORK, "serve", job_file(folder, job, "served.yaml")]
    return model_servers.shardwork_serve(command, **environment)


def post(url, body, content_type="application/json", route="/invocations"):
    data = json.dumps(body) if isinstance(body, dict | list) else body
    return requests.post(url + route, data, headers={"Content-Type": content_type}, timeout=60)


@pytest.fixture(scope="module")
def counting(tmp_path_factory):
    job = {**COUNTING, "output": "${NOT_SET}", "limits": {"max_body_bytes": 1_000_000}}
    routes = {"AIP_PREDICT_ROUTE": "/v1/models/a:predict", "AIP_HEALTH_ROUTE": "/v1/models/a"}
    with serve(tmp_path_factory.mktemp("served"), job, PYTHONPATH=str(ROOT), **routes) as url:
        yield url


@pytest.mark.xdist_group("counting")
def test_the_routes_of_both_clouds(counting):
    raw = post(counting, wav(0.5), "audio/x-wav").json()
    assert (raw["duration"], raw["language"]) == (0.5, None)
    assert raw["text"] == raw["transcript"] == "  One of   1, Sir! "
    assert raw["processed_transcript"] == "One of 1, Sir!"
    assert post(counting, {"audio": b64(wav(0.5))}, "Application/JSON; charset=utf-8").json() == raw
    body = {"instances": [{"b64": b64(wav(0.5))}], "parameters": {"language": "de"}}
    predictions = post(counting, body, route="/v1/models/a:predict").json()["predictions"]
    assert predictions == [raw | {"language": "de"}]
    assert requests.get(f"{counting}/v1/models/a").ok
    parameters = requests.get(f"{counting}/execution-parameters").json()
    assert parameters["MaxConcurrentTransforms"] * parameters["MaxPayloadInMB"] <= 100


@pytest.mark.xdist_group("counting")
def test_a_bad_record_in_a_list_has_its_own_error(counting, tmp_path, http):
    path = str(put(tmp_path / "a.wav", wav()))
    media = [b64(wav()), path, f"{http.url}/a.wav", b64(b"junk"), b64(wav(666 / 16000)), b64(wav())]
    lines = (
        b"\xef\xbb\xbf" + jsonl({"audio": one} for one in media).replace(b"\n", b"\r\n\n") + b"{"
    )
    reply = post(counting, lines, "application/jsonlines")
    causes = [json.loads(line).get("error", {}).get("cause") for line in reply.text.splitlines()]
    invalid = "invalid_record"
    assert causes == [None, invalid, invalid, "corrupt", "model_error", None, invalid]
    assert not http.requests


@pytest.mark.xdist_group("counting")
@pytest.mark.parametrize(
    ("body", "content_type", "status", "message"),
    [
        (wav(), "application/json", 400, "such as audio/wav, or as base64"),
        (wav(), "application/jsonlines", 400, "such as audio/wav, or as base64"),
        (b"junk", "audio/wav", 400, "Not audio"),
        ({"path": "a.wav"}, "application/json", 400, "under 'audio'"),
        ({"instances": 3}, "application/json", 400, "must be a list"),
        (b"a,b", "text/csv", 415, "audio/*"),
        (wav(40), "audio/wav", 413, "max_body_bytes"),
        ((bytes(100_000) for _ in range(11)), "audio/wav", 413, "max_body_bytes"),
        (wav(666 / 16000), "audio/wav", 500, "unlucky"),
    ],
    ids=lambda value: str(value)[:12] if isinstance(value, str | int) else "",
)
def test_refusals(counting, body, content_type, status, message):
    reply = post(counting, body, content_type)
    assert (reply.status_code, message in reply.json()["error"]["message"]) == (status, True)


def test_loading_shared_batches_and_a_full_queue(tmp_path):
    options = {"gate": f"{tmp_path}/gate", "loaded": f"{tmp_path}/loaded"}
    job, port = (
        changed(COUNTING, backend__options=options, limits__max_queued_requests=6),
        free_port(),
    )
    command = [*SHARDWORK, "serve", job_file(tmp_path, job), "--port", str(port)]
    with serving(command, port) as url, ThreadPoolExecutor(9) as pool:
        assert requests.get(f"{url}/ping").status_code == post(url, {}).status_code == 503
        put(tmp_path / "loaded", "")
        wait_for(lambda: requests.get(f"{url}/ping").ok)
        calls = [pool.submit(post, url, wav(), "audio/wav") for _ in range(9)]
        wait_for(lambda: sum(call.done() for call in calls) == 3)
        assert requests.get(f"{url}/ping").ok
        put(tmp_path / "gate", "")
        replies = [call.result() for call in calls]
    assert sorted(reply.status_code for reply in replies) == [200] * 6 + [429] * 3
    assert max(int(re.search(r"\d", r.json()["text"])[0]) for r in replies if r.ok) > 1


@pytest.mark.parametrize("how", ["SIGTERM", "hang"])
def test_the_end_of_a_server_with_a_request_under_way(tmp_path, how):
    limits = {"row_timeout": 1 if how == "hang" else 60, "max_queued_requests": 1}
    job, port = (
        changed(COUNTING, backend__options__gate=f"{tmp_path}/gate", limits=limits),
        free_port(),
    )
    url, command = f"http://127.0.0.1:{port}", [*SHARDWORK, "serve", job_file(tmp_path, job)]
    pipes = {"stderr": subprocess.PIPE, "text": True}
    with (
        subprocess.Popen([*command, "--port", str(port)], **pipes) as server,
        ThreadPoolExecutor() as pool,
    ):
        try:
            assert any(line.startswith("Ready") for line in server.stderr)
            call = pool.submit(post, url, wav(), "audio/wav")
            if how == "SIGTERM":
                # Once one of two calls is refused, the other is known to be in flight.
                calls = [call, pool.submit(post, url, wav(), "audio/wav")]
                refused = next(as_completed(calls))
                assert refused.result().status_code == 429
                (call,) = set(calls) - {refused}
                server.terminate()
                assert server.stderr.readline().startswith("Stopping")
                put(tmp_path / "gate", "")
            stderr = server.communicate(timeout=60)[1]
        finally:
            server.kill()
    assert (call.result().status_code, server.returncode) == (
        (503, 1) if how == "hang" else (200, 0)
    )
    assert ("no progress" in stderr, "Traceback" in stderr) == (how == "hang", False)


def test_a_model_that_cannot_load_ends_the_server(tmp_path):
    job = {"task": "predict", "backend": {"class": "tests.support.models:FailsToLoad"}}
    result = cli("serve", job_file(tmp_path, job), "--port", 0)
    assert (result.returncode, "no weights" in result.stderr) == (1, True)
    assert "http://127.0.0.1:" in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize(
    ("text", "cleaned"),
    [
        ('Well, don\'t\u2014"ever"\u2014go.', "Well don't ever go"),
        ("It's 3.5% at 10:30, or -4 (well-known).", "It's 3.5% at 10:30 or -4 well known"),
        ("\u00bfS\u00ed? \u4f60\u597d\u3002", "S\u00ed \u4f60\u597d"),
        ("Well...5 (-4), -.5 or $.50", "Well 5 -4 -.5 or $.50"),
        ("", ""),
    ],
)
def test_punctuation(text, cleaned):
    assert punctuation(text) == cleaned


def test_clean_is_the_same_in_a_job_and_in_the_server(tmp_path):
    put(tmp_path / "in/a.wav", wav())
    job = listener_job(
        tmp_path, backend=COUNTING["backend"], clean=["tests.support.models:shout", "punctuation"]
    )
    run(job)
    row = rows(tmp_path / "out")["a.wav"]
    assert (row["text"], row["raw_text"]) == ("ONE OF 1 SIR", "  One of   1, Sir! ")
    with serve(tmp_path, job) as url:
        served = post(url, wav(), "audio/wav").json()
    assert served["text"] == served["processed_transcript"] == row["text"]
    assert served["raw_text"] == served["transcript"] == row["raw_text"]
    failing = ["case", "tests.support.models:shout"]
    run(changed(job, clean=failing, limits__max_failure_rate=1), overwrite=True)
    assert errors(tmp_path / "out") == {"a.wav": "model_error"}


def same_rows_everywhere(request, tmp_path, job, columns, **environment):
    """The job's own backend, and all four of the others in front of `serve`."""

    def written(job):
        run(changed(job, limits__max_failure_rate=0.5), overwrite=True)
        return {id: [row[name] for name in columns] for id, row in rows(tmp_path / "out").items()}

    expected = written(job)
    sagemaker, vertex, s3, gcs = map(request.getfixturevalue, ("sagemaker", "vertex", "s3", "gcs"))
    with (
        serve(tmp_path, job, **environment) as url,
        Transform(s3, at(f"{url}/invocations")) as transform,
        Prediction(gcs, at(f"{url}/predict")) as prediction,
    ):
        sagemaker.answer, vertex.answer = forward(f"{url}/invocations"), forward(f"{url}/predict")
        for service in (sagemaker, vertex, transform, prediction):
            found = written(changed(job, backend=service.backend))
            assert found == expected, service.backend["type"]
        yield url, expected


def test_speech_gives_the_same_rows_through_every_backend(request, tmp_path):
    job = listener_job(tmp_path, input=str(ROOT / "demo/clips/calls"), backend={"model": TINY})
    job["backend"]["timestamps"] = "words"
    columns = ("error", "text", "language", "duration", "segments")
    for _, expected in same_rows_everywhere(request, tmp_path, job, columns):
        assert "password" in expected["password.wav"][1]


@pytest.mark.slow
def test_photos_give_the_same_rows_through_every_backend(request, tmp_path, data):
    for source in sorted((data / "detection/images").iterdir())[:2]:
        put(tmp_path / "in" / source.name, source.read_bytes())
    job = listener_job(tmp_path, task="detect", backend={"mode": "fast"})
    columns = ("error", "width", "height", "detections")
    for url, expected in same_rows_everywhere(request, tmp_path, job, columns):
        found = [
            post(url, {"image": b64(source.read_bytes()), "threshold": threshold}).json()[
                "detections"
            ]
            for threshold in (0.01, 0.5, 0.999999)
        ]
        assert len(found[0]) > len(found[1]) == len(expected[source.name][3]) > len(found[2])
        assert "image/jpeg, or as base64" in post(url, photo()).text


def test_a_container_has_the_users_code_and_no_secret(tmp_path):
    put(tmp_path / "work/lib/words.py", "GOOD = 'good'")
    put(tmp_path / "work/unrelated.py", "")
    put(tmp_path / "work/data/w", "so")
    model = (
        "import sys, jiwer, pyarrow as pa\nfrom lib.words import GOOD\n"
        "class M:\n columns = pa.schema([('said', pa.string())])\n"
        " def __init__(self, api_key, text, file):\n"
        "  self.said = f'{open(file).read()} {GOOD} {api_key} {text}'\n"
        " def __call__(self, batch):\n"
        "  return [{'said': f'{self.said} {\"ray\" in sys.modules}'} for _ in batch]\n"
    )
    put(tmp_path / "work/mine.py", model)
    backend = {
        "class": "mine:M",
        "options": {"api_key": "hunter2", "text": "$${A} ${B}", "file": "data/w"},
    }
    job = {"task": "predict", "backend": backend, "container": {"base_image": "example/base:1"}}
    arguments = ["render", "container", job_file(tmp_path, job), tmp_path / "image"]
    assert (
        "Warning: data/w is not"
        in cli(*arguments[:3], tmp_path / "a", cwd=tmp_path / "work").stdout
    )
    printed = cli(*arguments, "--set", "container.include=[data]", cwd=tmp_path / "work").stdout
    assert ("Set B, SHARDWORK_API_KEY" in printed, "Warning" in printed) == (True, False)
    assert "jiwer==" in (tmp_path / "image/requirements.txt").read_text()
    refused = invoke(*arguments)
    assert (refused.returncode, "not an empty folder" in refused.stderr) == (2, True)
    shutil.rmtree(tmp_path / "work")
    assert not (tmp_path / "image/unrelated.py").exists()
    assert "hunter2" not in (tmp_path / "image/job.yaml").read_text()
    assert (tmp_path / "image/Dockerfile").read_text().startswith("FROM example/base:1\n")
    # The server gets the packages in its requirements.txt, and no others.
    requirements = (tmp_path / "image/requirements.txt").read_text().splitlines()
    packages = model_servers.install_only(tmp_path / "packages", requirements)
    python = f'#!/bin/sh\nPYTHONPATH={packages} exec {sys.executable} -S "$@"'
    put(tmp_path / "bin/python", python).chmod(0o755)
    path = f"{tmp_path}/bin:{os.environ['PATH']}"
    environment = {"PATH": path, "SERVE_HOST": "127.0.0.1", "SHARDWORK_API_KEY": "new", "B": "b"}
    with model_servers.shardwork_serve([tmp_path / "image/serve"], **environment) as url:
        assert post(url, [{"a": 1}]).json() == [{"said": "so good new ${A} b False"}]


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_the_dockerfiles_steps_in_a_clean_environment(tmp_path):
    job, image = {"task": "transcribe", "backend": {"model": TINY}}, tmp_path / "image"
    assert cli("render", "container", job_file(tmp_path, job), image).returncode == 0
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "venv"], check=True)
    environment = {"PATH": f"{image}:{tmp_path}/venv/bin:/usr/bin:/bin", "PYTHONPATH": ""}
    steps = [line.split(" ", 1) for line in (image / "Dockerfile").read_text().splitlines()]
    for command in (rest for word, rest in steps if word == "RUN"):
        subprocess.run(shlex.split(command), cwd=image, env=os.environ | environment, check=True)
    assert not list(tmp_path.glob("venv/lib/*/site-packages/ray"))
    (command,) = (json.loads(rest) for word, rest in steps if word == "CMD")
    environment |= {
        "SERVE_HOST": "127.0.0.1",
        "HF_HOME": str(tmp_path / "no"),
        "HF_HUB_OFFLINE": "1",
    }
    with model_servers.shardwork_serve(command, **environment) as url:
        assert post(url, CLIP.read_bytes(), "audio/flac").json()["processed_transcript"] == SAID
