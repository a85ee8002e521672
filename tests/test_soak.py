"""Real processes are killed at random, while the store and the endpoint fail and lie.

Each executor gets SHARDWORK_SOAK_KILLS kills, half with a local model and half with an endpoint.
"""

import json
import os
import random
import time
from collections import Counter
from contextlib import ExitStack, suppress

import psutil
import pytest

from tests.support.endpoints import RESET, Reply
from tests.support.harness import changed, echo_job, invoke, job_file, numbered, started, wait_for

KILLS = int(os.environ.get("SHARDWORK_SOAK_KILLS", "20"))
FILE_ROWS = 2000
BAD_ROWS = {"python": ("raise", "model_error"), "http": ("refuse", "rejected")}
VICTIMS = {
    "local": {"worker": 5, "driver": 1},
    "ray": {"worker": 12, "coordinator": 2, "read task": 2, "driver": 1},
}


class Weather:
    """The faults of the store and the endpoint: a few at all times, and now and then an outage."""

    def __init__(self):
        self.chance = random.Random(0)
        self.faults = Counter()
        self.commits = 0
        self.is_calm = False
        self.outage_ends = {"store": 0, "endpoint": 0}

    def store(self, method, path):
        faults = [(503, "SlowDown"), "reset", *[(404, "NoSuchKey")] * (method != "PUT")]
        fault = self._draw("store", faults, rate=0.02, in_outage=faults[0])
        if not fault and method == "PUT" and "/out/part-" in path:
            self.commits += 1
        return fault

    def endpoint(self, request):
        page = Reply(200, b"<html>Back soon</html>", {"Content-Type": "text/html"})
        faults = [Reply(503), Reply(500), Reply(429), RESET, page]
        if fault := self._draw("endpoint", faults, rate=0.05, in_outage=page):
            return fault
        time.sleep(0.03)
        record = request.json
        return Reply(400, {"error": "no"}) if record["do"] else {"seen": json.dumps(record)}

    def _draw(self, service, faults, rate, in_outage):
        fault = self.chance.choice(faults) if self.chance.random() < rate else None
        if time.monotonic() < self.outage_ends[service]:
            fault = in_outage
        if not fault or self.is_calm:
            return None
        self.faults[service] += 1
        return fault


def processes(victim, executor, driver):
    if victim == "driver":
        return [psutil.Process(driver.pid)]
    if executor == "local":
        return psutil.Process(driver.pid).children()
    from tests.support.clusters import ray_processes

    titles = {
        "worker": "WorkerActor",
        "coordinator": "::CoordinatorActor",
        "read task": "ray::Read",
    }
    return ray_processes(titles[victim])


@pytest.mark.slow
@pytest.mark.timeout(600 + 30 * KILLS)
@pytest.mark.parametrize("backend", ["python", "http"])
def test_kills_and_faults_lose_double_and_blame_no_row(
    tmp_path, executor, backend, s3, proxy, http
):
    draw, weather, kills = random.Random(1), Weather(), Counter()
    proxy.fault, http.answer = weather.store, weather.endpoint
    job = echo_job(s3.uri, backend__options__seconds=0.1, backend__batch_size=5)
    if backend == "http":
        job = changed(job, backend=http.backend | {"response": {"seen": "seen"}})
    resources = {"unit_rows": 20, "workers": 2, "executor": executor}
    path = job_file(tmp_path, changed(job, resources=resources))
    action, cause = BAD_ROWS[backend]
    files, endings = [], Counter()

    def add_file():
        files.append(prefix := f"{len(files)}-")
        s3.put(f"in/{prefix}.jsonl", numbered(FILE_ROWS, prefix, **{action: [107, 1500]}))

    with ExitStack() as stack:
        if executor == "ray":
            from tests.support.clusters import cluster

            stack.enter_context(cluster()).add(cpus=2)
        add_file()
        log = stack.enter_context(open(tmp_path / "log", "a"))
        driver = stack.enter_context(started("run", path, stderr=log))
        while kills.total() < KILLS // 2:
            goal = weather.commits + 2
            wait_for(lambda: weather.commits >= goal or driver.poll() is not None, 300)  # noqa: B023
            time.sleep(draw.random() / 2)
            if driver.poll() is not None:
                error = json.loads(driver.stdout.read() or "{}").get("error")
                endings[driver.returncode, error] += 1
                assert driver.returncode in (0, 1, -9), error
                if driver.returncode == 0:
                    add_file()
                driver = stack.enter_context(started("run", path, stderr=log))
                continue
            if draw.random() < 0.1:
                weather.outage_ends[draw.choice(["store", "endpoint"])] = time.monotonic() + 3
            (victim,) = draw.choices(*zip(*VICTIMS[executor].items(), strict=True))
            with suppress(psutil.NoSuchProcess, IndexError):
                draw.choice(processes(victim, executor, driver)).kill()
                kills[victim] += 1
        weather.is_calm = True
        driver.communicate(timeout=600)
        with started("run", path, stderr=log) as last:
            assert json.loads(last.communicate(timeout=600)[0])["complete"]
    print(f"kills {dict(kills)}, faults {dict(weather.faults)}, endings {dict(endings)}")

    written = s3.rows("out")
    expected = {f"{prefix}{row}": None for prefix in files for row in range(FILE_ROWS)}
    expected |= {f"{prefix}{row}": cause for prefix in files for row in (107, 1500)}
    assert len(written) == len(expected)
    assert {row["id"]: row["error"] for row in written} == expected
    assert all(json.loads(row["seen"])["id"] == row["id"] for row in written if not row["error"])
    assert invoke("verify", f"{s3.uri}/out").returncode == 0
    assert weather.faults["store"]
    assert bool(weather.faults["endpoint"]) == (backend == "http")
