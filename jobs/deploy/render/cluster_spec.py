"""The cluster that a job needs, which the KubeRay and Anyscale manifests both describe."""

import math
import re
import zlib
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any, Literal, NamedTuple

import yaml

from shardwork.connectors import uris
from shardwork.connectors.errors import SetupError
from shardwork.jobs.config.job import build_backend
from shardwork.jobs.config.load import read_mapping, with_setting
from shardwork.jobs.deploy.job_export import ExportedJob
from shardwork.jobs.deploy.ray_version import version_to_render

Cloud = Literal["aws", "gcp"]

_RETRIES = 3
NODE_CPUS = 8
_DEFAULT_MAX_NODES = 8
_MAX_NAME_LENGTH = 47


@dataclass(frozen=True)
class RenderOptions:
    """The flags of `render`."""

    name: str | None = None
    image: str | None = None
    service_account: str | None = None
    namespace: str | None = None
    gpu: str | None = None
    cloud: Cloud | None = None
    max_nodes: int | None = None
    on_demand: bool = False
    patch: str | None = None
    ray_version: str | None = None


class GpuMachine(NamedTuple):
    """A cloud's machine type for one kind of GPU."""

    machine: str
    gpus: int = 1
    gke_label: str = ""


_GPUS: dict[Cloud, dict[str, GpuMachine]] = {
    "aws": {
        "T4": GpuMachine("g4dn.2xlarge"),
        "L4": GpuMachine("g6.2xlarge"),
        "A10G": GpuMachine("g5.2xlarge"),
        "L40S": GpuMachine("g6e.2xlarge"),
        "A100": GpuMachine("p4d.24xlarge", 8),
        "H100": GpuMachine("p5.48xlarge", 8),
    },
    "gcp": {
        "T4": GpuMachine("n1-standard-8-nvidia-t4-16gb-1", 1, "nvidia-tesla-t4"),
        "L4": GpuMachine("g2-standard-8-nvidia-l4-1", 1, "nvidia-l4"),
        "A100": GpuMachine("a2-highgpu-1g-nvidia-a100-40gb-1", 1, "nvidia-tesla-a100"),
        "H100": GpuMachine("a3-highgpu-8g-nvidia-h100-80gb-8", 8, "nvidia-h100-80gb"),
    },
}


