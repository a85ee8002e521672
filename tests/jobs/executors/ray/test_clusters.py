"""Jobs on clusters of real Ray nodes: launching them, checking them, and nodes that come and go."""

import json
import os
import random
import re
import shutil
import subprocess
import sys
import time
from collections import Counter
from contextlib import ExitStack, suppress
from functools import partial

import psutil
import pytest
import requests
import yaml

from shardwork.jobs.executors.ray.coordinator import CoordinatorActor
from shardwork.jobs.executors.ray.executor import WorkerActor
from tests.support.clusters import cluster, ray_processes
from tests.support.harness import (
    changed,
    cli,
    echo_job,
    ended,
    errors,
    invoke,
    job_file,
    journal,
    jsonl,
    numbered,
    put,
    rows,
    started,
    wait_for,
)
from tests.support.loopback import ROOT
from tests.support.servers import script

pytestmark = pytest.mark.ray

MODEL = """
import pyarrow as pa, shardwork
from helpers.marks import MARK

class Model:
    columns = pa.schema([("said", pa.string()), ("code", pa.string())])
    def __init__(self, api_key): self.key = api_key
    def __call__(self, batch):
        said = [MARK + self.key + str(1 // record["n"]) for record in batch]
        return [{"said": one, "code": shardwork.__file__} for one in said]
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """A user's own, with a job whose third row fails."""
    put(tmp_path / "mine/model.py", MODEL)
    put(tmp_path / "mine/helpers/marks.py", "MARK = 'é'")
    put(tmp_path / "in/a.jsonl", jsonl({"id": n, "n": n != 2} for n in range(4)))
    backend = {"class": "model:Model", "options": {"api_key": "${KEY}"}}
    job_file(tmp_path / "mine", echo_job(tmp_path, backend=backend))
    monkeypatch.chdir(tmp_path / "mine")
    monkeypatch.setenv("KEY", "pa$$${word}")
    return tmp_path / "mine"


class TestThroughTheJobsApi:
    @pytest.fixture(scope="class")
    @staticmethod
    def nodes():
        with cluster(dashboard=True) as nodes:
            # Nodes that unpack a job into the same folder delete each other's copy.
            nodes.add(runtime_env_dir_name="elsewhere")
            yield nodes

    def ray_job(self, nodes, *command):
        options = ["--address", nodes.url, "--working-dir", ".", "--", *map(str, command)]
        return subprocess.run(
            [script("ray"), "job", "submit", *options], capture_output=True, text=True
        )

    def test_submit_ships_the_code_and_gives_the_jobs_status(self, nodes, folder, tmp_path):
        result = cli("submit", "job.yaml", "--address", nodes.url, "--set=output=../out", "--json")
        assert (result.returncode, json.loads(result.stdout)["rows"]) == (3, 4), result.stderr
        assert "Running 4 rows" in result.stderr
        assert len(result.stderr.splitlines()) < 20
        written = rows(tmp_path / "out")
        assert (written["0"]["said"], written["2"]["error"]) == ("épa$$${word}1", "model_error")
        assert "working_dir_files" in written["0"]["code"]

    def test_a_wrong_token_is_named(self, nodes, folder):
        if requests.get(f"{nodes.url}/api/jobs/", timeout=60).ok:
            assert os.environ.get("SHARDWORK_TEST_RAY"), "The pinned Ray asks for a token."
            pytest.skip("This release of Ray asks for no token by default.")
        environment = {**os.environ, "RAY_AUTH_TOKEN": "wrong"}
        result = cli("submit", "job.yaml", "--address", nodes.url, env=environment)
        assert (result.returncode, "RAY_AUTH_TOKEN" in result.stderr) == (2, True), result.stderr

    @pytest.mark.slow
    def test_submit_detaches(self, nodes, folder, tmp_path):
        result = cli("submit", "job.yaml", "--address", nodes.url, "--detach", "--limit", 2)
        assert "ray job logs" in result.stdout
        assert not (tmp_path / "out").exists()
        wait_for((tmp_path / "out/_shardwork/summary.json").exists)
        assert len(rows(tmp_path / "out")) == 2

    @pytest.mark.slow
    def test_ray_job_submit_from_a_users_folder(self, nodes, folder, tmp_path):
        command = [script("shardwork"), "run", "job.yaml", "--set=backend.options.api_key=k"]
        put(folder / "job.yaml", (folder / "job.yaml").read_text().replace("${KEY}", "k"))
        refused = self.ray_job(nodes, *command, "--set=output=out")
        assert "temporary working folder" in refused.stdout
        result = self.ray_job(nodes, *command, "--set=limits.max_failure_rate=1")
        assert result.returncode == 0, result.stdout + result.stderr
        assert rows(tmp_path / "out")["0"]["said"] == "ék1"

    @pytest.mark.slow
    def test_a_checkout_needs_no_install(self, nodes, folder, tmp_path):
        for name in ("shardwork", "jobs", "inference", "connectors"):
            shutil.copytree(ROOT / name, folder / name)
        put(folder / "job.yaml", (folder / "job.yaml").read_text().replace("${KEY}", "k"))
        result = self.ray_job(
            nodes, sys.executable, "-m", "shardwork", "run", "job.yaml", "--limit=1"
        )
        assert result.returncode == 0, result.stdout + result.stderr
        assert "working_dir_files" in rows(tmp_path / "out")["0"]["code"]

    @pytest.mark.slow
    def test_the_entry_point_of_a_ray_job(self, nodes, folder, tmp_path):
        settings = ["--set=backend.options.api_key=${KEY}", "--set=limits.max_failure_rate=1"]
        invoke("render", "kuberay", "job.yaml", "ray.yaml", *settings)
        config, job = yaml.safe_load_all((folder / "ray.yaml").read_text())
        put(tmp_path / "mount/job.yaml", config["data"]["job.yaml"].replace("${KEY}", "k"))
        command = job["spec"]["entrypoint"].replace("/etc/shardwork", str(tmp_path / "mount"))
        result = self.ray_job(nodes, *command.split())
        assert result.returncode == 0, result.stdout + result.stderr
        assert len(rows(tmp_path / "out")) == 4


