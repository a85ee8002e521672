"""Warnings of cores and GPUs that a run pays for and does not use."""

from collections.abc import Iterator, Sequence

from shardwork.connectors.text import counted
from shardwork.inference.backends.base import Profile
from shardwork.jobs.executors.sizing import Node, Pool


def idle_warnings(nodes: Sequence[Node], pool: Pool, profile: Profile) -> Iterator[str]:
    """What the pool leaves idle. On a shared cluster, other jobs may use the rest of the nodes."""
    if pool.gpus > profile.max_gpus:
        yield (
            f"each worker reserves {pool.gpus:g} GPUs and uses {profile.max_gpus:g}. Set "
            f"resources.gpus_per_worker to {profile.max_gpus:g}, which gives each GPU a worker."
        )
    if pool.shared or profile.is_remote:
        return
    gpus = int(sum(node.gpus for node in nodes) - pool.gpus * pool.max_workers)
    if pool.gpus and gpus > 0:
        yield f"{counted(gpus, 'GPU')} will be idle. Raise resources.workers, or leave it unset."
    # A few spare cores decode the next units.
    if not pool.gpus and pool.cpus and pool.spare_cpus > 2 * pool.cpus * pool.max_workers:
        yield (
            f"{counted(pool.spare_cpus, 'core')} will be mostly idle. Raise resources.workers or "
            "resources.cpus_per_worker, or leave them unset."
        )
