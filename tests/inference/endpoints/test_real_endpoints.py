"""Endpoint jobs on the real executors, and against servers that others wrote."""

import json
import os
import random
import signal
import time
from collections import Counter
from contextlib import suppress

import numpy as np
import psutil
import pytest
import soundfile

from shardwork.connectors.media import EmbeddedMedia
from shardwork.inference.media.audio.decoding import Slice, decode
from tests.support import model_servers
from tests.support.endpoints import RESET, Reply
from tests.support.harness import (
    TINY,
    changed,
    cli,
    ended,
    errors,
    job_file,
    jsonl,
    numbered,
    put,
    rows,
    run,
    started,
    wait_for,
)
from tests.support.loopback import ROOT
from tests.support.speech import references, wer

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


def test_nginx_refuses_nothing_from_three_workers_and_a_spent_budget_loses_nothing(
    tmp_path, http, executor
):
    put(tmp_path / "in/a.jsonl", numbered(700))
    log = tmp_path / "nginx/access.log"
    with model_servers.nginx(log.parent, http.url, rate=50, burst=12) as url:
        job = http.job(
            tmp_path,
            backend={"type": "http", "url": f"{url}/predict", "rate": {"requests_per_second": 50}},
            resources={"workers": 3, "unit_rows": 30, "executor": executor},
            limits__max_requests=500,
        )
        result = cli("run", job_file(tmp_path, job), "--json")
        assert result.returncode == 1
        assert "limits.max_requests is spent" in result.stderr
        assert Counter(log.read_text().split()) == {"200": 500}
        summary = json.loads(result.stdout)
        assert (summary["succeeded"], summary["requests"]) == (500, 500)

        # nginx does throttle, and a stated rate that is too high costs no row.
        throttled = run(changed(job, backend__rate={"requests_per_second": 200})).throttled
        assert throttled
    assert {one.json["id"] for one in http.requests} == rows(tmp_path / "out").keys()
    assert (len(rows(tmp_path / "out")), errors(tmp_path / "out")) == (700, {})
    # Whenever a worker's last row is throttled, it may have no other call to serve as its control.
    assert len(http.requests) <= 700 + min(throttled, 20)


def calls(process, port):
    with suppress(psutil.Error):
        return any(socket.raddr[1:] == (port,) for socket in process.net_connections())
    return False


@pytest.mark.slow
def test_random_faults_an_outage_and_kills_cost_no_row(tmp_path, http, executor):
    put(tmp_path / "in/a.jsonl", numbered(4000))
    chance, outage = random.Random(0), [0, 0]
    faults = [RESET, Reply(429), Reply(500), Reply(502), Reply(503)]

    def answer(request):
        time.sleep(0.02)
        down = outage[0] < time.monotonic() < outage[1]
        return chance.choice(faults) if down or chance.random() < 0.2 else request.json

    http.answer = answer
    rate = {"requests_per_second": 150, "max_concurrency": 9}
    resources = {"workers": 3, "executor": executor}
    job = job_file(tmp_path, http.job(tmp_path, backend__rate=rate, resources=resources))
    with started("run", job) as process:
        wait_for(lambda: len(http.requests) > 600)
        children = psutil.Process(process.pid).children(recursive=True)
        port = int(http.url.rpartition(":")[2].partition("/")[0])
        wait_for(lambda: [one for one in children if calls(one, port)])[0].kill()
        wait_for(lambda: len(http.requests) > 1400)
        outage[:] = time.monotonic(), time.monotonic() + 40
        time.sleep(40)
        wait_for(lambda: len(http.requests) > 2800)
        os.kill(process.pid, signal.SIGKILL)
    assert http.most_in_flight <= 9
    with started("run", job) as process:
        summary = ended(process)
    assert 0 < summary["processed"] < 4000
    assert (summary["succeeded"], summary["failed"]) == (4000, 0)
    assert all(
        json.loads(row["prediction"])["id"] == id for id, row in rows(tmp_path / "out").items()
    )
    assert sum(outage[0] < request.at < outage[1] for request in http.requests) < 200


