"""The `sagemaker` backend: a SageMaker real-time or serverless endpoint."""

from contextlib import suppress
from typing import Annotated, Literal

from pydantic import Field

from shardwork.connectors.endpoints.calls import CallError, EndpointClient
from shardwork.connectors.errors import needs_extra
from shardwork.inference.backends.base import BackendCheck, BackendContext
from shardwork.inference.backends.endpoint import EndpointBackend, EndpointSettings
from shardwork.inference.backends.remote import Name, Url
from shardwork.inference.endpoints.config import HeaderText
from shardwork.inference.settings import MayChange


class SageMakerSettings(EndpointSettings):
    """A SageMaker endpoint."""

    MAX_BYTES = 6 << 20

    type: Literal["sagemaker"] = "sagemaker"
    endpoint: Name = Field(description="The endpoint's name.")
    region: str | None = Field(None, description="Default: from the AWS settings.")
    endpoint_url: Annotated[Url | None, MayChange] = Field(
        None, description="A private link or a test server. `AWS_ENDPOINT_URL` also applies."
    )
    variant: Name | None = Field(
        None, description="One production variant, whatever the traffic weights."
    )
    target_model: HeaderText | None = Field(
        None, description="The model, on a multi-model endpoint."
    )
    inference_component: Name | None = Field(
        None, description="Required where the endpoint hosts components."
    )
    container: Name | None = Field(
        None, description="The container, on a multi-container endpoint."
    )
    custom_attributes: HeaderText | None = Field(
        None, max_length=1024, description="Passed on to the container."
    )

    def build(self, context: BackendContext) -> "SageMakerBackend":
        return SageMakerBackend(self, context)


class SageMakerBackend(EndpointBackend[SageMakerSettings]):
    """Calls InvokeEndpoint through boto3."""

    def require_packages(self) -> None:
        with needs_extra("sagemaker", "backend.type: sagemaker"):
            import shardwork.connectors.endpoints.sagemaker  # noqa: F401

    def check(self, pin: str | None) -> BackendCheck:
        checked = super().check(pin)
        self.require_packages()
        from shardwork.connectors.endpoints.sagemaker import SageMakerTarget

        # The workers wait for a failing server of credentials.
        with suppress(CallError):
            SageMakerTarget(self.settings.region, self.settings.endpoint_url, {}).connect()
        return checked

    def connect(self, timeout: float, hidden: list[str]) -> EndpointClient:
        from shardwork.connectors.endpoints.sagemaker import SageMakerClient, SageMakerTarget

        settings = self.settings
        arguments = {
            "EndpointName": settings.endpoint,
            "Accept": settings.request.accept,
            "TargetVariant": settings.variant,
            "TargetModel": settings.target_model,
            "InferenceComponentName": settings.inference_component,
            "TargetContainerHostname": settings.container,
            "CustomAttributes": settings.custom_attributes,
        }
        given = {name: value for name, value in arguments.items() if value}
        target = SageMakerTarget(settings.region, settings.endpoint_url, given)
        return SageMakerClient(target, timeout, settings.max_response_bytes, hidden)
