"""What a job asks of a cluster, which each kind of manifest then spells in its own way."""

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
from shardwork.jobs.deploy.job_export import Portable

Cloud = Literal["aws", "gcp"]

RETRIES = 3
NODE_CPUS = 8
_MOST_NODES = 8
_NAME_LENGTH = 47


@dataclass(frozen=True)
class Choices:
    """The options of `render`."""

    name: str | None = None
    image: str | None = None
    service_account: str | None = None
    namespace: str | None = None
    gpu: str | None = None
    cloud: Cloud | None = None
    max_nodes: int | None = None
    on_demand: bool = False
    patch: str | None = None


class Gpu(NamedTuple):
    machine: str
    gpus: int = 1
    """On that machine."""
    gke_label: str = ""


_GPUS: dict[Cloud, dict[str, Gpu]] = {
    "aws": {
        "T4": Gpu("g4dn.2xlarge"),
        "L4": Gpu("g6.2xlarge"),
        "A10G": Gpu("g5.2xlarge"),
        "L40S": Gpu("g6e.2xlarge"),
        "A100": Gpu("p4d.24xlarge", 8),
        "H100": Gpu("p5.48xlarge", 8),
    },
    "gcp": {
        "T4": Gpu("n1-standard-8-nvidia-t4-16gb-1", 1, "nvidia-tesla-t4"),
        "L4": Gpu("g2-standard-8-nvidia-l4-1", 1, "nvidia-l4"),
        "A100": Gpu("a2-highgpu-1g-nvidia-a100-40gb-1", 1, "nvidia-tesla-a100"),
        "H100": Gpu("a3-highgpu-8g-nvidia-h100-80gb-8", 8, "nvidia-h100-80gb"),
    },
}


