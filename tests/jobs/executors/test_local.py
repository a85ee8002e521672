"""The local executor, in the places that people call it from, and when its processes die."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

import shardwork
from tests.support.harness import (
    changed,
    cli,
    echo_job,
    errors,
    is_alive,
    job_file,
    jsonl,
    numbered,
    put,
    rows,
    started,
    wait_for,
    wav,
)

MODELS = """
import ctypes, os, re, sys, time, weakref
import pyarrow as pa

class Imports:
    columns = pa.schema([("has_ray", pa.bool_())])
    def __call__(self, batch):
        print("chatter")
        return [{"has_ray": "ray" in sys.modules}] * len(batch)

class Forks(Imports):
    def __call__(self, batch):
        if not os.fork():
            time.sleep(300)
            os._exit(0)
        for record in batch:
            if record["do"] == "segfault":
                ctypes.string_at(0)
            if record["do"] == "hang":
                open("hanging", "w").close()
                re.match(r"(a+)+$", "a" * 64 + "b")
        return super().__call__(batch)

class DiesReturning(Imports):
    def __init__(self):
        from shardwork.jobs.messages import UnitResult
        UnitResult.__reduce_ex__ = lambda *_: os._exit(1)

class LeavesCycles:
    columns = pa.schema([("alive", pa.int64())])
    alive = weakref.WeakSet()
    def __call__(self, batch):
        for _ in batch:
            cycle = Imports()
            cycle.itself = cycle
            self.alive.add(cycle)
        return [{"alive": len(self.alive)}] * len(batch)
"""
CALLERS = {
    "a script with no main guard": "print('once'); run()",
    "a daemonic process": """
import multiprocessing
print("once", flush=True)
process = multiprocessing.get_context("fork").Process(target=run, daemon=True)
process.start(); process.join(); sys.exit(process.exitcode)
""",
    "an event loop, with no file behind it": """
import asyncio
del __file__
async def cell():
    print("once"); run()
asyncio.run(cell())
""",
}


@pytest.fixture
def job(tmp_path, monkeypatch):
    put(tmp_path / "in/a.jsonl", numbered(40))
    put(tmp_path / "mine.py", MODELS)
    monkeypatch.chdir(tmp_path)
    return echo_job(tmp_path, backend__class="mine:Imports", resources__workers=2)


@pytest.mark.parametrize("caller", CALLERS)
def test_it_runs_with_no_ray_imported_from(caller, job, tmp_path):
    program = f"""
import sys, shardwork
def run():
    summary = shardwork.run({job!r})
    assert summary.succeeded == 40 and "ray" not in sys.modules
    assert "chatter" in open(summary.log).read()
{CALLERS[caller]}
"""
    script = put(tmp_path / "script.py", program)
    result = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=120)
    assert (result.returncode, result.stdout) == (0, "once\n"), result.stderr
    assert result.stderr.startswith("Executor: local")
    assert {row["has_ray"] for row in rows(tmp_path / "out").values()} == {False}


def test_two_threads_run_at_once_and_leave_no_process(tmp_path):
    """Each worker waits for the others, so the two runs overlap."""
    put(tmp_path / "in/a.jsonl", numbered(6))
    options = {"folder": f"{tmp_path}/workers", "workers": 4}
    backend = {"class": "tests.support.models:Devices", "options": options}
    job = echo_job(tmp_path, backend=backend, resources={"executor": "local", "workers": 2})
    outputs = [tmp_path / "one", tmp_path / "other"]
    with ThreadPoolExecutor() as threads:
        list(threads.map(shardwork.run, [changed(job, output=str(out)) for out in outputs]))
    # Six rows are few, and still each of a run's two workers gets some.
    workers = [{row["pid"] for row in rows(out).values()} for out in outputs]
    assert [len(pids) for pids in workers] == [2, 2]
    assert not any(map(psutil.pid_exists, workers[0] | workers[1]))


def test_killing_the_driver_ends_a_hung_worker_and_what_it_has_forked(job, tmp_path):
    put(tmp_path / "in/a.jsonl", numbered(40, hang=[0]))
    with started("run", job_file(tmp_path, changed(job, backend__class="mine:Forks"))) as driver:
        wait_for((tmp_path / "hanging").exists)
        family = psutil.Process(driver.pid).children(recursive=True)
        assert len(family) >= 3
        driver.kill()
        wait_for(lambda: not any(map(is_alive, family)), 20)


def test_workers_end_with_a_driver_whose_fork_lives_on(job, tmp_path):
    put(tmp_path / "in/a.jsonl", numbered(40, hang=[0]))
    program = f"""
