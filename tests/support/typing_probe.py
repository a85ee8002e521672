"""Proves that mypy sees across the three packages. `make lint` runs it in the tree of links.

If an import between them did not resolve, its names would be Any and these mistakes would pass.
"""

import sys

from mypy import api

PLANTED = """
from shardwork.inference.backends.torch import TorchBackend
from shardwork.jobs.messages import RunContext

def mistakes(context: RunContext, backend: TorchBackend) -> None:
    context.backend.check(1)  # jobs -> inference
    context.output.stores.read(2)  # jobs -> connectors
    backend.context.stores.read(3)  # inference -> connectors
"""

options = ["--config-file", "../pyproject.toml", "--cache-dir", "../.mypy_cache"]
report, errors, _ = api.run([*options, "-c", PLANTED])
if report.count("[arg-type]") != 3:
    sys.exit(f"mypy missed a planted mistake:\n{report}{errors}")
print("mypy caught all 3 planted mistakes.")
