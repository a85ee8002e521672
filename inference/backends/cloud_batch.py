"""The `sagemaker-batch` and `vertex-batch` backends: from settings to a task and a service."""

from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from shardwork.connectors.cloud_batch.service import BatchService, TransientError
from shardwork.connectors.errors import SetupError, needs_extra
from shardwork.inference.backends.base import BackendCheck
from shardwork.inference.backends.cloud_batch_settings import (
    CloudBatchSettings,
    SageMakerBatchSettings,
    VertexBatchSettings,
)
from shardwork.inference.backends.endpoint import uploading
from shardwork.inference.endpoints.requests import RequestEncoder
from shardwork.inference.settings import MediaLimits, TaskName, has_media

if TYPE_CHECKING:
    from shardwork.connectors.cloud_batch.vertex_spec import Placement

# Hugging Face's containers take these for any format, and so does `serve`.
_MIXED = {"transcribe": "audio/x-audio", "detect": "image/x-image"}


@dataclass(frozen=True)
class CloudBatchBackend:
    settings: CloudBatchSettings
    task_name: TaskName
    media_field: str | None

    def check(self, commit: str | None) -> BackendCheck:
        columns = self.task(MediaLimits(), commit).reader.columns
        with suppress(TransientError):
            self.service().check()
        return BackendCheck(columns)

    def task(self, limits: MediaLimits, commit: str | None) -> RequestEncoder:
        return uploading(self.settings, self.task_name, self.media_field, limits)

    @property
    def batch_size(self) -> int:
        settings = self.settings
        if isinstance(settings, VertexBatchSettings):
            return settings.rows_in_a_request(has_media(self.task_name, self.media_field))
        return settings.request.batch_size or 1

    def content_type(self, types: set[str]) -> str:
        """A job has one, whatever its objects are."""
        if len(types) == 1:
            return next(iter(types))
        return self.settings.request.content_type or _MIXED.get(
            self.task_name, "application/octet-stream"
        )

    def service(self) -> BatchService:
        settings = self.settings
        if isinstance(settings, SageMakerBatchSettings):
            with needs_extra("sagemaker", "backend.type: sagemaker-batch"):
                from shardwork.connectors.cloud_batch.sagemaker import BatchTransform
            return BatchTransform(settings.region, settings.endpoint_url, _transform(settings))
        assert isinstance(settings, VertexBatchSettings)
        place = placement(settings)
        from shardwork.connectors.cloud_batch.vertex import BatchPrediction, PipelinePrediction

        service = PipelinePrediction if settings.via == "pipeline" else BatchPrediction
        return service(place, settings.endpoint_url)


def placement(settings: VertexBatchSettings) -> "Placement":
    with needs_extra("vertex-batch", "backend.type: vertex-batch"):
        from google.cloud.aiplatform_v1 import AcceleratorType

        from shardwork.connectors.cloud_batch.vertex_spec import Placement

    if (
        accelerator := settings.accelerator_type
    ) and accelerator not in AcceleratorType.__members__:
        known = ", ".join(list(AcceleratorType.__members__)[1:])
        raise SetupError(f"backend.accelerator_type must be one of {known}.")
    return Placement(
        settings.project,
        settings.location,
        settings.model,
        settings.machine_type,
        settings.replicas,
        accelerator,
        settings.accelerator_count if accelerator else 0,
        settings.service_account,
        dict(settings.request.params),
    )


def _transform(settings: SageMakerBatchSettings) -> dict[str, Any]:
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
    if settings.concurrency or settings.megabytes > settings.MOST_BYTES >> 20:
        request["MaxConcurrentTransforms"] = settings.concurrency or 1
    if settings.kms_key:
        request["TransformOutput"]["KmsKeyId"] = settings.kms_key
    return request
