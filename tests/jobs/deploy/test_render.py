"""KubeRay and Anyscale manifests, checked by their makers' own code."""

import json
import os
import subprocess
from importlib import metadata

import pytest
import yaml
from kubernetes_validate import validate
from ray.autoscaler._private.kuberay.autoscaling_config import (
    _derive_autoscaling_config_from_ray_cr,
)

from tests.support.harness import echo_job, invoke, job_file, numbered, put, rows
from tests.support.loopback import ROOT
from tests.support.servers import require, script

EXAMPLES = ROOT / "configs/cluster"
SPEECH = {"task": "transcribe", "input": "s3://calls/2026", "output": "s3://results/Calls_v1"}
ENDPOINT = {
    "task": "predict",
    "input": "gs://texts/${DAY}",
    "output": "gs://results/${DAY}",
    "backend": {
        "type": "http",
        "url": "https://host/predict?key=hunter22&day=${TOKEN}",
        "request": {"params": {"login": "${MY_PASSWORD}"}},
        "headers": {"Authorization": "Bearer ${TOKEN}"},
    },
}


def render(tmp_path, target, job, *options):
    path = job if isinstance(job, os.PathLike) else job_file(tmp_path, job)
    result = invoke("render", target, path, tmp_path / "rendered.yaml", *options)
    if result.returncode:
        return result.stderr
    return list(yaml.safe_load_all((tmp_path / "rendered.yaml").read_text()))


def node_types(documents):
    """As Ray's autoscaler reads them, once Kubernetes' own schemas have passed the rest."""
    config, job = documents
    cluster = job["spec"]["rayClusterSpec"]
    validate(config, "1.33", strict=True)
    submitter = {"template": job["spec"]["submitterPodTemplate"]}
    for group in (submitter, cluster["headGroupSpec"], *cluster["workerGroupSpecs"]):
        template = {"apiVersion": "v1", "kind": "PodTemplate", "template": group["template"]}
        validate({**template, "metadata": config["metadata"]}, "1.33", strict=True)
    resource = {"metadata": {"namespace": "default", **job["metadata"]}, "spec": cluster}
    types = _derive_autoscaling_config_from_ray_cr(resource)["available_node_types"]
    return {
        name: (
            one["resources"]["CPU"],
            one["resources"].get("GPU", 0),
            one["min_workers"],
            one["max_workers"],
        )
        for name, one in types.items()
    }


@pytest.mark.parametrize(
    ("resources", "options", "groups"),
    [
        ({}, [], {"cpu": (8, 0, 0, 8), "gpu": (8, 1, 1, 8)}),
        (
            {"workers": [4, 40], "gpus_per_worker": 0.5},
            ["--gpu=a10g"],
            {"cpu": (8, 0, 0, 20), "gpu": (8, 1, 2, 20)},
        ),
        ({"workers": 20, "gpus_per_worker": 0}, ["--on-demand"], {"cpu": (8, 0, 3, 3)}),
        (
            {"gpus_per_worker": 2},
            ["--cloud=gcp", "--gpu=H100", "--max-nodes=3"],
            {"cpu": (8, 0, 0, 3), "gpu": (8, 2, 1, 3)},
        ),
    ],
)
def test_groups_follow_the_job(tmp_path, resources, options, groups):
    documents = render(tmp_path, "kuberay", {**SPEECH, "resources": resources}, *options)
    assert node_types(documents) == {"headgroup": (0, 0, 0, 0), **groups}
    workers = json.dumps(documents[1]["spec"]["rayClusterSpec"]["workerGroupSpecs"])
    assert ("spot" in workers) != ("--on-demand" in options)
    assert documents[1]["metadata"]["name"].startswith("shardwork-calls-v1-")


