"""The `sagemaker-batch` backend: SageMaker Batch Transform."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import (
    Field,
    PositiveInt,
    model_validator,
)

from shardwork.connectors.cloud_batch.service import BatchService
from shardwork.connectors.errors import needs_extra
from shardwork.inference.backends.base import (
    BackendContext,
)
from shardwork.inference.backends.cloud_batch import CloudBatchBackend, CloudBatchSettings
from shardwork.inference.endpoints.config import RequestSettings
from shardwork.inference.settings import MayChange

if TYPE_CHECKING:
    from shardwork.inference.tasks.base import Task

_MAX_MEGABYTES_IN_FLIGHT = 100
# PyPI's torch is built for CUDA 13, which needs driver 580. These instances default to older ones.
_CUDA_13_AMI = "al2-ami-sagemaker-batch-gpu-580"
_CUDA_13_INSTANCES = ("ml.g4dn.", "ml.g5.", "ml.g6.", "ml.g6e.")


class SageMakerBatchSettings(CloudBatchSettings):
    """SageMaker Batch Transform."""

    MAX_BYTES = 6 << 20
    SCHEME = "s3"

    type: Literal["sagemaker-batch"] = "sagemaker-batch"
    model: str = Field(
        pattern=r"^[a-zA-Z0-9][a-zA-Z0-9-]{0,62}$",
        description="An existing SageMaker model, not an endpoint.",
    )
    region: str | None = Field(None, description="Default: from the AWS settings.")
    instance_type: Annotated[str, MayChange] = Field(
        "ml.m5.xlarge", description="Such as ml.g5.xlarge."
    )
    instance_count: Annotated[int, MayChange] = Field(
        1, ge=1, le=100, description="Maximum instances, up to 100. Work is distributed by object."
    )
    ami_version: Annotated[str | None, MayChange] = Field(
        None,
        pattern=r"^[a-zA-Z0-9]+(-[a-zA-Z0-9]+)*$",
        description="The machine image, and so the NVIDIA driver. `default` lets SageMaker choose. "
        f"Default: {_CUDA_13_AMI} on g4dn, g5, g6 and g6e.",
    )
    concurrency: Annotated[PositiveInt | None, MayChange] = Field(
        None,
        description="Concurrent requests per instance. Times `request.max_bytes`, at most 100 MB. "
        "Default: the container's choice.",
    )
    timeout: Annotated[int, MayChange] = Field(
        600, ge=1, le=3600, description="Seconds that one request may take, up to 3600."
    )
    kms_key: Annotated[str | None, MayChange] = Field(
        None, description="Encrypts what the service writes."
    )

    @model_validator(mode="after")
    def _payloads_fit(self) -> Self:
        if self.megabytes * (self.concurrency or 1) > _MAX_MEGABYTES_IN_FLIGHT:
            raise ValueError("request.max_bytes times concurrency can be at most 100 MB")
        return self

    @property
    def megabytes(self) -> int:
        return math.ceil((self.request.max_bytes or self.MAX_BYTES) / (1 << 20))

    def _with_service_defaults(self, task: Task, has_media: bool) -> RequestSettings:
        self._refuse_lists()
        request = self.request
        if (request.batch_size or 1) == 1 or request.content_type or request.encoding == "raw":
            return request
        return request.model_copy(update={"content_type": "application/jsonlines"})

    def build(self, context: BackendContext) -> SageMakerBatchBackend:
        return SageMakerBatchBackend(self, context)


class SageMakerBatchBackend(CloudBatchBackend[SageMakerBatchSettings]):
    """Runs transform jobs through boto3."""

    @property
    def machines(self) -> int:
        return self.settings.instance_count

    def service(self) -> BatchService:
        with needs_extra("sagemaker", "backend.type: sagemaker-batch"):
            from shardwork.connectors.cloud_batch.sagemaker import BatchTransform
        settings = self.settings
        return BatchTransform(settings.region, settings.endpoint_url, _job_arguments(settings))


def _job_arguments(settings: SageMakerBatchSettings) -> dict[str, Any]:
    """The arguments of CreateTransformJob that all of a run's jobs share."""
    request: dict[str, Any] = {
        "ModelName": settings.model,
        "MaxPayloadInMB": settings.megabytes,
        "ModelClientConfig": {"InvocationsTimeoutInSeconds": settings.timeout},
        "TransformOutput": {"Accept": settings.request.accept},
        "TransformResources": {
            "InstanceType": settings.instance_type,
            "InstanceCount": settings.instance_count,
        },
    }
    # Left unset, the container chooses, and its choice is made for payloads of the usual size.
    if settings.concurrency or settings.megabytes > settings.MAX_BYTES >> 20:
        request["MaxConcurrentTransforms"] = settings.concurrency or 1
    fits_cuda_13 = settings.instance_type.startswith(_CUDA_13_INSTANCES)
    ami = settings.ami_version or (_CUDA_13_AMI if fits_cuda_13 else "default")
    if ami != "default":
        request["TransformResources"]["TransformAmiVersion"] = ami
    if settings.kms_key:
        request["TransformOutput"]["KmsKeyId"] = settings.kms_key
    return request
