"""A task, a backend and an input format that exist only in this file run end to end.

They are also the examples that docs/development.md points to.
"""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Annotated, Literal

import pyarrow as pa
import pytest
from pydantic import Field
from typer.testing import CliRunner

import shardwork
from shardwork.connectors.errors import RowError, SetupError
from shardwork.connectors.formats.base import InputFormat
from shardwork.connectors.formats.batches import Record, batched
from shardwork.connectors.formats.registry import FORMATS
from shardwork.inference.backends.base import Answered, Backend, BackendSettings, Failed, Runner
from shardwork.inference.backends.registry import BACKENDS
from shardwork.inference.media.kinds import IMAGE
from shardwork.inference.settings import MayChange
from shardwork.inference.tasks.base import Task
from shardwork.inference.tasks.registry import TASKS
from shardwork.jobs.cli import app
from shardwork.jobs.commands.plan.estimate import EstimateOptions, estimate
from shardwork.jobs.config.load import build_job
from tests.support.harness import changed, errors, job_file, put, rows, run, runtime
from tests.support.loopback import ROOT
from tests.support.outputs import photo

# The task: how dark an image is.


def add_pixels(picture, answer):
    return {**answer, "pixels": picture.width * picture.height}


TASK = Task(
    name="darkness",
    media=IMAGE,
    columns=pa.schema([("dark", pa.int64()), ("pixels", pa.int64())]),
    complete=add_pixels,
)


class CountDark:
    """For the `python` backend."""

    def __call__(self, batch):
        return [{"dark": int((pixels.max(axis=2) < 128).sum())} for pixels in batch]


# The backend: it counts the pixels below a level, and turns away wide images while a file exists.


class LevelSettings(BackendSettings):
    type: Literal["level"] = "level"
    level: int = Field(128, description="Pixels below this are dark.")
    outage: Annotated[str | None, MayChange] = Field(None, description="A file.")

    def build(self, context):
        return LevelBackend(self, context)


class LevelBackend(Backend[LevelSettings]):
    def open(self, env):
        return LevelRunner(self.settings, self.context.task)


class LevelRunner(Runner):
    def __init__(self, settings, task):
        self.settings, self.task = settings, task

    def run(self, items, guard):
        for (row,) in items.batches(1):
            (picture,) = items.take([row])
            (view,) = picture.views()
            dark = int((view.pixels.max(axis=2) < self.settings.level).sum())
            if dark > 1000 and self.settings.outage and Path(self.settings.outage).exists():
                yield Failed(row, RowError("rejected", "Too dark."))
            else:
                yield Answered([row], [self.task.complete(picture, {"dark": dark})])


# The input format: `key=value` pairs, a record a line.


class Pairs(InputFormat):
    name = "pairs"
    label = "pairs"
    extensions = frozenset({"pairs"})

    def read(self, stores, split, fields):
        return batched(self.records(stores.read(split.uri).decode()))

    def records(self, text):
        for number, line in enumerate(text.splitlines()):
            pairs = [word.split("=", 1) for word in line.split()]
            is_valid = all(len(pair) == 2 for pair in pairs)
            yield Record(number, dict(pairs) if is_valid else RowError("invalid_record", line))


ENTRIES = [
    (TASKS, "darkness", __name__),
    (BACKENDS, "level", LevelSettings),
    (FORMATS, "pairs", Pairs()),
]


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    for entry in ENTRIES:
        monkeypatch.setitem(*entry)


@pytest.fixture
def job(tmp_path):
    """Image N has a black box of 16 by 16 N pixels."""
    for number in range(1, 6):
        put(tmp_path / f"photos/{number}.jpg", photo((0, 0, 16, 16 * number)))
    lines = [f"name=n{number} file=../photos/{number}.jpg" for number in range(1, 6)]
    put(tmp_path / "in/a.pairs", "\n".join([*lines[:3], "no pair"]))
    put(tmp_path / "in/b.PAIRS", "\n".join(lines[3:]))
    return {
        "task": "darkness",
        "input": {"uri": f"{tmp_path}/in", "media": "file", "id": "name", "keep": ["file"]},
        "output": f"{tmp_path}/out",
        "backend": {"type": "level"},
        "limits": {"max_failure_rate": 0.9},
    }


