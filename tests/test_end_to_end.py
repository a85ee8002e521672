"""The main job as a user runs it: the command, real workers, real Whisper, real stores."""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import zipfile

import jiwer
import pytest
from PIL import Image
from transformers.models.whisper.english_normalizer import BasicTextNormalizer

from shardwork.jobs.config.load import read_job
from tests.support.chat import triage
from tests.support.harness import TINY, changed, cli, job_file, put, rows, run, wav
from tests.support.loopback import ROOT
from tests.support.tars import tar

DEMO = ROOT / "demo"
STORES = ["s3", "seaweedfs", "gcs"]
EXAMPLE_VALUES = {
    "RESULTS": "unused",
    "ENDPOINT": "model",
    "VERTEX_ENDPOINT": "projects/lab/locations/us-central1/endpoints/7",
    "URL": "http://127.0.0.1:9",
    "MODEL": "model",
    "VERTEX_MODEL": "projects/lab/locations/europe-west4/models/9",
    "API_KEY": "testing",
}
EXAMPLE_REPLIES = {
    "sagemaker": lambda request: [],
    "openai": lambda request: {"text": "hello"},
    "http": lambda request: [{"label": "good", "score": 1}],
    "vertex": lambda request: {"predictions": [{"label": "a"} for _ in request.json["instances"]]},
}


def check(written, manifest, max_wer):
    references = {
        row["audio"]: row["text"] for row in map(json.loads, manifest.read_text().splitlines())
    }
    transcripts = {row["id"]: row["text"] for row in written if not row["error"]}
    truth = {name.removeprefix("clips/"): text for name, text in references.items()}
    assert sorted(row["id"] for row in written if not row["error"]) == sorted(truth)
    pairs = ([BasicTextNormalizer()(texts[id]) for id in truth] for texts in (truth, transcripts))
    assert jiwer.wer(*pairs) < max_wer


def transcribe_within(store, folder):
    for file in folder.rglob("*.*"):
        store.put(f"in/{file.relative_to(folder)}", file.read_bytes())
    result = cli("transcribe", f"{store.uri}/in", f"{store.uri}/out", "--model", TINY, "--json")
    assert result.returncode == 0, result.stderr
    assert "out/_SUCCESS" in store.keys()  # noqa: SIM118
    assert json.loads(result.stdout)["rows"] == len(store.rows("out"))
    return store.rows("out")


@pytest.mark.parametrize("kind", ["seaweedfs", pytest.param("gcs", marks=pytest.mark.slow)])
def test_from_bucket_to_bucket(request, kind):
    written = transcribe_within(request.getfixturevalue(kind), DEMO / "clips")
    check(written, DEMO / "manifest.jsonl", 0.15)
    assert [(row["id"], row["error"]) for row in written if row["error"]] == [
        ("calls/broken.mp3", "corrupt")
    ]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["local", *STORES])
def test_the_speech_corpus(request, kind, data):
    written = transcribe_within(request.getfixturevalue(kind), data / "speech")
    assert len(written) == 128
    check(written, data / "speech/manifest.jsonl", 0.15)


@pytest.mark.parametrize("config", sorted(ROOT.glob("configs/*.yaml")), ids=lambda path: path.name)
def test_every_example_job_runs(config, tmp_path, monkeypatch, request):
    corpus = shutil.copytree(DEMO / "clips/notes", tmp_path / "corpus")
    Image.new("RGB", (60, 20)).save(corpus / "shelf.jpg")
    monkeypatch.setenv("CORPUS", str(corpus))
    if cloud := {"sagemaker-batch": "transform", "vertex-batch": "prediction"}.get(config.stem):
        service = request.getfixturevalue(cloud)
        service.container = lambda body, kind: (200, b'{"predictions": ["a"], "text": "a"}')
        monkeypatch.setitem(EXAMPLE_VALUES, "STAGING", service.backend["staging"])
    for name in re.findall(r"\$\{(\w+)\}", config.read_text()):
        monkeypatch.setenv(name, os.environ[name] if name == "CORPUS" else EXAMPLE_VALUES[name])
    job = read_job(str(config), [f"output.uri={tmp_path}/out"]).model_dump()
    if job["partition_by"]:
        job["input"]["uri"] = str(shutil.copytree(corpus, tmp_path / "photos/date=1").parent)
    if job["input"]["uri"][0].endswith(".tar"):
        members = {"a.wav": (DEMO / "clips/calls/delivery.wav").read_bytes(), "a.txt": "A note."}
        job["input"]["uri"] = str(put(tmp_path / "a.tar", tar(members)))
    if cloud:
        job = changed(job, backend__endpoint_url=service.url, backend__request__batch_size=1)
    if (kind := job["backend"]["type"]) in EXAMPLE_REPLIES:
        server = request.getfixturevalue("http" if kind == "openai" else kind)
        server.answer = triage if job["task"] == "generate" else EXAMPLE_REPLIES[kind]
        job["backend"]["url" if "url" in job["backend"] else "endpoint_url"] = server.url
    if (job["task"], job["backend"]["type"]) == ("transcribe", "torch"):
        job["backend"]["model"] = TINY
    job["limits"]["max_failure_rate"] = 0.5
    assert run(job, limit=2).succeeded >= 1


