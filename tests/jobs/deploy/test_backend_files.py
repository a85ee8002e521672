"""A class's `backend.files` reach it wherever the job is deployed."""

import shutil

import pyarrow as pa
import pytest
import yaml

from shardwork.jobs.config.load import read_job
from shardwork.jobs.deploy.serve import load_service
from tests.support.harness import echo_job, invoke, job_file, put

LOADED = []


class Loads:
    columns = pa.schema([("n", pa.int64())])

    def __init__(self, weights, words, login):
        with open(weights) as file, open(f"{words}/de/list.txt") as other:
            LOADED.append((weights.rpartition("/")[2], file.read(), other.read(), login))

    def __call__(self, batch):
        return [{"n": 1} for _ in batch]


@pytest.fixture
def job(tmp_path, s3, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("HUB_TOKEN", "swordfish")
    s3.put("models/shelf.pt", b"weights")
    put(tmp_path / "words/de/list.txt", "Regal")
    backend = {
        "class": f"{__name__}:Loads",
        "files": {"weights": f"{s3.uri}/models/shelf.pt", "words": "words"},
        "options": {"login": "${HUB_TOKEN}"},
    }
    return job_file(tmp_path, echo_job(tmp_path, backend=backend))


def test_a_server_fetches_them_and_a_container_holds_them(tmp_path, job, monkeypatch):
    LOADED.clear()
    load_service(read_job(str(job), for_serving=True))
    result = invoke("render", "container", job, tmp_path / "image")
    assert result.returncode == 0, result.stderr
    text = (tmp_path / "image/job.yaml").read_text()
    assert not any(word in text for word in ("s3://", str(tmp_path), "swordfish"))
    shutil.rmtree(tmp_path / "words")
    shutil.rmtree(tmp_path / "cache")
    monkeypatch.chdir(tmp_path / "image")
    load_service(read_job("job.yaml", for_serving=True))
    assert LOADED == [("shelf.pt", "weights", "Regal", "swordfish")] * 2


def test_a_manifest_names_those_that_every_node_must_mount(tmp_path, job):
    said = invoke("render", "kuberay", job, tmp_path / "ray.yaml").stdout
    assert f"every node must mount {tmp_path}/words" in said
    config, _ = yaml.safe_load_all((tmp_path / "ray.yaml").read_text())
    backend = yaml.safe_load(config["data"]["job.yaml"])["backend"]
    assert backend["files"]["words"] == f"{tmp_path}/words"
    assert backend["options"] == {"login": "${HUB_TOKEN}"}
