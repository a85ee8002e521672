"""The `sagemaker`, `vertex`, `openai` and `http` backends: from settings to a task and a client."""

from dataclasses import dataclass
from typing import Any

from shardwork.connectors import secrets, uris
from shardwork.connectors.endpoints.calls import Client
from shardwork.connectors.errors import RowError, SetupError, needs_extra
from shardwork.inference.backends.base import BackendCheck
from shardwork.inference.backends.remote import (
    EndpointSettings,
    HttpSettings,
    OpenAISettings,
    RemoteSettings,
    SageMakerSettings,
    VertexSettings,
)
from shardwork.inference.endpoints.requests import RequestEncoder
from shardwork.inference.endpoints.responses import ResponseReader
from shardwork.inference.endpoints.serialize import Blob, BodySerializer
from shardwork.inference.settings import MediaLimits, TaskName

_OPENAI_FORMATS = frozenset({"flac", "m4a", "mp3", "ogg", "wav", "webm"})
_DEDICATED_BYTES = 10_000_000


def uploading(
    settings: RemoteSettings, task: TaskName, media_field: str | None, limits: MediaLimits
) -> RequestEncoder:
    request = settings.wire(task, media_field)
    field = {"transcribe": "audio", "detect": "image", "predict": media_field}[task]
    # A form has its own default, and {"b64": ...} can be a whole instance.
    bare = request.encoding == "multipart" or (request.binary == "b64" and task != "predict")
    parts = (
        BodySerializer(request, None if bare else field),
        ResponseReader(settings, request, task),
        limits,
    )
    if task == "predict":
        return RequestEncoder(*parts)
    try:
        parts[0].room({"language": "en"}, Blob(b"", "", ""), 0)
    except RowError as error:
        place = "b64" if bare and not request.field else request.field or field
        raise SetupError(f"backend.{error} The media is under {place!r}.") from None
    if task == "detect":
        from shardwork.inference.endpoints.images import ImageRequestEncoder

        return ImageRequestEncoder(*parts)
    from shardwork.inference.endpoints.audio import AudioRequestEncoder

    return AudioRequestEncoder(
        *parts, _OPENAI_FORMATS if isinstance(settings, OpenAISettings) else None
    )


@dataclass(frozen=True)
class EndpointBackend:
    settings: EndpointSettings
    task_name: TaskName
    media_field: str | None

    def check(self, commit: str | None) -> BackendCheck:
        """Makes no call that is paid for."""
        settings, columns = self.settings, self.task(MediaLimits(), commit).reader.columns
        if isinstance(settings, SageMakerSettings):
            with needs_extra("sagemaker", "backend.type: sagemaker"):
                from shardwork.connectors.endpoints.sagemaker import Target
            Target(settings.region, settings.endpoint_url, {}).connect()
        if not isinstance(settings, VertexSettings):
            return BackendCheck(columns)
        with needs_extra("vertex", "backend.type: vertex"):
            from shardwork.connectors.endpoints.vertex import dedicated_host
        url = _vertex_url(settings)
        host = dedicated_host(url)
        if not (host or uris.split(url)[0].endswith(".prediction.vertexai.goog")):
            return BackendCheck(columns)
        most = {"max_bytes": settings.request.max_bytes or _DEDICATED_BYTES}
        found: dict[str, Any] = {"request": settings.request.model_copy(update=most)}
        # A private link is kept to. A server without TLS stands in for the shared host.
        if host and not (settings.endpoint_url or "").startswith("https:"):
            found["endpoint_url"] = f"{uris.scheme(url)}://{host}"
        return BackendCheck(columns, settings=settings.model_copy(update=found))

    def task(self, limits: MediaLimits, commit: str | None) -> RequestEncoder:
        return uploading(self.settings, self.task_name, self.media_field, limits)

    def connect(self, timeout: float) -> Client:
        """On the event loop that will make the calls."""
        settings = self.settings
        hidden, most = list(secrets.find(settings.model_dump())), settings.max_response_bytes
        headers = {"accept": settings.request.accept}
        if isinstance(settings, HttpSettings):
            from shardwork.connectors.endpoints.http import HttpClient

            return HttpClient(settings.address, headers | settings.all_headers, most, hidden)
        if isinstance(settings, VertexSettings):
            from shardwork.connectors.endpoints.vertex import VertexClient

            return VertexClient(_vertex_url(settings, f":{settings.verb}"), headers, most, hidden)
        assert isinstance(settings, SageMakerSettings)
        from shardwork.connectors.endpoints.sagemaker import SageMakerClient, Target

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
        target = Target(settings.region, settings.endpoint_url, given)
        return SageMakerClient(target, timeout, most, hidden)


def _vertex_url(settings: VertexSettings, verb: str = "") -> str:
    base = settings.endpoint_url or f"https://{settings.location}-aiplatform.googleapis.com"
    base, mark, query = base.partition("?")
    name = (
        f"projects/{settings.project}/locations/{settings.location}/endpoints/{settings.endpoint}"
    )
    return f"{base.rstrip('/').removesuffix('/v1')}/v1/{name}{verb}{mark}{query}"
