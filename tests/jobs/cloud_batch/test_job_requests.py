"""What a cloud job asks its service for."""

import re

import botocore.session
import pytest

from shardwork.connectors.cloud_batch.service import CloudJobSpec
from shardwork.connectors.errors import SetupError
from shardwork.jobs.cloud_batch.resubmit import cloud_backend
from shardwork.jobs.config.load import build_job

TIMEOUT = "SAGEMAKER_MODEL_SERVER_TIMEOUT"


def submitted(transform, **backend):
    """The request that creates a transform job."""
    transform.start = lambda job: None
    job = build_job(transform.job("/job", backend=transform.backend | backend))
    folder = f"{transform.bucket.uri}/staging"
    spec = CloudJobSpec("one", folder, {f"{folder}/in/a": ["a"]}, False, "audio/wav", 1)
    cloud_backend(job).service().submit(spec, lambda uri, data: None)
    return transform.jobs["one"]


@pytest.mark.parametrize(
    ("backend", "driver"),
    [
        ({"instance_type": "ml.g5.xlarge"}, "580"),
        (
            {"instance_type": "ml.g5.xlarge", "ami_version": "al2-ami-sagemaker-batch-gpu-535"},
            "535",
        ),
        ({"instance_type": "ml.g5.xlarge", "ami_version": "default"}, None),
        ({"instance_type": "ml.m5.xlarge"}, None),
    ],
)
def test_a_gpu_instance_gets_the_driver_that_cuda_13_needs(transform, backend, driver):
    ami = submitted(transform, **backend)["TransformResources"].get("TransformAmiVersion")
    shape = botocore.session.get_session().get_service_model("sagemaker").shape_for
    listed = shape("TransformResources").members["TransformAmiVersion"].documentation
    drivers = dict(re.findall(r"(al2-[\w-]+).*?driver version: (\d+)", listed))
    assert (ami and drivers[ami]) == driver


@pytest.mark.parametrize(
    ("container", "environment"),
    [
        ({"Image": "pytorch-inference"}, {TIMEOUT: "900"}),
        ({"Environment": {TIMEOUT: "3600"}}, None),
        ({"ModelPackageName": "from-the-marketplace"}, None),
    ],
)
def test_torchserve_is_given_the_jobs_timeout(transform, container, environment):
    transform.description = {"PrimaryContainer": container}
    assert submitted(transform, timeout=900).get("Environment") == environment


@pytest.mark.parametrize(
    "params",
    [
        {"threshold": 0},
        {"words": False},
        {"prompt": ""},
        {"a": None},
        {"a": {"b": 0.0, "c": 1}},
        {"a": [1, None]},
        {"a": [{"b": []}]},
        {"a": [0, False, ""], "b": {"c": [[0]]}},
        {"threshold": 0.5},
    ],
)
def test_a_pipeline_refuses_just_the_parameters_that_its_launcher_would_drop(params):
    from google_cloud_pipeline_components.container.v1.gcp_launcher.utils import json_util

    from shardwork.connectors.cloud_batch.vertex_pipeline import compile_pipeline
    from shardwork.connectors.cloud_batch.vertex_spec import PredictionSpec, VertexPlacement

    place = VertexPlacement("lab", "us-east1", "9", "n1-standard-4", 1, None, 0, None, params)
    spec = PredictionSpec("one", ["gs://a/b"], "gs://a/c", 1)
    if json_util.recursive_remove_empty(params) == params:
        compile_pipeline(place, spec)
    else:
        with pytest.raises(SetupError, match=r"request\.params\.\S+ would not reach the model"):
            compile_pipeline(place, spec)
