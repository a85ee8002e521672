"""Finds a job's backend. Each is imported only when it is used."""

from shardwork.connectors.stores.client import Stores
from shardwork.inference.backends.base import Backend
from shardwork.inference.backends.cloud_batch_settings import CloudBatchSettings
from shardwork.inference.settings import PrepareSettings, PythonSettings, TorchSettings
from shardwork.jobs.config.job import Job


def backend_for(job: Job, stores: Stores, folder: str) -> Backend:
    """`folder` is the driver's current directory."""
    settings = job.backend
    if isinstance(settings, TorchSettings):
        from shardwork.inference.backends.torch import TorchBackend

        return TorchBackend(settings, job.task, stores)
    if isinstance(settings, PythonSettings):
        from shardwork.inference.backends.python import PythonBackend

        return PythonBackend(settings, job.task, folder)
    if isinstance(settings, PrepareSettings):
        from shardwork.inference.backends.prepare import PackingBackend

        return PackingBackend(job.task)
    if isinstance(settings, CloudBatchSettings):
        from shardwork.inference.backends.cloud_batch import CloudBatchBackend

        return CloudBatchBackend(settings, job.task, job.input.media)
    from shardwork.inference.backends.endpoint import EndpointBackend

    return EndpointBackend(settings, job.task, job.input.media)