def test_one_slow_call_holds_up_no_later_unit(tmp_path, http, executor):
    put(tmp_path / "in/a.jsonl", numbered(200))
    http.answer = lambda got: wait_for(lambda: got.json["id"] != "0" or len(http.requests) == 200)
    job = http.job(tmp_path, resources={"workers": 1, "unit_rows": 10, "executor": executor})
    assert cli("run", job_file(tmp_path, job)).returncode == 0
    assert (len(http.requests), errors(tmp_path / "out")) == (200, {})


def test_rows_that_fail_alike_stay_pending_across_workers(tmp_path, sagemaker, executor):
    put(tmp_path / "in/a.jsonl", numbered(300))
    sagemaker.answer = lambda request: Reply(500, b"KeyError: 'inputs'")
    job = sagemaker.job(tmp_path, resources={"workers": 2, "unit_rows": 4, "executor": executor})
    result = cli("run", job_file(tmp_path, job))
    assert (result.returncode, rows(tmp_path / "out")) == (1, {})
    assert "KeyError: 'inputs'" in result.stderr


@pytest.mark.slow
def test_transformers_serve_transcribes_all_of_a_long_recording(tmp_path, http):
    """That server drops what follows the first 30 s."""
    expected = references(ROOT / "demo/manifest.jsonl", "audio")
    clips = [EmbeddedMedia((ROOT / "demo" / name).read_bytes()) for name in expected]
    gap = np.zeros(24000, np.float32)
    samples = np.concatenate(
        [block for clip in clips for block in (*decode(clip, Slice(), 60), gap)]
    )
    assert len(samples) > 45 * 16000
    soundfile.write(put(tmp_path / "in/long.flac", b""), samples, 16000)
    with model_servers.transformers_serve() as url:
        backend = {"type": "openai", "url": url, "model": TINY, "request": {"max_seconds": 30}}
        run(http.job(tmp_path, "transcribe", backend=backend))
    text = rows(tmp_path / "out")["long.flac"]["text"]
    assert wer(" ".join(row["text"] for row in expected.values()), text) < 0.15


def test_transformers_serve_answers_prompts_and_its_unfit_replies_are_kept(tmp_path):
    """That server ignores `response_format`, so its model answers in prose."""
    bodies = {"short": "Say only the word yes.", "long": "Write a very long story about a whale."}
    put(tmp_path / "in/a.jsonl", jsonl({"id": id, "body": body} for id, body in bodies.items()))
    with model_servers.transformers_serve() as url:
        backend = {"type": "openai", "url": url, "model": SMOLLM, "prompt": "{{ body }}"}
        backend |= {"max_tokens": 24, "request": {"params": {"temperature": 0}}}
        given = {"uri": f"{tmp_path}/in", "id": "id"}
        job = {"task": "generate", "input": given, "output": f"{tmp_path}/out", "backend": backend}
        job = changed(job, limits__max_failure_rate=1, backend__rate={"max_concurrency": 1})
        summary = run(job)
        short, long = map(rows(tmp_path / "out").get, bodies)
        assert (short["error"], short["finish_reason"]) == (None, "stop")
        assert "yes" in short["text"].lower()
        assert (long["error"], long["finish_reason"]) == ("bad_response", "length")
        assert (long["output_tokens"], len(long["text"]) > 40) == (24, True)
        assert summary.input_tokens == short["input_tokens"] + long["input_tokens"] > 40

        run(changed(job, backend__schema={"answer": ["yes", "no"]}), overwrite=True, limit=1)
        unfit = rows(tmp_path / "out")["short"]
        assert (unfit["error"], unfit["text"], unfit["answer"]) == (
            "bad_response",
            short["text"],
            None,
        )
