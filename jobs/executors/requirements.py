"""What a job needs of every node: its packages, and the same local files that the driver sees."""

import importlib
import os
from collections.abc import Sequence
from dataclasses import dataclass

from shardwork.connectors import uris
from shardwork.connectors.errors import SetupError, StoreError, needs_extra
from shardwork.connectors.formats.base import Split
from shardwork.connectors.stores.client import Stores, require_driver
from shardwork.connectors.stores.driver import Entry
from shardwork.inference.cleaning import Cleaner
from shardwork.inference.user_code import imported
from shardwork.jobs.config.job import Job
from shardwork.jobs.worker.backends import backend_for
from shardwork.jobs.worker.read import media_uris

# Where Ray unpacks the working directory of a job.
_RAY_JOB_FOLDER = "/runtime_resources/working_dir_files/"


@dataclass(frozen=True)
class NodeRequirements:
    job: Job
    stores: Stores
    folder: str
    schemes: frozenset[str]
    local: dict[str, list[Entry]]
    """By setting, some files on the driver's own file system."""

    @classmethod
    def of(
        cls, job: Job, stores: Stores, claim: str, sample: Sequence[Split]
    ) -> "NodeRequirements":
        """`claim` is an object in the output, and `sample` some of the input."""
        places = {"output": [claim], "input": [split.uri for split in sample]}
        if job.input.media:
            places["input.media"] = [
                uri for split in sample for uri in media_uris(stores, job, split)
            ]
        if job.backend.type == "torch" and "://" in job.backend.model:
            places["backend.model"] = [f"{job.backend.model}/config.json"]
        local = {
            setting: [file for uri in some if uri.startswith(uris.LOCAL) if (file := _stat(uri))]
            for setting, some in places.items()
        }
        schemes = frozenset(uris.scheme(uri) for some in places.values() for uri in some)
        return cls(job, stores, os.getcwd(), schemes, {key: on for key, on in local.items() if on})

    def check_files(self) -> None:
        for setting, files in self.local.items():
            if not any(_stat(file.uri) == file for file in files):
                place = self.job.output if setting == "output" else files[0].uri
                raise SetupError(
                    f"{setting}: {uris.display(place)} is on the driver's own disk, and this node "
                    "does not see it. Use a bucket, or a file system that every node mounts at "
                    "the same path."
                )

    def check_packages(self) -> None:
        for scheme in self.schemes:
            require_driver(scheme)
        backend = self.job.backend
        backend_for(self.job, self.stores, self.folder)
        if backend.type == "python":
            imported("backend.class", backend.class_, self.folder)
        elif backend.type in ("sagemaker", "vertex"):
            with needs_extra(backend.type, f"backend.type: {backend.type}"):
                importlib.import_module(f"shardwork.connectors.endpoints.{backend.type}")
        Cleaner(self.job.clean, self.folder)


def refuse_temporary(output: str) -> None:
    path = output.removeprefix(uris.LOCAL)
    if uris.scheme(output) == "file" and _RAY_JOB_FOLDER in os.path.realpath(path) + "/":
        raise SetupError(
            f"output: {path} is inside the Ray job's temporary working folder, which Ray deletes. "
            "Use a bucket, or an absolute path that every node mounts."
        )


def _stat(uri: str) -> Entry | None:
    try:
        return Stores().with_attempts(1).stat(uri)
    except StoreError:
        return None
