"""Fits the actor pool to the cluster, or says why it can never fit."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from shardwork.connectors.errors import SetupError
from shardwork.connectors.ratelimit.coordinator import MAX_WORKER_CONCURRENCY
from shardwork.jobs.config.job import Resources

_SLOTS_FOR_A_WORKER = 32
_MOST_CALLERS = 8


class Node(NamedTuple):
    cpus: float
    gpus: float = 0
    memory: float = math.inf


@dataclass(frozen=True)
class Pool:
    min_workers: int
    max_workers: int
    cpus: float
    gpus: float
    spare_cpus: int
    """What the workers leave for reading and encoding. With none, that work shares their cores."""
    present: int = 1
    """How many workers the cluster held at the start."""
    shared: bool = False
    """Whether the cluster was there before the run."""
    grows: bool = False
    """Whether it takes up every node that joins, beyond `max_workers`."""

    def room_on(self, nodes: Sequence[Node]) -> int:
        """How many of its workers these nodes hold."""
        fit = sum(_fit(node, self.cpus, self.gpus, 0) for node in nodes if node.cpus or node.gpus)
        return fit if self.grows else min(fit, self.max_workers)


class InsufficientResources(SetupError):
    """The cluster as it is cannot hold the fewest workers that the job asks for."""

    def __init__(self, nodes: Sequence[Node], workers: int, cpus: float, gpus: float) -> None:
        fit = sum(_fit(node, cpus, gpus, 0) for node in nodes if node.cpus or node.gpus)
        all_cpus, all_gpus = sum(node.cpus for node in nodes), sum(node.gpus for node in nodes)
        self.need = (
            f"The job needs {workers} worker(s) with {cpus:g} CPU and {gpus:g} GPU each, but {fit} "
            f"fit on the cluster's {len(nodes)} node(s) with {all_cpus:g} CPU and {all_gpus:g} GPU "
            "in all."
        )
        asked = {name: amount for name, amount in (("CPU", cpus), ("GPU", gpus)) if amount}
        self.bundles = [asked] * workers if asked else [{"CPU": 1.0}]
        super().__init__(
            f"{self.need} Lower resources.workers, .cpus_per_worker or .gpus_per_worker, or leave "
            "them unset."
        )


def choose_pool(
    nodes: Sequence[Node], wanted: Resources, memory: int, private: bool, units: int | None = None
) -> Pool:
    """`memory` is a CPU worker's need, or 0. On a `private` cluster idle cores go to workers."""
    gpus = wanted.gpus_per_worker
    if gpus is None:
        gpus = 1 if any(node.gpus >= 1 for node in nodes) else 0

    def fit(cpus: float, memory: int = 0) -> int:
        return sum(_fit(node, cpus, gpus, memory) for node in nodes if node.cpus or node.gpus)

    asked = (wanted.workers,) * 2 if isinstance(wanted.workers, int) else wanted.workers
    cpus = wanted.cpus_per_worker
    if cpus is None:
        # A GPU worker gives up its core rather than leave a GPU idle.
        enough = fit(0) if gpus else asked[0] if asked else 1
        cpus = 1 if fit(1) >= enough else 0 if gpus else 0.5 if fit(0.5) >= enough else 1
    if asked is None:
        # Workers that reserve nothing still number one a core.
        count = max(fit(cpus if cpus or gpus else 1, 0 if gpus else memory), 1)
        asked = (count, count)
    if fit(cpus) < asked[0]:
        raise InsufficientResources(nodes, asked[0], cpus, gpus)
    min_workers, max_workers = (min(count, units or count) for count in asked)
    grows = not private and wanted.workers is None and bool(cpus or gpus) and max_workers != units
    # Where memory bounds the workers, their cores make a new node take no more than it can hold.
    if (private or grows) and wanted.cpus_per_worker is None and not gpus:
        while cpus >= 1 and fit(cpus + 1) >= max_workers:
            cpus += 1
    all_cpus = math.floor(sum(node.cpus for node in nodes))
    present = min(max_workers, fit(cpus))
    spare = max(math.floor(all_cpus - cpus * present), 0)
    return Pool(min_workers, max_workers, cpus, gpus, spare, present, not private, grows)


def for_calling(nodes: Sequence[Node], wanted: Resources, slots: float) -> Resources:
    """A worker that calls an endpoint mostly waits, so a few suffice, and they reserve nothing."""
    by_size = sum(node.cpus for node in nodes) // 4
    enough = max(min(by_size, slots / _SLOTS_FOR_A_WORKER, _MOST_CALLERS), 1)
    if math.isfinite(slots):
        enough = max(enough, math.ceil(slots / MAX_WORKER_CONCURRENCY))
    chosen = {"workers": int(enough), "gpus_per_worker": 0, "cpus_per_worker": 0}
    return wanted.model_copy(update=chosen | wanted.model_dump(exclude_none=True))


def _fit(node: Node, cpus: float, gpus: float, memory: int) -> int:
    def times(have: float, need: float) -> int:
        return math.floor(min(have / need if need else math.inf, 1e6) + 1e-6)

    # A worker's fraction cannot straddle two GPUs.
    by_gpu = math.floor(node.gpus) * times(1, gpus) if 0 < gpus < 1 else times(node.gpus, gpus)
    return min(times(node.cpus, cpus), by_gpu, times(node.memory, memory))
