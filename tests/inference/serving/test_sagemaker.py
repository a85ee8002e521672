"""Handlers under SageMaker's own toolkit: ours, the released ones, and a user's."""

import json
import os
import shutil
import subprocess

import pytest

from shardwork import Stopped
from tests.inference.endpoints.test_requests import photo
from tests.support import model_servers
from tests.support.batch_services import at
from tests.support.endpoints import forward
from tests.support.harness import TINY, changed, cli, invoke, job_file, put, rows, run, tuned
from tests.support.loopback import ROOT
from tests.support.servers import require
from tests.support.speech import CLIP, SAID

PHOTO_HANDLERS = """
import base64, io, json
from PIL import Image

def model_fn(folder):
    return None

def input_fn(body, content_type):
    if content_type == "application/json":
        request = json.loads(body)
        return Image.open(io.BytesIO(base64.b64decode(request["image"]))), request["threshold"]
    return Image.open(io.BytesIO(body)), 0.5

def predict_fn(data, model):
    image, threshold = data
    box = dict(zip(("xmin", "ymin", "xmax", "ymax"), image.getbbox()))
    return [{"label": image.format, "score": threshold, "box": box}]

def output_fn(prediction, accept):
    return json.dumps(prediction)
"""

DOUBLER = """
import pyarrow as pa

class Doubler:
    columns = pa.schema([("twice", pa.int64())])

    def __init__(self, factor=None):
        self.factor = int(open(factor).read()) if factor else 2

    def __call__(self, batch):
        return [{"twice": self.factor * record["n"]} for record in batch]
"""

CALL_HANDLERS = """
import json, os
from sagemaker_inference.errors import GenericInferenceToolkitError
import inference

service = inference.model_fn(os.getcwd())
for body, kind in (
    ('{"n": 21}', "application/json"), ("{}", "application/json"), (bytearray(b"1"), "text/csv")
):
    try:
        prediction = inference.predict_fn(inference.input_fn(body, kind), service)
        reply, reply_kind = inference.output_fn(prediction, "application/json")
        print(json.dumps([json.loads(reply), reply_kind]))
    except GenericInferenceToolkitError as error:
        print(error.status_code)
"""


def requirements_of(model):
    return (model / "code/requirements.txt").read_text().splitlines()


@pytest.fixture(scope="module")
def toolkit(tmp_path_factory):
    """One Java server for two models: `speech` as it is rendered, and a user's `photos`."""
    folder = tmp_path_factory.mktemp("toolkit")
    put(folder / "photos/code/inference.py", PHOTO_HANDLERS)
    job = {"task": "transcribe", "backend": {"model": TINY}, "clean": "lower"}
    path = job_file(folder, changed(job, container__server="sagemaker"))
    result = invoke("render", "container", path, folder / "speech")
    assert result.returncode == 0, result.stderr
    assert "from shardwork.sagemaker import" in (folder / "speech/code/inference.py").read_text()
    requirements = requirements_of(folder / "speech")
    # SageMaker's image has its own torch.
    assert "torch==" not in "".join(requirements)
    packages = model_servers.install_only(folder / "packages", [*requirements, "torch"])
    with model_servers.sagemaker_toolkit(folder, ["speech", "photos"], packages) as urls:
        yield urls


@pytest.mark.xdist_group("toolkit")
def test_the_toolkit_takes_a_photo_both_ways(tmp_path, sagemaker, toolkit):
    for number in range(25):
        put(tmp_path / f"in/{number}.jpg", photo(64, 48))
    job = sagemaker.job(tmp_path, "detect")
    sagemaker.answer = forward(toolkit["photos"])
    for request, score in (({}, 0.5), ({"encoding": "json", "params": {"threshold": 0.7}}, 0.7)):
        assert run(changed(job, backend__request=request), overwrite=True).succeeded == 25
        assert rows(tmp_path / "out")["0.jpg"]["detections"] == [
            {"label": "JPEG", "score": score, "box": [0, 0, 64, 48]}
        ]
    with pytest.raises(Stopped, match=r"\{photo: text\}.*status 500.*'image'"):
        run(
            changed(job, backend__request={"field": "photo"}),
            stores=tuned(backoff_scale=0.01),
            overwrite=True,
        )
    assert not rows(tmp_path / "out")


@pytest.mark.xdist_group("toolkit")
def test_the_rendered_handlers_under_the_toolkit(tmp_path, sagemaker, toolkit):
    put(tmp_path / "in/a.flac", CLIP.read_bytes())
    sagemaker.answer = forward(toolkit["speech"])
    for request in ({}, {"encoding": "json"}, {"content_type": "application/jsonlines"}):
        run(sagemaker.job(tmp_path, "transcribe", backend__request=request), overwrite=True)
        assert rows(tmp_path / "out")["a.flac"]["text"] == SAID.lower()
    assert at(toolkit["speech"])(b"junk", "audio/wav")[0] == 400


@pytest.mark.parametrize("released", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_the_handlers_load_a_class(tmp_path, released):
    """A user may have edited those of 0.1.0, and copy them into each new folder."""
    python, model = require(ROOT / ".tools/toolkit/bin/python"), tmp_path / "model"
    put(tmp_path / "work/doubler.py", DOUBLER)
    job = {"task": "predict", "backend": {"class": "doubler:Doubler"}}
    if not released:
        job = changed(job, backend__files={"factor": str(put(tmp_path / "factor.txt", "2"))})
    path = job_file(tmp_path, changed(job, container__server="sagemaker"))
    assert cli("render", "container", path, model, cwd=tmp_path / "work").returncode == 0
    if released:
        shutil.copy(ROOT / "tests/golden/handlers-0.1.0.py.txt", model / "code/inference.py")
    packages = model_servers.install_only(tmp_path / "packages", requirements_of(model))
    result = subprocess.run(
        [python, "-c", CALL_HANDLERS],
        cwd=model,
        env={**os.environ, "PYTHONPATH": f"{model}/code:{packages}"},
        capture_output=True,
        text=True,
    )
    replies = list(map(json.loads, result.stdout.splitlines()))
    assert replies == [[{"twice": 42}, "application/json"], 500, 415], result.stderr
