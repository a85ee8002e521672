"""The `anyscale` target: an Anyscale job, whose entry point carries the job file."""

import shlex
import sys
from pathlib import Path
from typing import Any

import yaml

from shardwork.jobs.deploy import packaging
from shardwork.jobs.deploy.render.cluster_spec import ClusterSpec

_MACHINES = {"aws": ("m6i.xlarge", "m6i.2xlarge"), "gcp": ("n2-standard-4", "n2-standard-8")}
# Job files and hidden files may hold secrets.
_UPLOAD_WORKING_DIR = {"working_dir": ".", "excludes": [".*", "*.yaml", "*.yml", "venv"]}
_DEFAULT_RETRIES = 1
_READ_SECRET = {
    "aws": "aws secretsmanager get-secret-value --query SecretString --output text --secret-id ",
    "gcp": "gcloud secrets versions access latest --secret ",
}


def render(cluster: ClusterSpec, destination: Path) -> str:
    """Write the job's manifest, and return the text to print."""
    head, worker = _MACHINES[cluster.cloud]
    groups = [_worker_group(cluster, "cpu", worker, cluster.cpu_nodes())]
    if cluster.gpus:
        groups.append(
            _worker_group(cluster, "gpu", cluster.gpu.machine, cluster.gpu_nodes(cluster.gpu.gpus))
        )
    compute = {
        "head_node": {"instance_type": head, "resources": {"CPU": 0}},
        "worker_nodes": groups,
        **_identity(cluster),
    }
    secret_ids = {name: f"{cluster.name}-{name}" for name in cluster.variables}
    steps = [
        f'{name}="$({_READ_SECRET[cluster.cloud]}{secret_id})" && export {name}'
        for name, secret_id in secret_ids.items()
    ]
    text = yaml.dump(
        cluster.settings,
        Dumper=_OneLineDumper,
        default_flow_style=True,
        sort_keys=False,
        width=sys.maxsize,
    )
    steps.append(f"printf %s {shlex.quote(text.strip())} | python -m shardwork run -")
    has_files = cluster.job.container.include or any(packaging.python_files(cluster.job))
    manifest = {
        "name": cluster.name,
        "project": cluster.options.namespace or None,
        "entrypoint": " && ".join(steps),
        "image_uri": cluster.image,
        "ray_version": cluster.ray_version,
        **(_UPLOAD_WORKING_DIR if has_files else {}),
        "max_retries": cluster.retries,
        "compute_config": compute,
    }
    manifest = cluster.patched({key: value for key, value in manifest.items() if value is not None})
    lines = [cluster.write(destination, [manifest], manifest.get("max_retries", _DEFAULT_RETRIES))]
    if secret_ids:
        listed = ", ".join(secret_ids.values())
        lines.append(f"First store in the cloud's secret manager: {listed}.")
    return "\n".join([*lines, f"Next: anyscale job submit -f {shlex.quote(str(destination))}"])


def _worker_group(
    cluster: ClusterSpec, name: str, machine: str, nodes: tuple[int, int]
) -> dict[str, Any]:
    return {
        "name": name,
        "instance_type": machine,
        "min_nodes": nodes[0],
        "max_nodes": nodes[1],
        "market_type": "ON_DEMAND" if cluster.options.on_demand else "PREFER_SPOT",
    }


def _identity(cluster: ClusterSpec) -> dict[str, Any]:
    """Return the settings that make the nodes run as `--service-account`."""
    account = cluster.options.service_account
    if not account:
        return {}
    if cluster.cloud == "aws":
        profile = {"Arn" if account.startswith("arn:") else "Name": account}
        return {"advanced_instance_config": {"IamInstanceProfile": profile}}
    accounts = [{"email": account, "scopes": ["https://www.googleapis.com/auth/cloud-platform"]}]
    return {"advanced_instance_config": {"instanceProperties": {"serviceAccounts": accounts}}}


class _OneLineDumper(yaml.SafeDumper):
    """A YAML writer that puts all text in double quotes.

    They escape a line break, and need no escape inside the shell's single quotes.
    """

    def represent_scalar(self, tag: str, value: Any, style: str | None = None) -> yaml.ScalarNode:
        return super().represent_scalar(tag, value, '"' if tag.endswith(":str") else style)
