"""Gets a job its workers: waits for a cluster that is growing, and checks its nodes."""

import logging
import math
from collections.abc import Callable, Sequence

from shardwork.connectors.formats.base import Split
from shardwork.connectors.stores.client import Stores
from shardwork.jobs.config.job import Job, build_backend
from shardwork.jobs.config.sections import Resources
from shardwork.jobs.executors.base import Executor
from shardwork.jobs.executors.idle import idle_warnings
from shardwork.jobs.executors.machine import why_no_gpu
from shardwork.jobs.executors.requirements import NodeRequirements
from shardwork.jobs.executors.sizing import (
    InsufficientResources,
    Node,
    Pool,
    choose_pool,
    remote_resources,
)

_log = logging.getLogger(__name__)


class ClusterSetup:
    """An executor's nodes, and the pool of workers that a job gets on them."""

    def __init__(self, executor: Executor, job: Job, memory: int) -> None:
        """Describe the cluster for a job. `memory` is what a worker needs on a CPU, or 0."""
        self.executor = executor
        self._job = job
        self._profile = build_backend(job).profile
        self._memory = memory
        self._nodes: list[Node] = []

    def prepare(
        self, stores: Stores, claim: str, sample: Sequence[Split], show: Callable[[str], None]
    ) -> None:
        """Wait for capacity, and check that every node can run the job.

        `claim` is an object in the output, and `sample` some of the input.
        """
        job = self._job
        if self._lacking() and self.executor.can_grow:
            show("Waiting for the cluster")
            self.executor.wait_for_capacity(self._lacking, job.limits.cluster_timeout)
        if self._why_no_gpu:
            _log.warning("Warning: the model runs on CPUs, since %s.", self._why_no_gpu)
        pool = self.pool()
        for warning in idle_warnings(self._nodes, pool, self._profile):
            _log.warning("Warning: %s", warning)
        if self._why_no_gpu:
            job = job.model_copy(update={"resources": self._resources})
        if not self.executor.can_grow:
            return
        if self._profile.expects_gpu and job.resources.gpus_per_worker is None and not pool.gpus:
            _log.warning(
                "Warning: no node has a GPU now, so the model runs on CPUs. To wait for GPUs, "
                "set resources.gpus_per_worker to 1."
            )
        show("Checking the nodes")
        self.executor.probe(NodeRequirements.of(job, stores, claim, sample))

    def pool(self, units: int | None = None) -> Pool:
        """The pool for so many units. A node that has left since `prepare` is Ray's to replace."""
        wanted = self._resources
        if self._profile.is_remote:
            quota = self._profile.quota
            wanted = remote_resources(self._nodes, wanted, quota.concurrency if quota else math.inf)
        private = not self.executor.can_grow
        return choose_pool(self._nodes, wanted, self._memory, private=private, units=units)

    @property
    def _why_no_gpu(self) -> str | None:
        """Why the job takes none of the GPUs that Ray counts. Only this machine's are known."""
        is_unasked = self._job.resources.gpus_per_worker is None and self._profile.may_use_gpu
        if is_unasked and len(self._nodes) == 1 and self._nodes[0].gpus:
            return why_no_gpu(build_backend(self._job))
        return None

    @property
    def _resources(self) -> Resources:
        return self._job.resources.model_copy(
            update={"gpus_per_worker": 0} if self._why_no_gpu else {}
        )

    def _lacking(self) -> InsufficientResources | None:
        self._nodes = self.executor.nodes()
        try:
            self.pool()
        except InsufficientResources as error:
            return error
        return None