import os, threading, time, shardwork
threading.Thread(target=shardwork.run, args=[{changed(job, backend__class="mine:Forks")!r}]).start()
while not os.path.exists("hanging"):
    time.sleep(0.1)
if not os.fork():
    print(os.getpid(), flush=True)
    time.sleep(60)
    os._exit(0)
"""
    with psutil.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE) as driver:
        fork = psutil.Process(int(driver.stdout.readline()))
        workers = set(driver.children(recursive=True)) - {fork}
        driver.kill()
        try:
            wait_for(lambda: not any(map(is_alive, workers)), 20)
            assert workers
            assert is_alive(fork)
        finally:
            fork.kill()


@pytest.mark.slow
def test_a_worker_that_always_dies_returning_a_unit_stops_the_run(job, tmp_path):
    job = changed(job, backend__class="mine:DiesReturning", resources__workers=1)
    result = cli("run", job_file(tmp_path, job))
    assert result.returncode == 1
    assert "died 6 times while receiving or returning" in result.stderr


def test_a_models_cyclic_garbage_is_collected(job, tmp_path):
    put(tmp_path / "in/a.jsonl", numbered(10_000))
    job = changed(job, backend__class="mine:LeavesCycles", resources__workers=1)
    assert cli("run", job_file(tmp_path, job)).returncode == 0
    assert max(row["alive"] for row in rows(tmp_path / "out").values()) < 2000


def test_a_class_in_the_script_itself_is_refused_with_the_remedy(job):
    job = changed(job, backend__class="__main__:Imports")
    program = f"{MODELS}\nimport shardwork\nshardwork.run({job!r})"
    result = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, timeout=120
    )
    assert "Put it in a module of its own" in result.stderr


@pytest.mark.slow
def test_a_crash_is_noticed_although_the_worker_has_forked(job, tmp_path):
    put(tmp_path / "in/a.jsonl", numbered(40, segfault=[1]))
    result = cli("run", job_file(tmp_path, changed(job, backend__class="mine:Forks")))
    assert result.returncode == 0, result.stderr
    assert errors(tmp_path / "out") == {"1": "worker_crash"}


def test_workers_that_cannot_start_stop_the_run(job, tmp_path):
    program = "import os, sys\nif sys.argv[0] == '-c':\n    print('no luck'); os._exit(7)"
    put(tmp_path / "site/sitecustomize.py", program)
    path = os.pathsep.join([str(tmp_path / "site"), os.environ.get("PYTHONPATH", "")])
    result = cli("run", job_file(tmp_path, job), "--json", env={**os.environ, "PYTHONPATH": path})
    summary = json.loads(result.stdout)
    assert (result.returncode, summary["pending"]) == (1, 40)
    assert "before it had started, last with status 7" in summary["error"]
    assert "no luck" in Path(summary["log"]).read_text()


def test_a_decoder_that_crashes_costs_an_endpoint_no_second_call(tmp_path, http):
    for number in range(12):
        put(tmp_path / f"in/{number:02}.flac", wav(0.3 if number == 7 else 0.1, format="FLAC"))
    program = (
        "import ctypes, soundfile\nread = soundfile.SoundFile.read\n"
        "soundfile.SoundFile.read = lambda self, *a, **k: "
        "ctypes.string_at(0) if self.frames == 4800 else read(self, *a, **k)\n"
    )
    put(tmp_path / "site/sitecustomize.py", program)
    path = os.pathsep.join([str(tmp_path / "site"), os.environ.get("PYTHONPATH", "")])
    http.answer = lambda request: {"text": "heard"}
    job = changed(http.job(tmp_path, "transcribe"), resources__unit_rows=2)
    result = cli("run", job_file(tmp_path, job), env={**os.environ, "PYTHONPATH": path})
    assert result.returncode == 0, result.stderr
    assert (errors(tmp_path / "out"), len(http.requests)) == ({"07.flac": "worker_crash"}, 11)


def test_an_unexpected_error_in_a_worker_stops_the_run_with_its_name(job, tmp_path):
    put(tmp_path / "in/a.jsonl", jsonl([{"id": 1}]))
    sabotage = "class Breaks(Imports):\n    def __init__(self): pa.concat_tables = None\n"
    put(tmp_path / "mine.py", MODELS + sabotage)
    result = cli("run", job_file(tmp_path, changed(job, backend__class="mine:Breaks")))
    assert (result.returncode, "A worker could not go on: TypeError" in result.stderr) == (1, True)
