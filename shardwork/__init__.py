"""Batch inference on Ray Data that writes every input row exactly once."""

import importlib
import os
from typing import TYPE_CHECKING

from shardwork.version import __version__ as __version__

# In a checkout, jobs/, inference/ and connectors/ lie beside this folder. A wheel has them inside.
if not os.path.isdir(os.path.join(__path__[0], "jobs")):
    __path__.append(os.path.dirname(__path__[0]))

if TYPE_CHECKING:
    from shardwork.jobs.api import plan, retry, run
    from shardwork.jobs.commands.results import Output
    from shardwork.jobs.config.job import Job
    from shardwork.jobs.errors import JobError, ShardworkError, Stopped, TooManyFailures
    from shardwork.jobs.summary import Summary

__all__ = [
    "Job",
    "JobError",
    "Output",
    "ShardworkError",
    "Stopped",
    "Summary",
    "TooManyFailures",
    "plan",
    "retry",
    "run",
]

_MODULES = {
    "run": "api",
    "plan": "api",
    "retry": "api",
    "Job": "config.job",
    "Output": "commands.results",
    "Summary": "summary",
}


def __getattr__(name: str) -> object:
    """Imports on first use, so that the model code runs where only torch is installed."""
    if name not in __all__:
        raise AttributeError(f"module 'shardwork' has no attribute {name!r}")
    module = _MODULES.get(name, "errors")
    return getattr(importlib.import_module(f"shardwork.jobs.{module}"), name)