def darkness(output):
    return {
        id: (row["dark"], row["pixels"]) for id, row in rows(output).items() if not row["error"]
    }


def command(*arguments):
    return json.loads(CliRunner().invoke(app, [*map(str, arguments), "--json"]).stdout)


EXPECTED = {f"n{number}": (256 * number, 60_000) for number in range(1, 6)}


def test_all_three_run_resume_retry_and_are_reviewed(job, tmp_path):
    out, outage = tmp_path / "out", put(tmp_path / "outage", "")
    planned = estimate(build_job(job), EstimateOptions(), runtime())
    assert (planned.rows, planned.failures.keys()) == (6, {"invalid_record"})
    assert planned.results[0] == {"id": "n1", "dark": "256", "pixels": "60000"}

    assert run(job, limit=2).processed == 2
    assert run(changed(job, backend__outage=str(outage))).processed == 4
    assert errors(out) == {"a.pairs#3": "invalid_record", "n4": "rejected", "n5": "rejected"}
    outage.unlink()
    assert run(job, retry=True, causes=["rejected"]).processed == 2
    assert darkness(out) == EXPECTED
    assert rows(out)["n2"]["input_file"] == "../photos/2.jpg"
    with pytest.raises(shardwork.JobError, match=r"backend\.level: 128 -> 0"):
        run(changed(job, backend__level=0))

    verified = command("verify", out)
    assert (verified["ok"], verified["rows"], verified["warnings"]) == (True, 6, [])
    assert "dark" in command("report", out)["distributions"]
    assert command("export", out, tmp_path / "rows.csv")["rows"] == 6
    run(changed(job, backend__level=0, output=f"{tmp_path}/other"))
    compared = command("compare", out, tmp_path / "other")
    assert (compared["both_succeeded"], compared["agreeing"]) == (5, 0)


def test_the_task_runs_on_a_folder_with_a_users_class_and_after_prepare(job, tmp_path):
    job = changed(job, input=f"{tmp_path}/photos", backend={"class": f"{__name__}:CountDark"})
    expected = {f"{id[1:]}.jpg": values for id, values in EXPECTED.items()}
    run(job)
    assert darkness(tmp_path / "out") == expected
    run(changed(job, backend={"type": "prepare"}, output=f"{tmp_path}/prepared"))
    run(changed(job, input=f"{tmp_path}/prepared", output=f"{tmp_path}/again"))
    assert darkness(tmp_path / "again") == expected


@pytest.mark.parametrize(
    ("backend", "message"),
    [
        ({"type": "torch"}, "task: darkness needs a backend.*torch has no model for it"),
        ({"type": "http", "url": "http://127.0.0.1:9"}, "http cannot run task: darkness"),
        ({"type": "level", "levle": 1}, "Did you mean backend.level"),
    ],
)
def test_mistakes_are_refused_by_name(job, backend, message):
    with pytest.raises(SetupError, match=message):
        build_job(changed(job, backend=backend))


def register():
    for registry, name, entry in ENTRIES:
        registry[name] = entry


def run_on_ray(path):
    """The real registries are complete in every process, and these are completed by a hook."""
    import ray

    register()
    hook = {"worker_process_setup_hook": f"{__name__}.register"}
    ray.init(num_cpus=1, include_dashboard=False, runtime_env=hook)
    shardwork.run(path)


@pytest.mark.slow
@pytest.mark.ray
def test_all_three_run_on_ray(job, tmp_path):
    program = f"import sys, {__name__} as toys; toys.run_on_ray(sys.argv[1])"
    # Ray runs the hook before it gives a worker the driver's path.
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    command = [sys.executable, "-c", program, job_file(tmp_path, job)]
    subprocess.run(command, check=True, timeout=300, env={**os.environ, "PYTHONPATH": path})
    assert darkness(tmp_path / "out") == EXPECTED
    assert errors(tmp_path / "out") == {"a.pairs#3": "invalid_record"}
