"""The `kuberay` target: a RayJob, and the ConfigMap that holds its job file."""

import math
import shlex
from pathlib import Path
from typing import Any

import yaml

from shardwork.jobs.deploy import packaging
from shardwork.jobs.deploy.render.cluster_spec import ClusterSpec, apply_patch

_MOUNT = "/etc/shardwork"
_SPOT_LABELS = {
    "aws": {"eks.amazonaws.com/capacityType": "SPOT", "karpenter.sh/capacity-type": "spot"},
    "gcp": {"cloud.google.com/gke-spot": "true"},
}
_DO_NOT_EVICT = {
    "cluster-autoscaler.kubernetes.io/safe-to-evict": "false",
    "karpenter.sh/do-not-disrupt": "true",
}
# Starting nodes and pulling the image takes minutes, however short `limits.cluster_timeout` is.
_MIN_START_SECONDS = 600


def render(cluster: ClusterSpec, destination: Path) -> str:
    """Write the ConfigMap and the RayJob, and return the text to print."""
    namespace = {"namespace": cluster.options.namespace} if cluster.options.namespace else {}
    metadata = {"name": cluster.name, **namespace}
    data = {"job.yaml": yaml.safe_dump(cluster.settings, sort_keys=False)}
    job_file = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": data}
    groups = [_worker_group(cluster, "cpu", cluster.cpu_nodes(), cluster.cpus_per_node - 1, 0)]
    if gpus := math.ceil(cluster.gpus):
        groups.append(
            _worker_group(cluster, "gpu", cluster.gpu_nodes(gpus), cluster.cpus_per_node - 2, gpus)
        )
    ray_cluster = {
        "rayVersion": cluster.ray_version,
        "authOptions": {"mode": "token"},
        "enableInTreeAutoscaling": True,
        "headGroupSpec": {"rayStartParams": {"num-cpus": "0"}, "template": _head(cluster)},
        "workerGroupSpecs": groups,
    }
    spec = {
        "entrypoint": f"python -m shardwork run {_MOUNT}/job.yaml",
        "backoffLimit": cluster.retries,
        # KubeRay submits only once the first workers run, so the run's own limit comes too late.
        "preRunningDeadlineSeconds": max(
            math.ceil(cluster.job.limits.cluster_timeout), _MIN_START_SECONDS
        ),
        "shutdownAfterJobFinishes": True,
        "ttlSecondsAfterFinished": 300,
        "submitterPodTemplate": _submitter(cluster),
        "rayClusterSpec": ray_cluster,
    }
    manifest = {"apiVersion": "ray.io/v1", "kind": "RayJob", "metadata": metadata, "spec": spec}
    manifest = cluster.patched(manifest)
    if moved := _field(manifest, "metadata", "namespace"):
        # A ConfigMap can be mounted only from its own namespace.
        job_file = apply_patch(job_file, {"metadata": {"namespace": moved}})
    retries = _field(manifest, "spec", "backoffLimit") or 0
    lines = [cluster.write(destination, [job_file, manifest], retries)]
    if files := cluster.job.container.include:
        lines.append(
            "Warning: the manifest does not copy container.include. The image must hold "
            f"{', '.join(files)} in its working directory."
        )
    if modules := sorted(packaging.named_modules(cluster.job)):
        lines.append(f"The image must hold your code: {', '.join(modules)}.")
    if cluster.variables:
        values = " ".join(f'--from-literal={name}="${{{name}:?}}"' for name in cluster.variables)
        where = "".join(f" --namespace {shlex.quote(name)}" for name in namespace.values())
        lines.append(f"First: kubectl create secret generic {cluster.name}{where} {values}")
    return "\n".join([*lines, f"Next: kubectl apply -f {shlex.quote(str(destination))}"])


def _field(manifest: dict[str, Any], section: str, key: str) -> Any:
    """A field of a manifest, which a patch may have given any shape."""
    found = manifest.get(section)
    return found.get(key) if isinstance(found, dict) else None


