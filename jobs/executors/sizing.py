"""Chooses how many workers to start, and their CPUs and GPUs, or says why none can fit."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from shardwork.connectors.endpoints.calls import MAX_WORKER_CONCURRENCY
from shardwork.connectors.errors import SetupError
from shardwork.connectors.text import counted
from shardwork.inference.backends.base import Profile
from shardwork.jobs.config.sections import Resources

_CALLS_PER_REMOTE_WORKER = 32
_MAX_REMOTE_WORKERS = 8
_PREPROCESSORS_PER_WORKER = 8
# Each holds a shard, so this bounds the memory of a GPU that would outrun even more.
_MAX_PREPROCESSORS_PER_GPU_WORKER = 48
_PREPROCESSING_MARGIN = 1.5
_WEIGHT_OF_THE_PAST = 0.9


class Node(NamedTuple):
    """The resources of one machine."""

    cpus: float
    gpus: float = 0
    memory: float = math.inf


@dataclass(frozen=True)
class Pool:
    """The workers of a run, and what each one reserves."""

    min_workers: int
    max_workers: int
    cpus: float
    gpus: float
    spare_cpus: int
    """What the workers leave for preprocessing. With none, that work shares their cores."""
    initial_workers: int = 1
    """How many workers the cluster held at the start."""
    shared: bool = False
    """Whether the cluster was there before the run."""
    grows: bool = False
    """Whether it takes up every node that joins, beyond `max_workers`."""

    @property
    def threads(self) -> int:
        """The threads of one worker's model."""
        return max(math.floor(self.cpus), 1)

    def capacity(self, nodes: Sequence[Node]) -> int:
        """How many of its workers these nodes hold."""
        fit = _capacity(nodes, self.cpus, self.gpus)
        return fit if self.grows else min(fit, self.max_workers)

    def describe(self) -> str:
        """Such as `2 to 4 workers with 1 GPU each`."""
        text = counted(self.max_workers, "worker")
        if self.min_workers < self.max_workers:
            text = f"{self.min_workers} to {text}"
        if self.gpus:
            text += f" with {self.gpus:g} GPU each"
        elif self.cpus:
            text += f" with {self.cpus:g} CPU each"
        return f"{text}, and on any node that joins" if self.grows else text


class InsufficientResources(SetupError):
    """The cluster as it is cannot hold the minimum number of workers."""

    def __init__(self, nodes: Sequence[Node], workers: int, cpus: float, gpus: float) -> None:
        total_cpus = sum(node.cpus for node in nodes)
        total_gpus = sum(node.gpus for node in nodes)
        self.need = (
            f"The job needs {workers} worker(s) with {cpus:g} CPU and {gpus:g} GPU each, but "
            f"{_capacity(nodes, cpus, gpus)} fit on the cluster's {len(nodes)} node(s) with "
            f"{total_cpus:g} CPU and {total_gpus:g} GPU in all."
        )
        bundle = {name: amount for name, amount in (("CPU", cpus), ("GPU", gpus)) if amount}
        self.bundles = [bundle] * workers if bundle else [{"CPU": 1.0}]
        """What to ask an autoscaler for."""
        super().__init__(
            f"{self.need} Lower resources.workers, .cpus_per_worker or .gpus_per_worker, or leave "
            "them unset."
        )


def choose_pool(
    nodes: Sequence[Node],
    wanted: Resources,
    memory: int,
    *,
    private: bool,
    units: int | None = None,
) -> Pool:
    """The pool for these nodes, with no more workers than `units`.

    `memory` is a CPU worker's need, or 0. On a `private` cluster idle cores go to the workers.
    """
    gpus = wanted.gpus_per_worker
    if gpus is None:
        gpus = 1 if any(node.gpus >= 1 for node in nodes) else 0
    workers = wanted.workers
    if isinstance(workers, int):
        workers = (workers, workers)
    cpus = wanted.cpus_per_worker
    if cpus is None:
        cpus = _default_cpus(nodes, gpus, workers[0] if workers else 1)
    if workers is None:
        # Workers that reserve nothing still number one a core.
        counted_cpus = cpus if cpus or gpus else 1
        count = max(_capacity(nodes, counted_cpus, gpus, 0 if gpus else memory), 1)
        workers = (count, count)
    if _capacity(nodes, cpus, gpus) < workers[0]:
        raise InsufficientResources(nodes, workers[0], cpus, gpus)

    min_workers, max_workers = (min(count, units or count) for count in workers)
    grows = not private and wanted.workers is None and bool(cpus or gpus) and max_workers != units
    # Where memory bounds the workers, their cores make a new node take no more than it can hold.
    if (private or grows) and wanted.cpus_per_worker is None and not gpus:
        while cpus >= 1 and _capacity(nodes, cpus + 1, gpus) >= max_workers:
            cpus += 1
    initial_workers = min(max_workers, _capacity(nodes, cpus, gpus))
    total_cpus = math.floor(sum(node.cpus for node in nodes))
    spare_cpus = max(math.floor(total_cpus - cpus * initial_workers), 0)
    return Pool(
        min_workers,
        max_workers,
        cpus,
        gpus,
        spare_cpus,
        initial_workers,
        shared=not private,
        grows=grows,
    )


