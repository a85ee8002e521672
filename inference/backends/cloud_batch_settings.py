"""The settings of the batch services, with the names and limits that they would refuse."""

import math
import re
from typing import Any, ClassVar, Literal, Self

from pydantic import Field, PositiveInt, field_validator, model_validator

from shardwork.inference.backends.remote import Name, RemoteSettings, Url, with_resource_name
from shardwork.inference.endpoints.config import RequestSettings
from shardwork.inference.settings import TaskName

_MOST_MEGABYTES_IN_FLIGHT = 100


class CloudBatchSettings(RemoteSettings):
    SCHEME: ClassVar[str]

    staging: str = Field(description="A bucket prefix for the service's input and output.")
    endpoint_url: Url | None = Field(None, description="A private link or a test server.")

    @field_validator("staging")
    @classmethod
    def _in_its_cloud(cls, uri: str) -> str:
        if not re.fullmatch(rf"{cls.SCHEME}://[^/]+(/[^*?\[\n]*)?", uri):
            raise ValueError(f"write it as {cls.SCHEME}://bucket/prefix, with no wildcard")
        return uri.rstrip("/")

    @property
    def machines(self) -> int:
        raise NotImplementedError

    def _refuse_lists(self) -> None:
        if self.request.encoding == "multipart" or self.request.list_field:
            raise ValueError(
                "backend.request: a batch service sends files as they are, or a line at a time, "
                "so there is no multipart and no list_field"
            )


class SageMakerBatchSettings(CloudBatchSettings):
    MOST_BYTES = 6 << 20
    SCHEME = "s3"

    type: Literal["sagemaker-batch"] = "sagemaker-batch"
    model: str = Field(
        pattern=r"^[a-zA-Z0-9][a-zA-Z0-9-]{0,62}$", description="An existing SageMaker model."
    )
    region: str | None = Field(None, description="From the AWS settings if unset.")
    instance_type: str = Field("ml.m5.xlarge", description="Such as ml.g5.xlarge.")
    instance_count: int = Field(1, ge=1, le=100, description="The most instances.")
    concurrency: PositiveInt | None = Field(None, description="Requests at once on an instance.")
    timeout: int = Field(600, ge=1, le=3600, description="Seconds that one request may take.")
    kms_key: str | None = Field(None, description="Encrypts what the service writes.")

    @model_validator(mode="after")
    def _payloads_fit(self) -> Self:
        if self.megabytes * (self.concurrency or 1) > _MOST_MEGABYTES_IN_FLIGHT:
            raise ValueError("request.max_bytes times concurrency can be at most 100 MB")
        return self

    @property
    def machines(self) -> int:
        return self.instance_count

    @property
    def megabytes(self) -> int:
        return math.ceil((self.request.max_bytes or self.MOST_BYTES) / (1 << 20))

    def _adapted(self, task: TaskName, has_media: bool) -> RequestSettings:
        self._refuse_lists()
        request = self.request
        if (request.batch_size or 1) == 1 or request.content_type or request.encoding == "raw":
            return request
        return request.model_copy(update={"content_type": "application/jsonlines"})


class VertexBatchSettings(CloudBatchSettings):
    MOST_BYTES = 5_000_000
    SCHEME = "gs"

    type: Literal["vertex-batch"] = "vertex-batch"
    project: Name = Field(description="The project's id or number.")
    location: str = Field(pattern=r"^[a-z0-9-]+$", description="Such as us-central1.")
    model: str = Field(
        pattern=r"^[\w-]+(@[\w-]+)?$", description="The model's id, or its full resource name."
    )
    machine_type: str = Field(
        "n1-standard-4", pattern=r"^[a-z0-9-]+$", description="For a replica."
    )
    replicas: PositiveInt = Field(1, description="Machines. The service does not scale them.")
    accelerator_type: str | None = Field(None, pattern=r"^\w+$", description="Such as NVIDIA_L4.")
    accelerator_count: PositiveInt = Field(1, description="For each replica, with a type.")
    service_account: str | None = Field(
        None, pattern=r"^[\w.@:-]+$", description="What the container, and a pipeline, run as."
    )
    via: Literal["job", "pipeline"] = Field("job", description="How the prediction is submitted.")

    @model_validator(mode="before")
    @classmethod
    def _resource_name(cls, given: Any) -> Any:
        return with_resource_name(given, "model")

    @property
    def machines(self) -> int:
        return self.replicas

    def rows_in_a_request(self, has_media: bool) -> int:
        return self.request.batch_size or (4 if has_media else 64)

    def _adapted(self, task: TaskName, has_media: bool) -> RequestSettings:
        """The service makes the list and adds the parameters, so a row is only its instance."""
        self._refuse_lists()
        if self.request.content_type:
            raise ValueError("backend.request.content_type: Vertex sends the model JSON itself")
        return self.request.model_copy(update={"params": {}, "batch_size": 1})
