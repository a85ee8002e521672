"""Processes that die, hang, stop and overlap. Each job ends with every id once.

Every test runs on both executors, and most of them on Ray only in `make test-full`.
"""

import json
import os
import signal
from collections import Counter

import psutil
import pytest

from shardwork import Output
from tests.support.harness import (
    changed,
    cli,
    echo_job,
    ended,
    errors,
    files,
    invoke,
    is_alive,
    job_file,
    journal,
    jsonl,
    listener_job,
    numbered,
    put,
    rows,
    run,
    started,
    started_tuned,
    wait_for,
    wav,
)
from tests.support.tars import tar

UNIT = 10
# Two workers, each with a unit running and one on its way to the driver.
IN_FLIGHT = 4 * UNIT


@pytest.fixture
def job(tmp_path, executor):
    """Its model is slow until the file `pause` is deleted."""
    pause = put(tmp_path / "pause", "")
    return echo_job(
        tmp_path,
        backend__options={"journal": f"{tmp_path}/seen", "seconds": 0.05, "pause": str(pause)},
        backend__batch_size=2,
        resources={"unit_rows": UNIT, "workers": 2, "executor": executor},
    )


def after_more_rows(path, count):
    """Waits until the model has been given this many more rows; gives the last one's process."""
    goal = len(journal(path)) + count
    return wait_for(lambda: journal(path)[goal - 1 :])[-1][0]


def kill_coordinator(driver):
    from shardwork.jobs.executors.ray.coordinator import CoordinatorActor
    from tests.support.clusters import ray_processes

    (process,) = ray_processes(f"::{CoordinatorActor.__name__}", driver.pid)
    process.kill()


def test_kill_9_of_workers_coordinators_and_drivers(job, tmp_path, executor):
    put(tmp_path / "in/a.jsonl", numbered(800))
    path, seen, out = job_file(tmp_path, job), tmp_path / "seen", tmp_path / "out"
    for victims in (["worker", "worker"], ["coordinator", "worker"]):
        with started("run", path) as driver:
            for victim in victims:
                busy_worker = after_more_rows(seen, 55)
                if victim == "worker":
                    os.kill(busy_worker, signal.SIGKILL)
                elif executor == "ray":
                    # The local executor's coordinator is the driver.
                    kill_coordinator(driver)
            # More rows than the workers had been handed before the last kill.
            after_more_rows(seen, 75)
            committed = rows(out)
            driver.kill()
            driver.wait()
        assert not (out / "_SUCCESS").exists()
    (tmp_path / "pause").unlink()
    assert run(job).complete
    assert rows(out).keys() == set(map(str, range(800)))
    assert not errors(out)
    assert committed
    assert committed.items() <= rows(out).items()
    assert len(journal(seen)) <= 800 + 4 * UNIT + 2 * IN_FLIGHT


@pytest.mark.slow
@pytest.mark.parametrize("source", ["tar", "by_id", "chained", "partitioned"])
def test_kill_9_with_each_kind_of_source(job, tmp_path, source):
    seen, out, ids = tmp_path / "seen", tmp_path / "out", set(map(str, range(300)))
    put(tmp_path / "in/day=1/a.jsonl", numbered(300))
    quick = changed(job, backend__options={})
    if source == "tar":
        put(tmp_path / "a.tar", tar({f"{id}.id": id for id in ids}))
        job = changed(job, input=str(tmp_path / "a.tar"))
    elif source == "by_id":
        put(tmp_path / "in/day=1/a.jsonl", numbered(10))
        run(job := changed(job, input__on_change="by_id"))
        put(tmp_path / "in/day=1/a.jsonl", b"\n" + numbered(300))
    elif source == "chained":
        run(changed(quick, output=str(tmp_path / "first")))
        job = changed(job, input={"output": str(tmp_path / "first")})
    else:
        job = changed(job, output={"uri": str(out), "partition_by": "day"})
    with started("run", job_file(tmp_path, job)) as driver:
        os.kill(after_more_rows(seen, 55), signal.SIGKILL)
        after_more_rows(seen, 75)
        committed = Output(out).to_arrow().to_pylist()
        driver.kill()
        driver.wait()
    (tmp_path / "pause").unlink()
    assert run(job).succeeded == 300
    written = Output(out).to_arrow().to_pylist()
    assert {row["id"] for row in written} == ids
    assert committed
    assert all(row in written for row in committed)
    assert len(journal(seen)) <= 300 + UNIT + IN_FLIGHT
    assert Output(out).verify().ok