@pytest.mark.parametrize("target", ["kuberay", "anyscale"])
def test_secrets_go_by_reference(tmp_path, monkeypatch, target):
    monkeypatch.setenv("DAY", "monday")
    monkeypatch.setenv("TOKEN", "swordfish")
    monkeypatch.setenv("MY_PASSWORD", "swordfish")
    documents = render(tmp_path, target, ENDPOINT, "--service-account=runner", "--namespace=lab")
    text = json.dumps(documents)
    assert not any(word in text for word in ("hunter22", "swordfish", "overwrite", "DAY"))
    assert all(word in text for word in ("texts/monday", "${TOKEN}", "runner", "lab"))
    if target == "kuberay":
        assert node_types(documents)["cpu"] == (8, 0, 1, 2)
        head = documents[1]["spec"]["rayClusterSpec"]["headGroupSpec"]["template"]["spec"]
        keys = [one["valueFrom"]["secretKeyRef"]["key"] for one in head["containers"][0]["env"]]
        assert keys == ["MY_PASSWORD", "SHARDWORK_BACKEND_URL", "TOKEN"]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--gpu=A10"], "give T4, L4"),
        (["--name=Calls"], "small letters"),
        (["--set=resources.workers=9", "--max-nodes=2"], "--max-nodes is below the 9"),
        (["--set=resources.gpus_per_worker=0", "--gpu=L4"], "no model on a GPU"),
        (["--patch=nowhere.yaml"], "patch file cannot be read"),
        (["--ray-version=2.52.1"], "names Ray 2.52.1, and Shardwork needs 2.53.0"),
        (["--image=rayproject/ray:2.9.3-py311"], "--image names Ray 2.9.3"),
        (["--ray-version=latest"], "takes a release of Ray"),
        (["--set=input=${NOT_SET}"], "not set in the environment"),
    ],
)
def test_mistakes_are_named(tmp_path, options, words):
    assert words in render(tmp_path, "kuberay", SPEECH, *options)
    assert not (tmp_path / "rendered.yaml").exists()


@pytest.mark.parametrize(
    ("options", "version"),
    [
        (["--image=rayproject/ray:2.55.0-py311"], "2.55.0"),
        (["--image=host:5000/shardwork:ray-2.55.1@sha256:ab12"], "2.55.1"),
        (["--image=app:v3-ray2.54"], "2.54.0"),
        (["--image=ray:2.55.0", "--ray-version=2.53"], "2.53.0"),
        (["--image=app:2.1.0"], None),
        (["--image=xray:1.2.0"], None),
        (["--image=app:array-1.2.0"], None),
        ([], None),
    ],
)
def test_a_manifest_names_the_ray_of_its_image(tmp_path, options, version):
    version = version or metadata.version("ray")
    _, job = render(tmp_path, "kuberay", SPEECH, *options)
    assert job["spec"]["rayClusterSpec"]["rayVersion"] == version
    assert render(tmp_path, "anyscale", SPEECH, *options)[0]["ray_version"] == version


def printed(tmp_path, target, job, *options):
    result = invoke("render", target, job_file(tmp_path, job), tmp_path / "rendered.yaml", *options)
    return result.stdout


@pytest.mark.parametrize("target", ["kuberay", "anyscale"])
def test_a_spent_budget_is_not_retried_unless_a_patch_says_so(tmp_path, target):
    backend = {"type": "http", "url": "https://host/predict"}
    job = {**SPEECH, "backend": backend, "limits": {"max_requests": 1000}}
    manifest = render(tmp_path, target, job)[-1]
    retries = manifest["spec"]["backoffLimit"] if target == "kuberay" else manifest["max_retries"]
    assert retries == 0
    assert "is not retried" in printed(tmp_path, target, job)
    patch = {"kuberay": "spec: {backoffLimit: 4}", "anyscale": "max_retries: 4"}[target]
    said = printed(tmp_path, target, job, "--patch", put(tmp_path / "patch.yaml", patch))
    assert "can send 5,000 requests" in said


