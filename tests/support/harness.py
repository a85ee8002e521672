"""Builds corpora and jobs, runs them, and reads outputs as a user would."""

import io
import json
import os
import pickle
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import psutil
import pyarrow.parquet as pq
import soundfile
import yaml
from typer.testing import CliRunner

from shardwork.connectors.ratelimit.coordinator import RateCoordinator
from shardwork.connectors.stores.client import Stores, connect_driver
from shardwork.connectors.tuning import Tuning
from shardwork.jobs.cli import app
from shardwork.jobs.config.load import build_job, with_setting
from shardwork.jobs.driver.options import RunOptions
from shardwork.jobs.driver.preflight import Runtime
from shardwork.jobs.driver.run import execute
from shardwork.jobs.executors.base import Executor
from shardwork.jobs.executors.crash_log import CrashLog
from shardwork.jobs.executors.sizing import Node
from shardwork.jobs.worker import watchdog
from shardwork.jobs.worker.worker import Worker, preprocess_stage

TINY = "openai/whisper-tiny"
SHARDWORK = [sys.executable, "-m", "shardwork"]


class InProcessExecutor(Executor):
    """The real worker in this process, for tests in which no process is killed.

    As on any executor, all that they are given is pickled. Units take turns between the two routes:
    preprocessed by the worker, and preprocessed elsewhere and sent as a shard.
    """

    starts = 0
    """How many have been made in this process."""

    def __init__(self, before_unit=lambda work: None):
        InProcessExecutor.starts += 1
        self.before_unit = before_unit

    def nodes(self):
        return [Node(cpus=2)]

    def run(self, context, work_items, pool):
        # A test's own store drivers stay the very objects that it watches.
        stores = context.output.stores
        context = replace(context, output=replace(context.output, stores=Stores()))
        context = copied(context)
        context = replace(context, output=replace(context.output, stores=stores))
        coordinator = RateCoordinator(context.quota)

        async def link(report):
            return coordinator.grant(report, time.monotonic())

        self.crashes = crashes = InProcessCrashes()
        worker = None
        try:
            for number, work in enumerate(work_items):
                self.before_unit(work)
                outcome = None
                while not outcome:
                    try:
                        with mock.patch.object(watchdog, "_exit", crashes.die):
                            worker = worker or Worker(context, crashes.history, link, name="only")
                            unit = copied(work)
                            if (gpu := bool(pool.gpus)) or number % 2:
                                unit = preprocess_stage(context, crashes.history, unit, spills=gpu)
                            outcome = worker(copied(unit))
                    except WorkerExit:
                        if worker:
                            worker.close()
                        worker = None
                crashes.log.forget(work.unit)
                yield copied(outcome)
        finally:
            if worker:
                worker.close()


class WorkerExit(KeyboardInterrupt):
    """In place of the end of a worker's process. Nothing in a worker catches it."""


class InProcessCrashes:
    """The crash history of workers whose death is an exception."""

    def __init__(self):
        self.log = CrashLog()
        self._records = {}

    def history(self, key, notes):
        earlier = self.log.begin(key, notes)
        return list(self.log.record(key, self._records.pop(earlier, None))) if earlier else []

    def die(self, status=1):
        """Read the notes now, since the exception tidies them away."""
        for notes in self.log.latest_notes():
            if record := watchdog.read_notes(notes):
                self._records[notes] = record
        raise WorkerExit


def copied(value):
    return pickle.loads(pickle.dumps(value))


def runtime(stores=None, executor=None):
    return Runtime(
        start_executor=lambda job, terminal: nullcontext(executor or InProcessExecutor()),
        stores=stores or tuned(),
    )


def run(job, stores=None, executor=None, **options):
    """Runs a job in this process. `stores` brings the test's own tuning and drivers."""
    return execute(build_job(job), RunOptions(**options), runtime(stores, executor))