@pytest.mark.parametrize(
    ("executor", "model"),
    [
        ("local", "Echo"),
        pytest.param("local", "ArrowEcho", marks=pytest.mark.slow),
        pytest.param("ray", "Echo", marks=pytest.mark.ray),
        pytest.param("ray", "ArrowEcho", marks=[pytest.mark.ray, pytest.mark.slow]),
    ],
)
def test_rows_that_raise_segfault_hang_or_get_killed(job, tmp_path, model):
    actions = {"raise": [3], "segfault": [14], "hang": [25], "kill": [36]}
    put(tmp_path / "in/a.jsonl", numbered(80, **actions))
    job = changed(job, backend__class=f"tests.support.models:{model}")
    result = cli("run", job_file(tmp_path, changed(job, limits__row_timeout=3)))
    assert result.returncode == 0, result.stderr
    written = rows(tmp_path / "out")
    assert written.keys() == set(map(str, range(80)))
    assert errors(tmp_path / "out") == {
        "3": "model_error",
        "14": "worker_crash",
        "25": "timeout",
        "36": "worker_crash",
    }
    assert "Segmentation fault" in written["14"]["error_message"]
    times = Counter(id for _, id in journal(tmp_path / "seen"))
    # A few of the other units' rows may have served as controls.
    assert sum(times[str(row)] != 1 for row in range(40, 80)) <= 4, times
    assert "raylet" not in result.stdout + result.stderr


@pytest.mark.slow
def test_a_row_that_crashes_in_a_large_arrow_batch_fails_alone(tmp_path, executor):
    put(tmp_path / "in/a.jsonl", numbered(5000, segfault=[4321], **{"raise": [77]}))
    backend = {"class": "tests.support.models:ArrowEcho", "batch_size": 5000}
    job = echo_job(tmp_path, backend=backend, resources={"executor": executor, "unit_rows": 5000})
    assert cli("run", job_file(tmp_path, job)).returncode == 0
    assert len(rows(tmp_path / "out")) == 5000
    assert errors(tmp_path / "out") == {"77": "model_error", "4321": "worker_crash"}


@pytest.mark.slow
def test_a_slow_model_gets_smaller_batches_and_loses_no_row(job, tmp_path):
    put(tmp_path / "in/a.jsonl", numbered(24))
    slow = {
        "backend__class": "tests.support.models:Slow",
        "backend__batch_size": 8,
        "limits__row_timeout": 2,
    }
    result = cli("run", job_file(tmp_path, changed(job, resources__unit_rows=24, **slow)))
    assert "lower backend.batch_size" in result.stderr
    assert (len(rows(tmp_path / "out")), errors(tmp_path / "out")) == (24, {})
    assert len(journal(tmp_path / "seen")) == 24 + 8


@pytest.mark.slow
def test_a_row_that_breaks_the_gpu_fails_alone(tmp_path, executor):
    put(tmp_path / "in/a.jsonl", numbered(40, **{"assert": [5]}))
    job = echo_job(tmp_path, backend__class="tests.support.models:BreaksItsGpu")
    cli("run", job_file(tmp_path, changed(job, resources__executor=executor)))
    assert (len(rows(tmp_path / "out")), errors(tmp_path / "out")) == (40, {"5": "worker_crash"})
    assert "device-side assert" in rows(tmp_path / "out")["5"]["error_message"]


@pytest.mark.slow
def test_a_model_that_crashes_on_every_row_leaves_them_pending(tmp_path, executor):
    put(tmp_path / "in/a.jsonl", numbered(16, segfault=range(16)))
    job = echo_job(tmp_path, resources__executor=executor)
    with started("run", job_file(tmp_path, job)) as driver:
        summary = ended(driver, 1)
    assert (summary["rows"], summary["pending"]) == (0, 16)
    assert "Every row that was tried" in summary["error"]


def test_a_decoder_that_segfaults_costs_one_row(tmp_path, executor):
    for name in "abcd":
        put(tmp_path / f"in/{name}.flac", wav(0.3 if name == "c" else 0.1, format="FLAC"))
    # Every process of the run gets a libsndfile that crashes on one length of audio.
    put(
        tmp_path / "site/sitecustomize.py",
        "import ctypes, soundfile\nread = soundfile.SoundFile.read\n"
        "soundfile.SoundFile.read = lambda self, *a, **k: "
        "ctypes.string_at(0) if self.frames == 4800 else read(self, *a, **k)\n",
    )
    path = filter(None, [str(tmp_path / "site"), os.environ.get("PYTHONPATH")])
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(path)}
    resources = {"workers": 1, "executor": executor}
    job = listener_job(tmp_path, resources=resources, limits__max_failure_rate=0.5)
    result = cli("run", job_file(tmp_path, job), env=environment)
    assert result.returncode == 0, result.stderr
    assert len(rows(tmp_path / "out")) == 4
    assert errors(tmp_path / "out") == {"c.flac": "worker_crash"}


def test_a_model_that_crashes_on_loading_stops_the_run(tmp_path, executor):
    put(tmp_path / "in/a.jsonl", numbered(5))
    job = echo_job(tmp_path, backend__class="tests.support.models:CrashesOnLoad")
    job = changed(job, resources__executor=executor)
    with started("run", job_file(tmp_path, job)) as driver:
        summary = ended(driver, 1)
    assert (summary["rows"], summary["pending"]) == (0, 5)
    assert "loading the model" in summary["error"]


