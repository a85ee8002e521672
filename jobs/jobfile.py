"""An import path that released SageMaker handlers use. New code uses `config.load`."""

from shardwork.jobs.config.load import read_job

__all__ = ["read_job"]
