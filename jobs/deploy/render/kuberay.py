"""A RayJob, and the ConfigMap that holds its job file."""

import math
import shlex
from pathlib import Path
from typing import Any

import yaml

from shardwork.jobs.deploy import packaging
from shardwork.jobs.deploy.render.cluster_spec import RETRIES, ClusterSpec

_MOUNT = "/etc/shardwork"
_SPOT_LABELS = {
    "aws": {"eks.amazonaws.com/capacityType": "SPOT", "karpenter.sh/capacity-type": "spot"},
    "gcp": {"cloud.google.com/gke-spot": "true"},
}


def render(fleet: ClusterSpec, destination: Path) -> str:
    namespace = {"namespace": fleet.choices.namespace} if fleet.choices.namespace else {}
    about = {"name": fleet.name, **namespace}
    data = {"job.yaml": yaml.safe_dump(fleet.settings, sort_keys=False)}
    job_file = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": about, "data": data}
    groups = [_workers(fleet, "cpu", fleet.cpu_nodes(), fleet.cpus_a_node - 1, 0)]
    if gpus := math.ceil(fleet.gpus):
        groups.append(_workers(fleet, "gpu", fleet.gpu_nodes(gpus), fleet.cpus_a_node - 2, gpus))
    cluster = {
        "rayVersion": fleet.ray_version,
        "authOptions": {"mode": "token"},
        "enableInTreeAutoscaling": True,
        "headGroupSpec": {"rayStartParams": {"num-cpus": "0"}, "template": _head(fleet)},
        "workerGroupSpecs": groups,
    }
    spec = {
        "entrypoint": f"python -m shardwork run {_MOUNT}/job.yaml",
        "backoffLimit": RETRIES,
        "shutdownAfterJobFinishes": True,
        "ttlSecondsAfterFinished": 300,
        "submitterPodTemplate": _submitter(fleet),
        "rayClusterSpec": cluster,
    }
    manifest = {"apiVersion": "ray.io/v1", "kind": "RayJob", "metadata": about, "spec": spec}
    lines = [fleet.write(destination, manifest, job_file)]
    if modules := sorted(packaging.named_modules(fleet.job)):
        lines.append(f"The image must hold your code: {', '.join(modules)}.")
    if fleet.variables:
        values = " ".join(f'--from-literal={name}="${{{name}:?}}"' for name in fleet.variables)
        where = "".join(f" --namespace {shlex.quote(name)}" for name in namespace.values())
        lines.append(f"First: kubectl create secret generic {fleet.name}{where} {values}")
    return "\n".join([*lines, f"Next: kubectl apply -f {shlex.quote(str(destination))}"])


def _head(fleet: ClusterSpec) -> dict[str, Any]:
    """The driver runs here, and it alone reads the job file and its secrets."""
    container = _container(fleet, "ray-head", {"cpu": "3", "memory": "12Gi"})
    container["volumeMounts"] = [{"name": "job", "mountPath": _MOUNT, "readOnly": True}]
    if fleet.variables:
        container["env"] = [
            {"name": name, "valueFrom": {"secretKeyRef": {"name": fleet.name, "key": name}}}
            for name in fleet.variables
        ]
    volumes = [{"name": "job", "configMap": {"name": fleet.name}}]
    return _pod(fleet, container, [_not_spot(fleet)], volumes=volumes)


def _submitter(fleet: ClusterSpec) -> dict[str, Any]:
    """KubeRay fills in its command. The job fails if this pod is evicted too often."""
    container = _container(fleet, "ray-job-submitter", {"cpu": "500m", "memory": "1Gi"})
    return _pod(fleet, container, [_not_spot(fleet)], restartPolicy="Never")


def _not_spot(fleet: ClusterSpec) -> list[dict[str, Any]]:
    return [_match(key, "NotIn", value) for key, value in _SPOT_LABELS[fleet.cloud].items()]


def _workers(
    fleet: ClusterSpec, name: str, nodes: tuple[int, int], cpus: int, gpus: int
) -> dict[str, Any]:
    """A pod leaves its node a core and some memory for Kubernetes."""
    resources = {"cpu": str(cpus), "memory": f"{3 * fleet.cpus_a_node}Gi"}
    resources |= {"nvidia.com/gpu": str(gpus)} if gpus else {}
    spot = {} if fleet.choices.on_demand else _SPOT_LABELS[fleet.cloud]
    terms = [[_match(key, "In", value)] for key, value in spot.items()] or [[]]
    if gpus and fleet.choices.gpu:
        kind = _match("node.kubernetes.io/instance-type", "In", fleet.gpu.machine)
        if fleet.cloud == "gcp":
            kind = _match("cloud.google.com/gke-accelerator", "In", fleet.gpu.gke_label)
        terms = [[*term, kind] for term in terms]
    taints = [*spot, *["nvidia.com/gpu"] * bool(gpus)]
    tolerations = [{"key": key, "operator": "Exists", "effect": "NoSchedule"} for key in taints]
    container = _container(fleet, "ray-worker", resources)
    return {
        "groupName": name,
        "replicas": nodes[0],
        "minReplicas": nodes[0],
        "maxReplicas": nodes[1],
        "rayStartParams": {"num-cpus": str(fleet.cpus_a_node)},
        "template": _pod(fleet, container, terms, tolerations=tolerations),
    }


def _container(fleet: ClusterSpec, name: str, resources: dict[str, str]) -> dict[str, Any]:
    amounts = {"requests": resources, "limits": resources}
    return {"name": name, "image": fleet.image, "resources": amounts}


def _pod(
    fleet: ClusterSpec, container: dict[str, Any], terms: list[list[dict[str, Any]]], **more: Any
) -> dict[str, Any]:
    """A node must meet all the conditions of one of the `terms`."""
    spec = {"serviceAccountName": fleet.choices.service_account, "containers": [container], **more}
    if any(terms):
        required = {"nodeSelectorTerms": [{"matchExpressions": term} for term in terms]}
        nodes = {"requiredDuringSchedulingIgnoredDuringExecution": required}
        spec["affinity"] = {"nodeAffinity": nodes}
    return {"spec": {key: value for key, value in spec.items() if value}}


def _match(key: str, operator: str, value: str) -> dict[str, Any]:
    return {"key": key, "operator": operator, "values": [value]}