class ClusterSpec:
    """The name, image and node groups of a cluster for one job."""

    def __init__(self, exported: ExportedJob, options: RenderOptions) -> None:
        self.job = job = exported.job
        self.options = options
        self.variables = exported.variables
        on_google = "gs" in map(uris.scheme, [job.output, *job.input.uri])
        self.cloud: Cloud = options.cloud or ("gcp" if on_google else "aws")
        self.ray_version = version_to_render(
            options.ray_version, options.image, metadata.version("ray")
        )
        self.image = options.image or f"shardwork:ray-{self.ray_version}"
        self.name = _resource_name(options.name, uris.redact(job.output))
        self._profile = build_backend(job).profile
        gpus = job.resources.gpus_per_worker
        if gpus is None:
            gpus = int(self._profile.expects_gpu or bool(options.gpu))
        if options.gpu and (not gpus or self._profile.is_remote):
            raise SetupError("--gpu is given, but this job runs no model on a GPU.")
        self.gpus = gpus
        self._budget = job.limits.max_requests if self._profile.quota else None
        # Every attempt gets the whole budget, and neither platform retries by exit status.
        self.retries = 0 if self._budget else _RETRIES
        # A cluster that starts with no GPU node could not tell that the job wants one.
        self.settings = with_setting(exported.settings, "resources.gpus_per_worker", gpus)

    @property
    def gpu(self) -> GpuMachine:
        """The machine for `--gpu`. An unknown name is a machine type, or a GKE accelerator."""
        name = self.options.gpu or "L4"
        known = _GPUS[self.cloud]
        if found := known.get(name.upper()):
            return found
        if not re.fullmatch(r"[a-z][a-z0-9]*([.-][a-z0-9]+)+", name):
            raise SetupError(f"--gpu: on {self.cloud}, give {', '.join(known)} or a machine type.")
        return GpuMachine(name, math.ceil(self.gpus), name)

    @property
    def cpus_per_node(self) -> int:
        workers = math.floor(1 / self.gpus + 1e-6) if 0 < self.gpus < 1 else 1
        return max(NODE_CPUS, math.ceil(workers * (self.job.resources.cpus_per_worker or 0)))

    def gpu_nodes(self, gpus_per_node: int) -> tuple[int, int]:
        """Return the minimum and maximum number of GPU nodes."""
        workers_per_gpu = math.floor(1 / self.gpus + 1e-6) if self.gpus < 1 else 1 / self.gpus
        workers_per_node = math.floor(gpus_per_node * workers_per_gpu + 1e-6)
        if not workers_per_node:
            raise SetupError(f"--gpu: {self.gpu.machine} has too few GPUs for one worker.")
        return self._nodes(workers_per_node)

    def cpu_nodes(self) -> tuple[int, int]:
        """Return the minimum and maximum number of CPU nodes.

        Beside GPUs they only decode, and none runs until decoding falls behind.
        """
        if self.gpus:
            return 0, self.gpu_nodes(math.ceil(self.gpus))[1]
        if self._profile.is_remote and not self.job.resources.cpus_per_worker:
            return 1, self.options.max_nodes or 2
        return self._nodes(int(self.cpus_per_node / (self.job.resources.cpus_per_worker or 1)))

    def patched(self, manifest: dict[str, Any]) -> dict[str, Any]:
        """The manifest with `--patch` applied."""
        if not self.options.patch:
            return manifest
        try:
            return dict(apply_patch(manifest, read_mapping(self.options.patch, "patch file")))
        except RecursionError:
            raise SetupError(f"{self.options.patch} holds itself, through an alias.") from None

    def write(self, destination: Path, documents: list[dict[str, Any]], retries: object) -> str:
        """Write the documents, whose job has so many retries. Return the text to print."""
        destination.parent.mkdir(parents=True, exist_ok=True)
        destination.write_text(yaml.dump_all(documents, Dumper=_ManifestDumper, sort_keys=False))
        return "\n".join([f"Wrote {destination}.", *self._notes(), *self._budget_note(retries)])

    def _budget_note(self, retries: object) -> list[str]:
        if not (self._budget and isinstance(retries, int)):
            return []
        if not retries:
            return [
                "The job is not retried, since each retry would get all of limits.max_requests."
            ]
        return [
            "Warning: each retry gets all of limits.max_requests, so the job can send "
            f"{self._budget * (retries + 1):,} requests."
        ]

    def _notes(self) -> list[str]:
        lines = []
        if not self.options.image:
            lines.append(
                f"Warning: no --image was given, so it names {self.image}. Build your own."
            )
        if self.gpus and self.options.gpu and self.gpu.machine == self.options.gpu:
            lines.append(f"Warning: {self.gpu.machine} is taken to have {self.gpu.gpus} GPU(s).")
        if self._profile.modules and not self.gpus:
            lines.append("The class runs on CPUs. For GPUs, give --gpu.")
        if self.job.container.requirements:
            lines.append(
                "Warning: the manifest does not install container.requirements. The image must "
                "hold them."
            )
        places = [self.job.output, *self.job.input.uri, *self.job.paths.values()]
        for place in places:
            if place.startswith(uris.LOCAL):
                lines.append(f"Warning: every node must mount {uris.display(place)}.")
        return lines

    def _nodes(self, workers_per_node: int) -> tuple[int, int]:
        workers = self.job.resources.workers
        if workers is None:
            return 1, self.options.max_nodes or _DEFAULT_MAX_NODES
        span = (workers, workers) if isinstance(workers, int) else workers
        min_nodes, max_nodes = (math.ceil(count / workers_per_node) for count in span)
        if min_nodes > (self.options.max_nodes or min_nodes):
            raise SetupError(f"--max-nodes is below the {min_nodes} that resources.workers needs.")
        return min_nodes, min(max_nodes, self.options.max_nodes or max_nodes)


def _resource_name(given: str | None, output: str) -> str:
    """Validate `--name`, or derive a name from the output's URI."""
    # Two outputs often end alike, and one job must not replace the other's ConfigMap.
    default = f"shardwork-{uris.name(output)[:28]}-{zlib.crc32(ascii(output).encode()):08x}"
    name = re.sub("[^a-z0-9]+", "-", (given or default).lower())[:_MAX_NAME_LENGTH].strip("-")
    if given not in (None, name) or not name[:1].isalpha():
        raise SetupError(
            f"--name takes up to {_MAX_NAME_LENGTH} small letters, digits and hyphens, and starts "
            "with a letter."
        )
    return name


def apply_patch(base: Any, patch: Any) -> Any:
    """Apply a patch to a manifest.

    Mappings merge by key, and lists of named items by name. Null deletes. Anything else replaces.
    """
    if isinstance(base, dict) and isinstance(patch, dict):
        changed = {key: apply_patch(base.get(key), value) for key, value in patch.items()}
        return {key: value for key, value in (base | changed).items() if value is not None}
    are_lists = isinstance(base, list) and isinstance(patch, list)
    if are_lists and patch and all(map(_merge_key, base + patch)):
        by_name = ({_merge_key(item): item for item in items} for items in (base, patch))
        return list(apply_patch(*by_name).values())
    return patch


def _merge_key(item: Any) -> Any:
    if not isinstance(item, dict):
        return None
    names = map(item.get, ("groupName", "mountPath", "name"))
    return next((name for name in names if isinstance(name, str)), None)


class _ManifestDumper(yaml.SafeDumper):
    """A YAML writer that uses no anchors, and writes multi-line text as a block."""

    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_scalar(self, tag: str, value: Any, style: str | None = None) -> yaml.ScalarNode:
        return super().represent_scalar(tag, value, "|" if "\n" in value else style)
