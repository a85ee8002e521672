"""Which executor a job gets, and what this machine has."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from shardwork.connectors.errors import SetupError
from shardwork.jobs.config.load import build_job
from shardwork.jobs.executors.choice import choose_executor
from shardwork.jobs.executors.cluster import ClusterSetup
from shardwork.jobs.executors.machine import this_machine
from shardwork.jobs.executors.sizing import Node
from tests.support.harness import changed, echo_job, put
from tests.support.servers import require

NVML = """
int nvmlInit_v2(void) { return 0; }
int nvmlShutdown(void) { return 0; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = 2; return 0; }
"""
JOB = echo_job("/data")
ENDPOINT = {"type": "http", "url": "http://127.0.0.1:9"}


@pytest.mark.parametrize(
    ("resources", "environment", "expected"),
    [
        ({}, {}, "local"),
        ({}, {"RAY_ADDRESS": "127.0.0.1:9"}, "ray"),
        ({"gpus_per_worker": 0.5}, {}, "ray"),
        ({"executor": "ray"}, {}, "ray"),
        ({"executor": "local"}, {"RAY_ADDRESS": "127.0.0.1:9"}, "local"),
    ],
)
def test_with_no_gpu_in_sight(resources, environment, expected, monkeypatch):
    for name, value in {"CUDA_VISIBLE_DEVICES": "", **environment}.items():
        monkeypatch.setenv(name, value)
    assert choose_executor(build_job(changed(JOB, resources=resources))).name == expected


def test_a_visible_gpu_takes_local_models_to_ray(tmp_path):
    require("gcc")
    source, library = put(tmp_path / "nvml.c", NVML), tmp_path / "libnvidia-ml.so.1"
    subprocess.run(["gcc", "-shared", "-fPIC", "-o", library, source], check=True)
    jobs = [
        JOB,
        changed(JOB, task="transcribe", input="in", backend={}),
        changed(JOB, resources__gpus_per_worker=0),
        changed(JOB, backend=ENDPOINT),
    ]
    program = f"""
import os, sys
from shardwork.jobs.config.load import build_job
from shardwork.jobs.executors.choice import choose_executor
print(*(choose_executor(build_job(job)).name for job in {jobs!r}))
print(choose_executor(build_job({jobs[1]!r})).reason)
os.environ["CUDA_VISIBLE_DEVICES"] = ""
print(choose_executor(build_job({JOB!r})).name, *{{"ray", "torch"}} & sys.modules.keys())
"""
    environment = {**os.environ, "LD_LIBRARY_PATH": str(tmp_path), "CUDA_VISIBLE_DEVICES": "1"}
    printed = subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)
    names, reason, without_gpu = printed.splitlines()
    if torch.version.cuda:
        assert (names, reason) == ("ray ray local local", "since this machine has a GPU")
    else:
        assert (names, reason[-21:]) == ("ray local local local", "is built without CUDA")
    assert without_gpu == "local"


def test_a_mac_runs_on_its_cpus_and_says_so(monkeypatch, caplog):
    monkeypatch.setattr(sys, "platform", "darwin")
    job = build_job(changed(JOB, task="transcribe", input="in", backend={}))
    assert choose_executor(job) == (
        "local",
        "on this machine's CPUs, since Apple's GPU is not supported",
    )
    # Ray counts that GPU.
    ray = SimpleNamespace(nodes=lambda: [Node(8, 1)], can_grow=False)
    cluster = ClusterSetup(ray, job, 0)
    cluster.prepare(None, "", [], print)
    assert (cluster.pool().max_workers, cluster.pool().gpus) == (8, 0)
    assert "runs on CPUs, since Apple's GPU" in caplog.text


def test_the_local_executor_has_no_gpus():
    job = changed(JOB, resources={"executor": "local", "gpus_per_worker": 1})
    with pytest.raises(SetupError, match="local runs on CPUs"):
        choose_executor(build_job(job))


@pytest.mark.parametrize(
    "files",
    [
        {"cpu.max": "150000 100000\n", "memory.max": "1000\n"},
        {
            "cpu/cpu.cfs_quota_us": "50000\n",
            "cpu/cpu.cfs_period_us": "100000\n",
            "memory/memory.limit_in_bytes": "1000\n",
        },
    ],
)
def test_a_containers_limits_count(files, tmp_path):
    for name, text in files.items():
        put(tmp_path / name, text)
    assert this_machine(tmp_path) == (1, 0, pytest.approx(700))


def test_no_limit_leaves_the_whole_machine(tmp_path):
    put(tmp_path / "v2/cpu.max", "max 100000\n")
    put(tmp_path / "v2/memory.max", "max\n")
    put(tmp_path / "v1/cpu/cpu.cfs_quota_us", "-1\n")
    put(tmp_path / "v1/cpu/cpu.cfs_period_us", "100000\n")
    whole = this_machine(tmp_path / "none")
    assert this_machine(tmp_path / "v1") == this_machine(tmp_path / "v2") == whole
    assert whole.cpus == len(os.sched_getaffinity(0))
