"""Gets a job its workers: waits for a cluster that is growing, and checks its nodes."""

import logging
import math
from collections.abc import Callable, Sequence

from shardwork.connectors.formats.base import Split
from shardwork.connectors.stores.client import Stores
from shardwork.jobs.config.job import Job
from shardwork.jobs.executors.requirements import NodeRequirements
from shardwork.jobs.executors.sizing import (
    InsufficientResources,
    Node,
    Pool,
    choose_pool,
    for_calling,
)
from shardwork.jobs.messages import Executor

_log = logging.getLogger(__name__)


class ClusterSetup:
    def __init__(self, executor: Executor, job: Job, memory: int) -> None:
        """`memory` is what a worker needs on a CPU, or 0."""
        self.executor, self._job, self._memory = executor, job, memory
        self.needs: NodeRequirements | None = None
        self._nodes: list[Node] = []

    def gather(
        self, stores: Stores, claim: str, sample: Sequence[Split], show: Callable[[str], None]
    ) -> Pool:
        """`claim` is an object in the output, and `sample` some of the input."""
        if self._shortfall() and self.executor.can_grow:
            show("Waiting for the cluster")
            self.executor.wait_for_room(self._shortfall, self._job.limits.cluster_timeout)
        pool = self.pool()
        if self.executor.can_grow:
            undecided = self._job.resources.gpus_per_worker is None and not pool.gpus
            if undecided and self._job.backend.type == "torch":
                _log.warning(
                    "Warning: no node has a GPU now, so the model runs on CPUs. To wait for GPUs, "
                    "set resources.gpus_per_worker to 1."
                )
            show("Checking the nodes")
            self.needs = NodeRequirements.of(self._job, stores, claim, sample)
            self.executor.probe(self.needs)
        return pool

    def pool(self, units: int | None = None) -> Pool:
        """For the nodes that were gathered: one that has left since is Ray's to replace."""
        job, wanted = self._job, self._job.resources
        if job.endpoint or job.managed:
            slots = job.endpoint.ceilings[1] if job.endpoint else math.inf
            wanted = for_calling(self._nodes, wanted, slots)
        return choose_pool(self._nodes, wanted, self._memory, not self.executor.can_grow, units)

    def _shortfall(self) -> InsufficientResources | None:
        self._nodes = self.executor.nodes()
        try:
            self.pool()
        except InsufficientResources as shortfall:
            return shortfall
        return None