@pytest.fixture
def repository(tmp_path):
    """A copy of the working tree's package, whether or not that is committed."""
    copy = tmp_path / "repository"
    for name in ("shardwork", "jobs", "inference", "connectors"):
        shutil.copytree(ROOT / name, copy / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, copy)
    return copy


def build_wheel(repository, folder, *options):
    """Builds the source distribution, and the wheel from that."""
    subprocess.run([sys.executable, "-m", "build", *options, "-o", folder, repository], check=True)
    (wheel,) = folder.glob("*.whl")
    return wheel


def install(tmp_path, *requirement):
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "venv"], check=True)
    subprocess.run([tmp_path / "venv/bin/pip", "install", "-q", *requirement], check=True)


def installed_and_run(tmp_path, *requirement, borrow=False):
    install(tmp_path, *requirement)
    if borrow:
        # A path line does not run that folder's own .pth files, so the checkout stays out of reach.
        site = next((tmp_path / "venv").glob("lib/*/site-packages"))
        put(site / "dependencies.pth", sysconfig.get_path("purelib"))
    # Users have modules of these names.
    for name in ("inference", "jobs", "connectors"):
        put(tmp_path / f"work/{name}.py", "raise ImportError")
    command = [
        tmp_path / "venv/bin/shardwork",
        "transcribe",
        DEMO / "clips",
        "out",
        "--model",
        TINY,
    ]
    environment = {**os.environ, "PYTHONPATH": ""}
    subprocess.run(command, cwd=tmp_path / "work", env=environment, check=True)
    check(list(rows(tmp_path / "work/out").values()), DEMO / "manifest.jsonl", 0.15)


def test_the_wheel_holds_every_file_of_the_package(repository, tmp_path):
    sources = [
        f"shardwork/{str(path.relative_to(repository)).removeprefix('shardwork/')}"
        for path in repository.glob("*/**/*")
        if path.is_file()
    ]
    wheel = build_wheel(repository, tmp_path / "dist", "--no-isolation")
    names = [name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name]
    assert sorted(names) == sorted(sources)


@pytest.mark.slow
def test_installed_from_a_wheel(repository, tmp_path):
    wheel = build_wheel(repository, tmp_path / "dist")
    installed_and_run(tmp_path, "--no-deps", wheel, borrow=True)


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_installed_from_git_with_only_its_declared_dependencies(repository, tmp_path):
    author = ["-c", "user.name=Test", "-c", "user.email=test@example.com"]
    for command in (["init"], ["add", "."], [*author, "commit", "-m", "Test"]):
        subprocess.run(["git", *command], cwd=repository, check=True, capture_output=True)
    requirement = f"shardwork[torch] @ git+file://localhost{repository}"
    installed_and_run(tmp_path, "-c", ROOT / "constraints.txt", requirement)


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_an_install_for_endpoints_has_no_torch(repository, tmp_path, sagemaker, vertex):
    install(tmp_path, "-c", ROOT / "constraints.txt", f"{repository}[sagemaker,vertex]")
    assert not list(tmp_path.glob("venv/lib/*/site-packages/torch*"))
    put(tmp_path / "in/long.wav", wav(250))
    sagemaker.answer = lambda request: {"text": "a"}
    vertex.answer = lambda request: {"predictions": ["a"]}
    for server in (sagemaker, vertex):
        job = job_file(tmp_path, server.job(tmp_path, "transcribe"))
        command = [tmp_path / "venv/bin/shardwork", "run", job, "--overwrite"]
        subprocess.run(command, cwd=tmp_path, env={**os.environ, "PYTHONPATH": ""}, check=True)
        assert rows(tmp_path / "out")["long.wav"]["text"].split() == ["a"] * len(server.requests)
        assert len(server.requests) > 1
