"""What the backends share that hand a whole corpus to a cloud's batch service."""

import re
from abc import abstractmethod
from contextlib import suppress
from dataclasses import replace
from typing import Annotated, ClassVar, TypeVar

from pydantic import Field, field_validator

from shardwork.connectors.cloud_batch.service import BatchService, TransientError
from shardwork.inference.backends.base import BackendCheck, Profile, Runner, WorkerEnv
from shardwork.inference.backends.remote import RemoteBackend, RemoteSettings, Url
from shardwork.inference.settings import MayChange
from shardwork.inference.unit_size import UnitSize


class CloudBatchSettings(RemoteSettings):
    """The settings of any batch service."""

    SCHEME: ClassVar[str]

    staging: Annotated[str, MayChange] = Field(
        description="An `s3://` or `gs://` prefix for the service's files, outside the input and "
        "the output."
    )
    endpoint_url: Annotated[Url | None, MayChange] = Field(
        None, description="A private link or a test server."
    )

    @field_validator("staging")
    @classmethod
    def _in_its_cloud(cls, uri: str) -> str:
        if not re.fullmatch(rf"{cls.SCHEME}://[^/]+(/[^*?\[\n]*)?", uri):
            raise ValueError(f"write it as {cls.SCHEME}://bucket/prefix, with no wildcard")
        return uri.rstrip("/")

    def _refuse_lists(self) -> None:
        if self.request.encoding == "multipart" or self.request.list_field:
            raise ValueError(
                "backend.request: a batch service sends files as they are, or a line at a time, "
                "so there is no multipart and no list_field"
            )


C = TypeVar("C", bound=CloudBatchSettings)


class CloudBatchBackend(RemoteBackend[C]):
    """A backend whose workers only stage requests. The driver then has a cloud job answer them."""

    @property
    def profile(self) -> Profile:
        return replace(super().profile, staging=self.settings.staging)

    @property
    @abstractmethod
    def machines(self) -> int:
        """How many machines a cloud job gets."""

    @property
    def batch_size(self) -> int:
        """How many rows the service sends the model in one request."""
        return self.settings.request.batch_size or 1

    @property
    def stages_lines(self) -> bool:
        """Whether requests are staged as lines of files, and not as an object each."""
        return self.preprocessor(None).settings.encoding != "raw"

    @abstractmethod
    def service(self) -> BatchService: ...

    def line(self, key: str, body: bytes) -> bytes:
        """A request as a line of a staged file. Raises RowError if it cannot be one."""
        return body

    def content_type(self, types: set[str]) -> str:
        """The one content type of a cloud job whose requests have these."""
        if len(types) == 1:
            return next(iter(types))
        return self.settings.request.content_type or self.context.task.media.mixed_content_type

    def check(self, pin: str | None) -> BackendCheck:
        checked = super().check(pin)
        with suppress(TransientError):
            self.service().check()
        return checked

    def unit_size(self, workers: int, gpu: bool) -> UnitSize:
        # A unit's lines are one file, and the service shares work out by file.
        return UnitSize(16, 128 if self.context.has_media else 4096, 64 << 20, self.machines)

    def open(self, env: WorkerEnv) -> Runner:
        from shardwork.inference.backends.staging_runner import CollectedAnswers, StagingRunner

        if not env.staging_folder:
            return CollectedAnswers()
        encoder = self.preprocessor(None)
        return StagingRunner(encoder, self.line, self.context.stores, env.staging_folder)
