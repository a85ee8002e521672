"""An import path that released SageMaker handlers use. New code uses `deploy.serve`."""

from shardwork.jobs.deploy.serve import load_service

__all__ = ["load_service"]