class ClusterSpec:
    def __init__(self, portable: Portable, choices: Choices) -> None:
        job, self.choices = portable.job, choices
        self.job, self.variables = job, portable.variables
        on_google = "gs" in map(uris.scheme, [job.output, *job.input.uri])
        self.cloud: Cloud = choices.cloud or ("gcp" if on_google else "aws")
        self.ray_version = metadata.version("ray")
        self.image = choices.image or f"shardwork:ray-{self.ray_version}"
        output = uris.redact(job.output)
        # Two outputs often end alike, and one job must not replace the other's ConfigMap.
        name = f"shardwork-{uris.name(output)[:28]}-{zlib.crc32(ascii(output).encode()):08x}"
        self.name = re.sub("[^a-z0-9]+", "-", (choices.name or name).lower())[:_NAME_LENGTH].strip(
            "-"
        )
        if choices.name not in (None, self.name) or not self.name[:1].isalpha():
            raise SetupError(
                f"--name takes up to {_NAME_LENGTH} small letters, digits and hyphens, and starts "
                "with a letter."
            )
        self._profile = build_backend(job).profile
        gpus = job.resources.gpus_per_worker
        if gpus is None:
            gpus = int(self._profile.expects_gpu or bool(choices.gpu))
        if choices.gpu and (not gpus or self._profile.is_remote):
            raise SetupError("--gpu is given, but this job runs no model on a GPU.")
        self.gpus = gpus
        # A cluster that starts with no GPU node could not tell that the job wants one.
        self.settings = with_setting(portable.settings, "resources.gpus_per_worker", gpus)

    @property
    def gpu(self) -> Gpu:
        """A name that is not in the table is a machine type, or GKE's name of an accelerator."""
        name, known = self.choices.gpu or "L4", _GPUS[self.cloud]
        if found := known.get(name.upper()):
            return found
        if not re.fullmatch(r"[a-z][a-z0-9]*([.-][a-z0-9]+)+", name):
            raise SetupError(f"--gpu: on {self.cloud}, give {', '.join(known)} or a machine type.")
        return Gpu(name, math.ceil(self.gpus), name)

    @property
    def cpus_a_node(self) -> int:
        workers = math.floor(1 / self.gpus + 1e-6) if 0 < self.gpus < 1 else 1
        return max(NODE_CPUS, math.ceil(workers * (self.job.resources.cpus_per_worker or 0)))

    def gpu_nodes(self, gpus_a_node: int) -> tuple[int, int]:
        workers_a_gpu = math.floor(1 / self.gpus + 1e-6) if self.gpus < 1 else 1 / self.gpus
        if not (fit := math.floor(gpus_a_node * workers_a_gpu + 1e-6)):
            raise SetupError(f"--gpu: {self.gpu.machine} has too few GPUs for one worker.")
        return self._nodes(fit)

    def cpu_nodes(self) -> tuple[int, int]:
        """Beside GPUs they only decode, and none runs until that falls behind."""
        if self.gpus:
            return 0, self.gpu_nodes(math.ceil(self.gpus))[1]
        if self._profile.is_remote and not self.job.resources.cpus_per_worker:
            return 1, self.choices.max_nodes or 2
        return self._nodes(int(self.cpus_a_node / (self.job.resources.cpus_per_worker or 1)))

    def write(self, destination: Path, manifest: dict[str, Any], *before: dict[str, Any]) -> str:
        """Gives what the user should know."""
        if self.choices.patch:
            try:
                manifest = merged(manifest, read_mapping(self.choices.patch, "patch file"))
            except RecursionError:
                raise SetupError(f"{self.choices.patch} holds itself, through an alias.") from None
            # A ConfigMap can be mounted only from its own namespace.
            about = manifest.get("metadata")
            if isinstance(about, dict) and "namespace" in about:
                moved = {"metadata": {"namespace": about["namespace"]}}
                before = tuple(merged(document, moved) for document in before)
        destination.parent.mkdir(parents=True, exist_ok=True)
        destination.write_text(yaml.dump_all([*before, manifest], Dumper=_Plain, sort_keys=False))
        lines = [f"Wrote {destination}."]
        if not self.choices.image:
            lines.append(
                f"Warning: no --image was given, so it names {self.image}. Build your own."
            )
        if self.gpus and self.choices.gpu and self.gpu.machine == self.choices.gpu:
            lines.append(f"Warning: {self.gpu.machine} is taken to have {self.gpu.gpus} GPU(s).")
        if self._profile.modules and not self.gpus:
            lines.append("The class runs on CPUs. For GPUs, give --gpu.")
        places = [self.job.output, *self.job.input.uri, *self.job.backend.paths().values()]
        for place in places:
            if place.startswith(uris.LOCAL):
                lines.append(f"Warning: every node must mount {uris.display(place)}.")
        return "\n".join(lines)

    def _nodes(self, workers_a_node: int) -> tuple[int, int]:
        workers = self.job.resources.workers
        if workers is None:
            return 1, self.choices.max_nodes or _MOST_NODES
        span = (workers, workers) if isinstance(workers, int) else workers
        min_workers, most = (math.ceil(count / workers_a_node) for count in span)
        if min_workers > (self.choices.max_nodes or min_workers):
            raise SetupError(
                f"--max-nodes is below the {min_workers} that resources.workers needs."
            )
        return min_workers, min(most, self.choices.max_nodes or most)


def merged(base: Any, patch: Any) -> Any:
    """Mappings merge, and null deletes. So do lists of named items, by name. The rest replaces."""
    if isinstance(base, dict) and isinstance(patch, dict):
        changed = {key: merged(base.get(key), value) for key, value in patch.items()}
        return {key: value for key, value in (base | changed).items() if value is not None}
    if (
        isinstance(base, list)
        and isinstance(patch, list)
        and patch
        and all(map(_name, base + patch))
    ):
        by_name = ({_name(item): item for item in items} for items in (base, patch))
        return list(merged(*by_name).values())
    return patch


def _name(item: Any) -> Any:
    names = map(item.get, ("groupName", "mountPath", "name")) if isinstance(item, dict) else ()
    return next((name for name in names if isinstance(name, str)), None)


class _Plain(yaml.SafeDumper):
    """No anchors, and text of several lines as a block."""

    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_scalar(self, tag: str, value: Any, style: str | None = None) -> yaml.ScalarNode:
        return super().represent_scalar(tag, value, "|" if "\n" in value else style)
