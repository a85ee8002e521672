"""Chooses a job's executor, and starts it. Ray is imported only where it runs."""

import logging
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Literal, NamedTuple

import pyarrow as pa

from shardwork.connectors.errors import SetupError
from shardwork.jobs.config.job import Job, build_backend
from shardwork.jobs.executors.base import Executor
from shardwork.jobs.executors.local.executor import LocalExecutor
from shardwork.jobs.executors.machine import has_visible_gpu, why_no_gpu
from shardwork.jobs.executors.ray.proxy import ray_in_a_child
from shardwork.jobs.monitoring.logs import Terminal

_log = logging.getLogger(__name__)


class Choice(NamedTuple):
    """An executor, and why a job gets it."""

    name: Literal["local", "ray"]
    reason: str


def choose_executor(job: Job) -> Choice:
    resources = job.resources
    if resources.executor == "local" and resources.gpus_per_worker:
        raise SetupError(
            "resources.executor: local runs on CPUs, and resources.gpus_per_worker asks for a GPU. "
            "Leave one of them unset."
        )
    if resources.executor != "auto":
        return Choice(resources.executor, "as resources.executor says")
    if _ray_is_running():
        return Choice("ray", "since Ray is running")
    if os.environ.get("RAY_ADDRESS"):
        return Choice("ray", "since RAY_ADDRESS is set")
    if resources.gpus_per_worker:
        return Choice("ray", "since the job asks for GPUs")
    backend = build_backend(job)
    may_use_gpu = resources.gpus_per_worker is None and backend.profile.may_use_gpu
    is_mac = sys.platform == "darwin" and backend.profile.expects_gpu
    if may_use_gpu and (is_mac or has_visible_gpu()):
        if reason := why_no_gpu(backend):
            return Choice("local", f"on this machine's CPUs, since {reason}")
        return Choice("ray", "since this machine has a GPU")
    return Choice("local", "on this machine's CPUs")


def start_executor(job: Job, terminal: Terminal) -> AbstractContextManager[Executor]:
    choice = choose_executor(job)
    _log.info("Executor: %s, %s.", *choice)
    if choice.name == "local":
        return nullcontext(LocalExecutor(terminal))
    if not _ray_is_running():
        return ray_in_a_child(terminal)
    from shardwork.jobs.executors.ray.connect import on_running_ray

    return on_running_ray(terminal)


def ray_dataset(units: Sequence[str], read: Callable[[str], pa.Table], schema: pa.Schema) -> Any:
    """The Ray Dataset of an output's parts."""
    from shardwork.jobs.executors.ray.datasets import dataset_of

    return dataset_of(units, read, schema)


def _ray_is_running() -> bool:
    """Whether the program has connected to Ray."""
    # Another thread may be in the middle of importing Ray.
    is_initialized = getattr(sys.modules.get("ray"), "is_initialized", None)
    return bool(is_initialized and is_initialized())