def _head(cluster: ClusterSpec) -> dict[str, Any]:
    """Return the head's pod. The driver runs there, and alone reads the job file and secrets."""
    container = _container(cluster, "ray-head", {"cpu": "3", "memory": "12Gi"})
    container["volumeMounts"] = [{"name": "job", "mountPath": _MOUNT, "readOnly": True}]
    if cluster.variables:
        container["env"] = [
            {"name": name, "valueFrom": {"secretKeyRef": {"name": cluster.name, "key": name}}}
            for name in cluster.variables
        ]
    volumes = [{"name": "job", "configMap": {"name": cluster.name}}]
    return _lasting_pod(cluster, container, volumes=volumes)


def _submitter(cluster: ClusterSpec) -> dict[str, Any]:
    """Return the submitter's pod, whose command KubeRay fills in."""
    container = _container(cluster, "ray-job-submitter", {"cpu": "500m", "memory": "1Gi"})
    return _lasting_pod(cluster, container, restartPolicy="Never")


def _lasting_pod(cluster: ClusterSpec, container: dict[str, Any], **extra: Any) -> dict[str, Any]:
    """Return a pod whose loss can end the job: not on a spot node, nor moved by an autoscaler."""
    not_spot = [_match(key, "NotIn", value) for key, value in _SPOT_LABELS[cluster.cloud].items()]
    pod = _pod(cluster, container, [not_spot], **extra)
    return {"metadata": {"annotations": _DO_NOT_EVICT}, **pod}


def _worker_group(
    cluster: ClusterSpec, name: str, nodes: tuple[int, int], cpus: int, gpus: int
) -> dict[str, Any]:
    """Return a group of workers. Each pod leaves Kubernetes a core and some memory."""
    resources = {"cpu": str(cpus), "memory": f"{3 * cluster.cpus_per_node}Gi"}
    spot = {} if cluster.options.on_demand else _SPOT_LABELS[cluster.cloud]
    terms = [[_match(key, "In", value)] for key, value in spot.items()] or [[]]
    if gpus and cluster.options.gpu:
        kind = _match("node.kubernetes.io/instance-type", "In", cluster.gpu.machine)
        if cluster.cloud == "gcp":
            kind = _match("cloud.google.com/gke-accelerator", "In", cluster.gpu.gke_label)
        terms = [[*term, kind] for term in terms]
    taints = list(spot)
    if gpus:
        resources["nvidia.com/gpu"] = str(gpus)
        taints.append("nvidia.com/gpu")
    tolerations = [{"key": key, "operator": "Exists", "effect": "NoSchedule"} for key in taints]
    container = _container(cluster, "ray-worker", resources)
    return {
        "groupName": name,
        "replicas": nodes[0],
        "minReplicas": nodes[0],
        "maxReplicas": nodes[1],
        "rayStartParams": {"num-cpus": str(cluster.cpus_per_node)},
        "template": _pod(cluster, container, terms, tolerations=tolerations),
    }


def _container(cluster: ClusterSpec, name: str, resources: dict[str, str]) -> dict[str, Any]:
    amounts = {"requests": resources, "limits": resources}
    return {"name": name, "image": cluster.image, "resources": amounts}


def _pod(
    cluster: ClusterSpec, container: dict[str, Any], terms: list[list[dict[str, Any]]], **extra: Any
) -> dict[str, Any]:
    """Return a pod template. Its node must meet all the conditions of one of the `terms`."""
    spec = {
        "serviceAccountName": cluster.options.service_account,
        "containers": [container],
        **extra,
    }
    if any(terms):
        required = {"nodeSelectorTerms": [{"matchExpressions": term} for term in terms]}
        nodes = {"requiredDuringSchedulingIgnoredDuringExecution": required}
        spec["affinity"] = {"nodeAffinity": nodes}
    return {"spec": {key: value for key, value in spec.items() if value}}


def _match(key: str, operator: str, value: str) -> dict[str, Any]:
    return {"key": key, "operator": operator, "values": [value]}