def remote_resources(nodes: Sequence[Node], wanted: Resources, concurrency: float) -> Resources:
    """The defaults for a remote model. Its workers mostly wait, so they reserve no CPU."""
    by_cluster = sum(node.cpus for node in nodes) // 4
    workers = max(min(by_cluster, concurrency / _CALLS_PER_REMOTE_WORKER, _MAX_REMOTE_WORKERS), 1)
    if math.isfinite(concurrency):
        workers = max(workers, math.ceil(concurrency / MAX_WORKER_CONCURRENCY))
    defaults = {"workers": int(workers), "gpus_per_worker": 0, "cpus_per_worker": 0}
    return wanted.model_copy(update=defaults | wanted.model_dump(exclude_none=True))


def count_preprocessors(profile: Profile, pool: Pool, nodes: Sequence[Node]) -> int:
    """How many processes only preprocess. With none, each worker preprocesses its own rows."""
    if profile.is_remote:
        return min(pool.max_workers, max(pool.spare_cpus, 1))
    needed = math.ceil(pool.initial_workers / profile.workers_per_preprocessor)
    may_add_workers = pool.grows or pool.initial_workers < pool.max_workers
    if pool.spare_cpus >= needed and (pool.gpus or not may_add_workers):
        most = _MAX_PREPROCESSORS_PER_GPU_WORKER if pool.gpus else _PREPROCESSORS_PER_WORKER
        return min(pool.spare_cpus, most * pool.max_workers)
    if not pool.gpus:
        # Another process would only take turns with the model on the same core.
        return 0
    total_cpus = math.ceil(sum(node.cpus for node in nodes))
    return max(min(needed, total_cpus), 1)


def is_elastic(pool: Pool, preprocessors: int) -> bool:
    """Whether only the cores bound preprocessing, so that an autoscaler can add nodes for it."""
    return pool.shared and bool(pool.gpus) and pool.spare_cpus >= preprocessors


class PreprocessingNeed:
    """How many units must be in preprocessing to keep the workers busy, by the latest timings."""

    def __init__(self) -> None:
        self._preprocessing = self._working = 0.0

    def observe(self, preprocessing: float, working: float) -> None:
        """A unit's seconds in each stage."""
        self._preprocessing = _WEIGHT_OF_THE_PAST * self._preprocessing + preprocessing
        self._working = _WEIGHT_OF_THE_PAST * self._working + working

    def units(self, workers: int) -> int:
        if not self._working:
            return workers * _PREPROCESSORS_PER_WORKER
        each = _PREPROCESSING_MARGIN * self._preprocessing / self._working
        return math.ceil(workers * min(max(each, 1), _MAX_PREPROCESSORS_PER_GPU_WORKER))


def _default_cpus(nodes: Sequence[Node], gpus: float, min_workers: int) -> float:
    if gpus:
        # A GPU worker gives up its core rather than leave a GPU idle.
        return 1 if _capacity(nodes, 1, gpus) >= _capacity(nodes, 0, gpus) else 0
    if _capacity(nodes, 1, 0) < min_workers <= _capacity(nodes, 0.5, 0):
        return 0.5
    return 1


def _capacity(nodes: Sequence[Node], cpus: float, gpus: float, memory: int = 0) -> int:
    """How many workers of this size fit on the nodes."""
    total = 0
    for node in nodes:
        if not (node.cpus or node.gpus):
            continue
        if 0 < gpus < 1:
            # A worker's fraction cannot straddle two GPUs.
            by_gpu = math.floor(node.gpus) * _times(1, gpus)
        else:
            by_gpu = _times(node.gpus, gpus)
        total += min(_times(node.cpus, cpus), by_gpu, _times(node.memory, memory))
    return total


def _times(have: float, need: float) -> int:
    return math.floor(min(have / need if need else math.inf, 1e6) + 1e-6)
