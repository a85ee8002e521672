"""What a job needs of every node: its packages, and the same local files that the driver sees."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

from shardwork.connectors import uris
from shardwork.connectors.errors import SetupError, StoreError
from shardwork.connectors.formats.base import Split
from shardwork.connectors.stores.client import Stores, require_driver
from shardwork.connectors.stores.driver import Entry
from shardwork.jobs.config.job import Job, build_backend, build_steps
from shardwork.jobs.worker.media_rows import media_uris


@dataclass(frozen=True)
class NodeRequirements:
    """What the driver sends to another node, to be checked there."""

    job: Job
    stores: Stores
    folder: str
    schemes: frozenset[str]
    local_files: dict[str, list[Entry]]
    """By setting, some files on the driver's own file system."""

    @classmethod
    def of(cls, job: Job, stores: Stores, claim: str, sample: Sequence[Split]) -> Self:
        """A job's requirements. `claim` is an object in the output, and `sample` some input."""
        places = {"output": [claim], "input": [split.uri for split in sample]}
        if job.input.media:
            places["input.media"] = [
                uri for split in sample for uri in media_uris(stores, job, split)
            ]
        for name, path in job.paths.items():
            places[name] = [_a_file_at(path)]
        local_files = {}
        for setting, some in places.items():
            found = [_stat(uri) for uri in some if uri.startswith(uris.LOCAL)]
            if files := list(filter(None, found)):
                local_files[setting] = files
        schemes = frozenset(uris.scheme(uri) for some in places.values() for uri in some)
        return cls(job, stores, os.getcwd(), schemes, local_files)

    def check_files(self) -> None:
        for setting, files in self.local_files.items():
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
        build_backend(self.job, self.stores, self.folder).require_packages()
        build_steps(self.job, self.stores, self.folder).check()


def _a_file_at(path: str) -> str:
    """A file inside a local folder. Any other path is returned as it is."""
    if path.startswith(uris.LOCAL):
        with suppress(StoreError):
            for file in Stores().with_attempts(1).list(path + "/"):
                if "/." not in file.uri.removeprefix(path):
                    return file.uri
    return path


def _stat(uri: str) -> Entry | None:
    try:
        return Stores().with_attempts(1).stat(uri)
    except StoreError:
        return None