def in_bucket(job, s3, count, objects):
    """The job, over `count` records in the bucket that name so many objects."""
    for number in range(objects):
        s3.put(f"in/{number}.bin", b"media")
    records = [{"id": row, "media": f"{row % objects}.bin"} for row in range(count)]
    s3.put("in/a.jsonl", jsonl(records))
    return changed(job, input__uri=f"{s3.uri}/in", input__media="media", output=f"{s3.uri}/out")


@pytest.mark.parametrize(("method", "paths"), [("GET", ".bin"), ("PUT", "/out/")])
def test_a_store_outage_is_waited_out(job, tmp_path, s3, proxy, method, paths):
    gate, refusals = tmp_path / "gate", Counter()
    job = changed(in_bucket(job, s3, 80, objects=3), backend__options__gate=str(gate))
    (tmp_path / "pause").unlink()

    def outage(requested_method, path):
        if requested_method != method or paths not in path:
            return None
        refusals[path] += 1
        return "reset" if method == "PUT" else (503, "SlowDown")

    with started_tuned(job, {"backoff_scale": 0.01}) as driver:
        wait_for((tmp_path / "seen").exists)
        proxy.fault = outage
        gate.touch()
        assert any("Waiting up to 600 s for the store" in line for line in driver.stderr)
        # It lasts longer than the attempts that one bad object gets.
        wait_for(lambda: max(list(refusals.values())) >= 30)
        proxy.fault = lambda method, path: None
        assert ended(driver)["succeeded"] == 80
    assert sorted(int(row["id"]) for row in s3.rows("out")) == list(range(80))
    assert len(journal(tmp_path / "seen")) == 80


@pytest.fixture
def start_driver(executor):
    """Starts a driver. While a Ray starts, it could not renew a lease as short as `tuning` says."""

    def start(job, tuning, **options):
        return started_tuned(job, tuning if executor == "local" else {}, **options)

    return start


def test_two_runs_started_together(job, tmp_path, start_driver):
    put(tmp_path / "in/a.jsonl", numbered(40))
    job, tuning = (
        changed(job, backend__options__gate=f"{tmp_path}/gate"),
        {"lease_renew_seconds": 0.5},
    )
    with start_driver(job, tuning) as one, start_driver(job, tuning) as other:
        loser = wait_for(lambda: next((p for p in (one, other) if p.poll() is not None), None))
        assert "Another run is working" in ended(loser, 1)["error"]
        wait_for((tmp_path / "seen").exists)
        assert json.loads(invoke("status", tmp_path / "out", "--json").stdout)["running"]
        put(tmp_path / "gate", "")
        assert ended(one if loser is other else other)["processed"] == 40
    assert len(rows(tmp_path / "out")) == len(journal(tmp_path / "seen")) == 40


@pytest.mark.parametrize("successor", ["retry", "overwrite"])
def test_a_paused_run_changes_nothing_when_it_wakes(job, tmp_path, start_driver, successor):
    """The driver is paused with its worker, so that both are still there to do harm."""
    put(tmp_path / "in/a.jsonl", numbered(20, **{"raise": [3]}))
    out, job = tmp_path / "out", changed(job, resources__workers=1)
    tuning = {"lease_renew_seconds": 0.25, "lease_silence_seconds": 2}
    old_options, new_options = {}, {"overwrite": True}
    if successor == "retry":
        run(job)
        (tmp_path / "seen").unlink()
        old_options = new_options = {"retry": True, "allow_change": True}
    old = changed(job, backend__options__gate=f"{tmp_path}/gate", backend__options__tag="old")
    new = changed(job, backend__options__fixed=True, backend__options__tag="new")
    with start_driver(old, tuning, **old_options) as stale:
        worker = psutil.Process(after_more_rows(tmp_path / "seen", 1))
        paused = [psutil.Process(stale.pid), worker]
        try:
            for process in paused:
                process.suspend()
            with start_driver(new, tuning, **new_options) as driver:
                ended(driver)
            before = files(out)
            put(tmp_path / "gate", "")
        finally:
            for process in reversed(paused):
                process.resume()
        assert "taken over" in ended(stale, 1)["error"]
    assert files(out) == before
    assert (len(rows(out)), rows(out)["3"]["tag"], errors(out)) == (20, "new", {})


@pytest.mark.parametrize(
    ("number", "send"),
    [(signal.SIGINT, os.killpg), (signal.SIGTERM, os.kill)],
    ids=["^C", "TERM"],
)
def test_a_signal_stops_resumably_without_waiting_for_the_model(job, tmp_path, number, send):
    put(tmp_path / "in/a.jsonl", numbered(400))
    gate = put(tmp_path / "gate", "")
    job = changed(job, backend__options__gate=str(gate))
    with started("run", job_file(tmp_path, job)) as driver:
        wait_for(lambda: list((tmp_path / "out").glob("part-*")))
        gate.unlink()
        children = psutil.Process(driver.pid).children(recursive=True)
        send(driver.pid, number)
        summary = ended(driver, 1)
        wait_for(lambda: not any(map(is_alive, children)), 30)
    assert (summary["error"], summary["complete"]) == ("Interrupted.", False)
    put(gate, "")
    (tmp_path / "pause").unlink()
    run(job)
    assert len(rows(tmp_path / "out")) == 400
