"""The `vertex-batch` backend: Vertex AI batch prediction, as a job or as a pipeline."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import Field, PositiveInt, model_validator

from shardwork.connectors.cloud_batch.service import KEY, BatchService
from shardwork.connectors.errors import RowError, SetupError, needs_extra
from shardwork.inference.backends.base import BackendContext
from shardwork.inference.backends.cloud_batch import CloudBatchBackend, CloudBatchSettings
from shardwork.inference.backends.remote import Name
from shardwork.inference.backends.vertex import with_resource_name
from shardwork.inference.endpoints.config import RequestSettings
from shardwork.inference.settings import MayChange

if TYPE_CHECKING:
    from shardwork.connectors.cloud_batch.vertex_spec import VertexPlacement
    from shardwork.inference.tasks.base import Task


class VertexBatchSettings(CloudBatchSettings):
    """Vertex AI batch prediction."""

    MAX_BYTES = 5_000_000
    SCHEME = "gs"

    type: Literal["vertex-batch"] = "vertex-batch"
    project: Name = Field(
        description="The project's id or number. A full resource name in `model` supplies it."
    )
    location: str = Field(
        pattern=r"^[a-z0-9-]+$",
        description="Such as us-central1. A full resource name in `model` supplies it.",
    )
    model: str = Field(
        pattern=r"^[\w-]+(@[\w-]+)?$",
        description="The model's id, optionally with `@version`, or its full resource name.",
    )
    machine_type: Annotated[str, MayChange] = Field(
        "n1-standard-4", pattern=r"^[a-z0-9-]+$", description="The machine type of each replica."
    )
    replicas: Annotated[PositiveInt, MayChange] = Field(
        1, description="Machines. The service does not scale them."
    )
    accelerator_type: Annotated[str | None, MayChange] = Field(
        None, pattern=r"^\w+$", description="Such as NVIDIA_L4."
    )
    accelerator_count: Annotated[PositiveInt, MayChange] = Field(
        1, description="Per replica, with `accelerator_type`."
    )
    service_account: Annotated[str | None, MayChange] = Field(
        None, pattern=r"^[\w.@:-]+$", description="What the container, and a pipeline, run as."
    )
    via: Literal["job", "pipeline"] = Field("job", description="How the prediction is submitted.")

    @model_validator(mode="before")
    @classmethod
    def _resource_name(cls, given: Any) -> Any:
        return with_resource_name(given, "model")

    def _with_service_defaults(self, task: Task, has_media: bool) -> RequestSettings:
        """The service makes the list and adds the parameters, so a row is only its instance."""
        self._refuse_lists()
        if self.request.content_type:
            raise ValueError("backend.request.content_type: Vertex sends the model JSON itself")
        return self.request.model_copy(update={"params": {}, "batch_size": 1})

    def build(self, context: BackendContext) -> VertexBatchBackend:
        return VertexBatchBackend(self, context)


class VertexBatchBackend(CloudBatchBackend[VertexBatchSettings]):
    """Runs batch prediction jobs through Vertex AI's SDK."""

    @property
    def machines(self) -> int:
        return self.settings.replicas

    @property
    def batch_size(self) -> int:
        return self.settings.request.batch_size or (4 if self.context.has_media else 64)

    def service(self) -> BatchService:
        placement = self.placement()
        from shardwork.connectors.cloud_batch.vertex import BatchPrediction, PipelinePrediction

        service = PipelinePrediction if self.settings.via == "pipeline" else BatchPrediction
        return service(placement, self.settings.endpoint_url)

    def line(self, key: str, body: bytes) -> bytes:
        """The instance with its key, since Vertex returns predictions in any order."""
        if not body.startswith(b"{"):
            message = "Vertex needs an object to carry the row's key. Let request.body give one."
            raise RowError("invalid_record", message)
        comma = b"" if body == b"{}" else b","
        # The key comes last, so that it wins over a field of the same name.
        return b'%s%s"%s":"%s"}' % (body[:-1], comma, KEY.encode(), key.encode())

    def placement(self) -> VertexPlacement:
        with needs_extra("vertex-batch", "backend.type: vertex-batch"):
            from google.cloud.aiplatform_v1 import AcceleratorType

            from shardwork.connectors.cloud_batch.vertex_spec import VertexPlacement

        settings = self.settings
        accelerator = settings.accelerator_type
        if accelerator and accelerator not in AcceleratorType.__members__:
            known = ", ".join(list(AcceleratorType.__members__)[1:])
            raise SetupError(f"backend.accelerator_type must be one of {known}.")
        return VertexPlacement(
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