@pytest.mark.slow
def test_a_node_leaves_and_another_joins(seaweedfs, tmp_path):
    count, unit, seen, pause = 1500, 10, tmp_path / "seen", put(tmp_path / "pause", "")
    seaweedfs.put("in/a.jsonl", numbered(count))
    options = {"journal": str(seen), "seconds": 0.5, "pause": str(pause)}
    backend = {"class": "tests.support.models:Placed", "options": options}
    job = echo_job(seaweedfs.uri, backend=backend, resources__unit_rows=unit)
    with cluster() as nodes:
        stays, leaves = nodes.add(gpus=1), nodes.add(gpus=1)
        with started("run", job_file(tmp_path, job)) as driver:
            wait_for(
                lambda: (
                    sum(n > 3 * unit for n in Counter(p for p, _ in journal(seen)).values()) == 2
                )
            )
            nodes.remove(leaves)
            joins = nodes.add(cpus=2, gpus=2)
            # Ray 2.53 gives a gauge's value to one scrape only.
            wanted = (r"ray_shardwork_rows\S* [1-9]", "ray_shardwork_model_idle")
            wait_for(lambda: (text := nodes.metrics()) and all(re.search(w, text) for w in wanted))
            wait_for(lambda: len({pid for pid, _ in journal(seen)}) == 4)
            pause.unlink()
            summary = ended(driver)
    written = seaweedfs.rows("out")
    assert sorted(int(row["id"]) for row in written) == list(range(count))
    assert (summary["failed"], 0 < summary["model_idle"] < 1) == (0, True)
    # The lost worker comes back on one of the new GPUs, and the pool grows onto the other.
    assert {(row["seen"], row["tag"]) for row in written} == {
        *((node.node_id, "0") for node in (stays, leaves, joins)),
        (joins.node_id, "1"),
    }
    assert len(journal(seen)) <= count + 2 * unit


@pytest.mark.slow
def test_a_cluster_with_no_worker_yet_is_waited_for(tmp_path):
    put(tmp_path / "in/a.jsonl", numbered(4))
    path = job_file(tmp_path, echo_job(tmp_path, resources__gpus_per_worker=1))
    with cluster() as nodes:
        result = cli("run", path, "--set=limits.cluster_timeout=2")
        assert (result.returncode, "did not grow" in result.stderr) == (1, True)
        with started("run", path) as driver:
            assert "1 worker(s) with 1 CPU and 1 GPU" in next(
                line for line in driver.stderr if "Waiting for the cluster to grow" in line
            )
            nodes.add(gpus=1)
            assert ended(driver)["succeeded"] == 4