def tuned(connect=connect_driver, **tuning):
    """Stores with the given tunables, and by default with short backoffs and polls."""
    short = {"backoff_scale": 0.05, "cloud_poll_seconds": 0.05, "cloud_create_seconds": 1}
    short["recovery_seconds"] = 0.5
    return Stores(tuning=Tuning(**short | tuning), connect=connect)


def changed(job, **settings):
    """A copy of the job; `input__id="x"` sets input.id."""
    for key, value in settings.items():
        job = with_setting(job, key.replace("__", "."), value)
    return job


def echo_job(base, **settings):
    """A job over the records in `base`/in, with a user's default limits.

    A test in which many rows fail passes `limits__max_failure_rate=1`.
    """
    job = {
        "task": "predict",
        "input": {"uri": f"{base}/in", "id": "id"},
        "output": f"{base}/out",
        "backend": {"type": "python", "class": "tests.support.models:Echo"},
    }
    return changed(job, **settings)


def listener_job(base, **settings):
    """As `echo_job`, over recordings."""
    job = echo_job(
        base, task="transcribe", input=f"{base}/in", backend__class="tests.support.models:Listener"
    )
    return changed(job, **settings)


def put(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data.encode() if isinstance(data, str) else data)
    return path


def jsonl(records):
    return "".join(json.dumps(record) + "\n" for record in records).encode()


def numbered(count, prefix="", **actions):
    """Records with ids from 0. `segfault=[3]` tells Echo what to do on which."""
    does = {row: action for action, rows in actions.items() for row in rows}
    return jsonl({"id": f"{prefix}{row}", "do": does.get(row)} for row in range(count))


def wav(seconds=0.1, level=0.5, rate=16000, format="WAV"):
    file = io.BytesIO()
    tone = level * np.sin(np.arange(round(seconds * rate)) * 2 * np.pi * 440 / rate)
    soundfile.write(file, tone, rate, format=format)
    return file.getvalue()


def rows(output):
    """By id, having checked that no id is there twice."""
    found = pq.read_table(output).to_pylist() if list(Path(output).glob("part-*")) else []
    by_id = {row["id"]: row for row in found}
    assert len(by_id) == len(found) == len({row["source"] for row in found})
    return by_id


def errors(output):
    return {id: row["error"] for id, row in rows(output).items() if row["error"]}


def files(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def journal(path):
    """The (process id, row id) of every row that Echo was given."""
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [(int(line.split()[0]), line.split()[1]) for line in lines]


def job_file(folder, job, name="job.yaml"):
    return put(folder / name, yaml.safe_dump(job))


def invoke(*arguments):
    """Runs a command that starts no workers in this process. The result is like that of `cli`."""
    arguments = list(map(str, arguments))
    with ExitStack() as restore:
        for number in (signal.SIGINT, signal.SIGTERM):
            restore.callback(signal.signal, number, signal.getsignal(number))
        result = CliRunner().invoke(app, arguments, prog_name="shardwork", catch_exceptions=False)
    return subprocess.CompletedProcess(arguments, result.exit_code, result.stdout, result.stderr)


def cli(*arguments, **options):
    """Runs a command in a process of its own."""
    command = [*SHARDWORK, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=400, **options)


def started(*arguments, **pipes):
    """The command in the background. What it leaves running is killed afterwards."""
    return _in_background([*SHARDWORK, *map(str, arguments), "--json"], **pipes)


def started_tuned(job, tuning=None, **options):
    """As `started`, but a process that calls `run` with these tunables and options."""
    request = json.dumps({"job": job, "tuning": tuning or {}, "options": options})
    return _in_background([sys.executable, "-m", "tests.support.tuned_driver", request])


@contextmanager
def _in_background(command, **pipes):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | pipes
    with subprocess.Popen(command, start_new_session=True, **pipes) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def ended(process, status=0):
    stdout, stderr = process.communicate(timeout=300)
    assert process.returncode == status, f"{stdout}\n{stderr}"
    return json.loads(stdout)


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.02)
    return value
