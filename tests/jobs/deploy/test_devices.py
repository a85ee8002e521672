"""A served model's device, and the images that are meant to give it a GPU."""

import re

import pytest
import yaml

from shardwork.connectors.errors import SetupError
from shardwork.jobs.config.load import build_job
from shardwork.jobs.deploy.serve import load_service
from shardwork.jobs.executors.machine import has_visible_gpu
from tests.support.harness import echo_job, invoke, job_file
from tests.support.loopback import ROOT


@pytest.mark.skipif(has_visible_gpu(), reason="This machine has a GPU.")
def test_a_server_says_its_device_and_refuses_to_start_without_its_gpu(tmp_path, capsys):
    load_service(build_job(echo_job(tmp_path)))
    assert "Device: CPU, since no NVIDIA GPU is visible." in capsys.readouterr().err
    with pytest.raises(SetupError, match="asks for a GPU, but no NVIDIA GPU is visible"):
        load_service(build_job(echo_job(tmp_path, resources__gpus_per_worker=0.5)))


def test_a_container_keeps_its_gpu_and_is_built_as_sagemaker_needs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    resources = {"gpus_per_worker": 1, "cpus_per_worker": 2}
    job = job_file(tmp_path, echo_job(tmp_path, resources={**resources, "workers": 8}))
    printed = invoke("render", "container", job, tmp_path / "image").stdout
    assert yaml.safe_load((tmp_path / "image/job.yaml").read_text())["resources"] == resources
    assert 'LD_LIBRARY_PATH="/usr/local/nvidia/lib64' in (tmp_path / "image/Dockerfile").read_text()
    build = "docker buildx build --platform linux/amd64 --provenance=false --output type=docker"
    assert build in printed
    assert build in (ROOT / "docs/serving.md").read_text()


def test_the_cluster_image_has_the_cuda_of_the_pinned_torch():
    """A new pin needs its CUDA looked up, in the requirements of its wheel on PyPI."""
    cuda = {"2.13.0": "130"}[
        re.search(r"(?m)^torch==(\S+)", (ROOT / "constraints.txt").read_text())[1]
    ]
    bases = re.findall(r"BASE=\S+-cu(\d+)", (ROOT / "configs/cluster/Dockerfile").read_text())
    assert bases == [cuda, cuda]