@pytest.mark.slow
def test_what_a_node_lacks_is_refused_before_any_work(tmp_path, s3, monkeypatch):
    put(tmp_path / "in/a.jsonl", numbered(4))
    put(tmp_path / "lacking/boto3.py", "raise ModuleNotFoundError(name='boto3')")
    put(tmp_path / "model.py", (ROOT / "tests/support/models.py").read_text())
    job = echo_job(tmp_path, backend__class="model:Echo")
    path = os.pathsep.join(filter(None, [f"{tmp_path}/lacking", os.environ.get("PYTHONPATH")]))
    with cluster() as nodes:
        nodes.add(environment={"PYTHONPATH": path})
        monkeypatch.chdir(tmp_path)
        # Through this path, each process sees its own current folder.
        for settings, words in [
            ({"input__uri": "/proc/self/cwd/in"}, "input: /proc/self/cwd/in/a.jsonl is on the"),
            ({"output": "/proc/self/cwd/out"}, "output: /proc/self/cwd/out is on the"),
            ({"output": f"{s3.uri}/out"}, "'s3' extra"),
        ]:
            result = cli("run", job_file(tmp_path, changed(job, **settings)))
            assert (result.returncode, words in result.stderr) == (2, True), result.stderr
    assert (rows(tmp_path / "out"), s3.keys()) == ({}, [])


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_fifty_kills_lose_double_and_blame_no_row(tmp_path):
    draw, seen, out, count = random.Random(6), tmp_path / "seen", tmp_path / "out", 30_000
    put(tmp_path / "in/a.jsonl", numbered(count, **{"raise": [7, 20_007]}))
    pause = put(tmp_path / "pause", "")
    options = {"journal": str(seen), "seconds": 0.2, "pause": str(pause)}
    job = echo_job(tmp_path, backend__options=options, backend__batch_size=10)
    path = job_file(tmp_path, changed(job, resources={"unit_rows": 40, "gpus_per_worker": 1}))
    weights = {"worker": 5, "coordinator": 1, "read task": 1, "node": 2, "driver": 1}
    titles = {
        "worker": WorkerActor.__name__,
        "coordinator": f"::{CoordinatorActor.__name__}",
        "read task": "ray::Read",
    }
    kills = Counter()
    with cluster() as nodes, ExitStack() as drivers:
        workers = [nodes.add(gpus=1), nodes.add(gpus=1)]
        driver = drivers.enter_context(started("run", path))
        for _ in range(50):
            done = len(list(out.glob("part-*")))
            wait_for(lambda done=done: len(list(out.glob("part-*"))) > done + 1)
            time.sleep(draw.random())
            assert driver.poll() is None, driver.communicate()
            (victim,) = draw.choices(list(weights), list(weights.values()))
            kills[victim] += 1
            if victim in titles:
                candidates = wait_for(partial(ray_processes, titles[victim]))
                with suppress(psutil.NoSuchProcess):
                    draw.choice(candidates).kill()
            elif victim == "node":
                # Where nodes share an address, a driver on Ray 2.53 joins any of them.
                coordinator = wait_for(partial(ray_processes, titles["coordinator"]))[0]
                raylet = coordinator.ppid()
                others = [n for n in workers if n.all_processes["raylet"][0].process.pid != raylet]
                workers.remove(lost := draw.choice(others))
                nodes.remove(lost)
                workers.append(nodes.add(gpus=1))
            else:
                driver.kill()
                driver.wait()
                driver = drivers.enter_context(started("run", path))
        pause.unlink()
        assert ended(driver)["complete"]
    print(dict(kills), len(journal(seen)))
    assert kills.keys() == weights.keys()
    assert rows(out).keys() == set(map(str, range(count)))
    assert errors(out) == {"7": "model_error", "20007": "model_error"}


@pytest.mark.slow
def test_a_killed_driver_gives_its_share_of_the_cluster_back(tmp_path):
    put(tmp_path / "in/a.jsonl", numbered(40))
    options = {"gate": f"{tmp_path}/gate", "journal": f"{tmp_path}/seen"}
    path = job_file(tmp_path, echo_job(tmp_path, backend__options=options))
    with cluster() as nodes:
        nodes.add(cpus=2)
        with started("run", path) as first:
            wait_for((tmp_path / "seen").exists)
            first.kill()
        put(tmp_path / "gate", "")
        with started("run", path) as second:
            # Ray Data would hold it for 180 s.
            wait_for(lambda: second.poll() is not None, 120)
            assert ended(second)["succeeded"] == 40
