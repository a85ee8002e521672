"""An Anyscale job, whose entry point carries the job file."""

import shlex
import sys
from pathlib import Path
from typing import Any

import yaml

from shardwork.jobs.deploy import packaging
from shardwork.jobs.deploy.render.cluster_spec import RETRIES, ClusterSpec

_MACHINES = {"aws": ("m6i.xlarge", "m6i.2xlarge"), "gcp": ("n2-standard-4", "n2-standard-8")}
# Job files and hidden files may hold secrets.
_CODE_FROM_HERE = {"working_dir": ".", "excludes": [".*", "*.yaml", "*.yml", "venv"]}
_READ_SECRET = {
    "aws": "aws secretsmanager get-secret-value --query SecretString --output text --secret-id ",
    "gcp": "gcloud secrets versions access latest --secret ",
}


def render(fleet: ClusterSpec, destination: Path) -> str:
    head, worker = _MACHINES[fleet.cloud]
    groups = [_workers(fleet, "cpu", worker, fleet.cpu_nodes())]
    if fleet.gpus:
        groups.append(_workers(fleet, "gpu", fleet.gpu.machine, fleet.gpu_nodes(fleet.gpu.gpus)))
    compute = {
        "head_node": {"instance_type": head, "resources": {"CPU": 0}},
        "worker_nodes": groups,
        **_identity(fleet),
    }
    stored = {name: f"{fleet.name}-{name}" for name in fleet.variables}
    steps = [f'{n}="$({_READ_SECRET[fleet.cloud]}{at})" && export {n}' for n, at in stored.items()]
    text = yaml.dump(
        fleet.settings, Dumper=_OneLine, default_flow_style=True, sort_keys=False, width=sys.maxsize
    )
    steps.append(f"printf %s {shlex.quote(text.strip())} | python -m shardwork run -")
    manifest = {
        "name": fleet.name,
        "project": fleet.choices.namespace,
        "entrypoint": " && ".join(steps),
        "image_uri": fleet.image,
        "ray_version": fleet.ray_version,
        **(_CODE_FROM_HERE if next(packaging.python_files(fleet.job), None) else {}),
        "max_retries": RETRIES,
        "compute_config": compute,
    }
    lines = [fleet.write(destination, {key: value for key, value in manifest.items() if value})]
    if stored:
        lines.append(f"First store in the cloud's secret manager: {', '.join(stored.values())}.")
    return "\n".join([*lines, f"Next: anyscale job submit -f {shlex.quote(str(destination))}"])


def _workers(fleet: ClusterSpec, name: str, machine: str, nodes: tuple[int, int]) -> dict[str, Any]:
    return {
        "name": name,
        "instance_type": machine,
        "min_nodes": nodes[0],
        "max_nodes": nodes[1],
        "market_type": "ON_DEMAND" if fleet.choices.on_demand else "PREFER_SPOT",
    }


def _identity(fleet: ClusterSpec) -> dict[str, Any]:
    if not (account := fleet.choices.service_account):
        return {}
    if fleet.cloud == "aws":
        profile = {"Arn" if account.startswith("arn:") else "Name": account}
        return {"advanced_instance_config": {"IamInstanceProfile": profile}}
    accounts = [{"email": account, "scopes": ["https://www.googleapis.com/auth/cloud-platform"]}]
    return {"advanced_instance_config": {"instanceProperties": {"serviceAccounts": accounts}}}


class _OneLine(yaml.SafeDumper):
    """Text in double quotes, which escape a line break and need no escape in the shell's own."""

    def represent_scalar(self, tag: str, value: Any, style: str | None = None) -> yaml.ScalarNode:
        return super().represent_scalar(tag, value, '"' if tag.endswith(":str") else style)