@pytest.mark.parametrize(("timeout", "deadline"), [(7200.5, 7201), (0, 600)])
def test_a_ray_job_has_a_deadline_to_start_and_a_head_that_stays(tmp_path, timeout, deadline):
    documents = render(tmp_path, "kuberay", {**SPEECH, "limits": {"cluster_timeout": timeout}})
    spec = documents[1]["spec"]
    assert spec["preRunningDeadlineSeconds"] == deadline
    for pod in (spec["submitterPodTemplate"], spec["rayClusterSpec"]["headGroupSpec"]["template"]):
        assert pod["metadata"]["annotations"] == {
            "cluster-autoscaler.kubernetes.io/safe-to-evict": "false",
            "karpenter.sh/do-not-disrupt": "true",
        }
    assert "annotations" not in json.dumps(spec["rayClusterSpec"]["workerGroupSpecs"])


def test_what_a_manifest_leaves_to_the_image_is_named(tmp_path):
    job = {**SPEECH, "container": {"requirements": ["jiwer"], "include": ["weights"]}}
    said = printed(tmp_path, "kuberay", job)
    assert "does not install container.requirements" in said
    assert "container.include. The image must hold weights" in said
    assert "container.requirements" in printed(tmp_path, "anyscale", job)
    assert render(tmp_path, "anyscale", job)[0]["working_dir"] == "."
    assert "container." not in printed(tmp_path, "kuberay", SPEECH)


def test_the_examples_are_what_render_writes(tmp_path):
    image = "--image=registry.example.com/shardwork:ray-2.61.0"
    given = [EXAMPLES / "job.yaml", image, "--gpu=L4", "--service-account=shardwork"]
    for target, more in (("anyscale", []), ("kuberay", ["--patch", EXAMPLES / "patch.yaml"])):
        documents = render(tmp_path, target, *given, *more)
        assert documents == list(yaml.safe_load_all((EXAMPLES / f"{target}.yaml").read_text()))
    assert node_types(documents) == {
        "headgroup": (0, 0, 0, 0),
        "cpu": (8, 0, 0, 16),
        "gpu": (8, 1, 2, 64),
    }


def test_anyscale_accepts_its_manifests(tmp_path):
    python = require(ROOT / ".tools/anyscale/bin/python")
    render(
        tmp_path, "anyscale", SPEECH, "--cloud=gcp", "--service-account=a@b.c", "--namespace=lab"
    )
    put(
        tmp_path / "typo.yaml", (tmp_path / "rendered.yaml").read_text().replace("PREFER_", "LIKE_")
    )
    program = (
        "import sys; from anyscale.job.models import JobConfig\n"
        "for one in sys.argv[1:]: print(len(JobConfig.from_yaml(one).compute_config.worker_nodes))"
    )
    paths = [EXAMPLES / "anyscale.yaml", tmp_path / "rendered.yaml", tmp_path / "typo.yaml"]
    result = subprocess.run([python, "-c", program, *paths], capture_output=True, text=True)
    assert (result.stdout.split(), "LIKE_SPOT" in result.stderr) == (["2", "2"], True)


@pytest.mark.slow
def test_the_entry_point_of_an_anyscale_job(tmp_path):
    put(tmp_path / "in/a.jsonl", numbered(2, **{"raise": [1]}))
    tag = 'it\'s $(touch x) `é`\n"🙂" $${HOME}'
    job = echo_job(
        tmp_path, limits__max_failure_rate=1, backend__options={"api_key": "${KEY}", "tag": tag}
    )
    (manifest,) = render(tmp_path, "anyscale", job)
    put(tmp_path / "bin/aws", "#!/bin/sh\necho from-the-manager").chmod(0o755)
    path = f"{tmp_path}/bin:{os.path.dirname(script('python'))}:{os.environ['PATH']}"
    subprocess.run(manifest["entrypoint"], shell=True, check=True, env={**os.environ, "PATH": path})
    written = rows(tmp_path / "out")
    assert written["0"]["tag"] == tag.replace("$$", "$")
    assert "with key <secret>" in written["1"]["error_message"]
