"""The `vertex` backend: a Vertex AI online prediction endpoint."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import Field, model_validator

from shardwork.connectors import uris
from shardwork.connectors.endpoints.calls import EndpointClient
from shardwork.connectors.errors import needs_extra
from shardwork.inference.backends.base import (
    BackendCheck,
    BackendContext,
)
from shardwork.inference.backends.endpoint import EndpointBackend, EndpointSettings
from shardwork.inference.backends.remote import Name, Url
from shardwork.inference.endpoints.config import RequestSettings
from shardwork.inference.settings import MayChange

if TYPE_CHECKING:
    from shardwork.inference.tasks.base import Task

_DEDICATED_MAX_BYTES = 10_000_000


def with_resource_name(given: Any, key: str) -> Any:
    """Vertex settings, with a full name under `key` taken apart."""
    pattern = rf"projects/(?P<project>[^/]+)/locations/(?P<location>[^/]+)/{key}s/(?P<{key}>[^/]+)"
    if not (isinstance(given, dict) and (name := re.fullmatch(pattern, str(given.get(key))))):
        return given
    # A project has both an id and a number, so only the location can be compared.
    if given.get("location", name["location"]) != name["location"]:
        raise ValueError(f"location is {given['location']}, but the {key} is in {name['location']}")
    return {**given, **name.groupdict()}


class VertexSettings(EndpointSettings):
    """A Vertex AI endpoint."""

    MAX_BYTES = 1_500_000

    type: Literal["vertex"] = "vertex"
    project: Name = Field(
        description="The project's id or number. A full resource name in `endpoint` supplies it."
    )
    location: str = Field(
        pattern=r"^[a-z0-9-]+$",
        description="Such as us-central1. A full resource name in `endpoint` supplies it.",
    )
    endpoint: Name = Field(
        description="The endpoint's id, or `projects/.../locations/.../endpoints/...`."
    )
    endpoint_url: Annotated[Url | None, MayChange] = Field(
        None,
        description="A private link, also for a dedicated endpoint, or a test server. An "
        "`http://` server needs no credentials.",
    )
    method: Literal["predict", "rawPredict"] | None = Field(
        None,
        description="Default: `predict`, unless `request.encoding` is `raw` or `multipart`, "
        "or the task is `generate` or `embed`.",
    )

    @model_validator(mode="before")
    @classmethod
    def _resource_name(cls, given: Any) -> Any:
        return with_resource_name(given, "endpoint")

    def verb(self, task: Task) -> str:
        has_instances = self.request.encoding in (None, "json") and not task.api
        return self.method or ("predict" if has_instances else "rawPredict")

    def check_task(self, task: Task, media_field: str | None) -> None:
        if task.api and self.method == "predict":
            raise ValueError(f"backend.method: task: {task.name} needs rawPredict")
        super().check_task(task, media_field)

    def _with_service_defaults(self, task: Task, has_media: bool) -> RequestSettings:
        is_predict = self.verb(task) == "predict"
        return _as_instances(self.request, has_media) if is_predict else self.request

    def build(self, context: BackendContext) -> VertexBackend:
        return VertexBackend(self, context)


class VertexBackend(EndpointBackend[VertexSettings]):
    """Calls `predict` or `rawPredict` over REST."""

    def require_packages(self) -> None:
        with needs_extra("vertex", "backend.type: vertex"):
            import shardwork.connectors.endpoints.vertex  # noqa: F401

    def check(self, pin: str | None) -> BackendCheck:
        """Check the endpoint, and find out if it is dedicated, with its own host and limit."""
        checked = super().check(pin)
        self.require_packages()
        from shardwork.connectors.endpoints.vertex import dedicated_host

        settings = self.settings
        url = _url(settings)
        host = dedicated_host(url)
        if not (host or uris.split(url)[0].endswith(".prediction.vertexai.goog")):
            return checked
        max_bytes = settings.request.max_bytes or _DEDICATED_MAX_BYTES
        update: dict[str, Any] = {
            "request": settings.request.model_copy(update={"max_bytes": max_bytes})
        }
        # A private link is kept to. A server without TLS stands in for the shared host.
        if host and not (settings.endpoint_url or "").startswith("https:"):
            update["endpoint_url"] = f"{uris.scheme(url)}://{host}"
        return replace(checked, settings=settings.model_copy(update=update))

    def connect(self, timeout: float, hidden: list[str]) -> EndpointClient:
        from shardwork.connectors.endpoints.vertex import VertexClient

        settings = self.settings
        url = _url(settings, f":{settings.verb(self.context.task)}")
        headers = {"accept": settings.request.accept}
        return VertexClient(url, headers, settings.max_response_bytes, hidden)


def _as_instances(request: RequestSettings, has_media: bool) -> RequestSettings:
    """The request in the form of Vertex's `predict`."""
    if request.encoding not in (None, "json") or request.list_field or request.content_type:
        raise ValueError(
            "Vertex's `predict` takes JSON with a list of instances. For another "
            "request.encoding, .list_field or .content_type, set backend.method: rawPredict"
        )
    bare = has_media and not request.field
    form = {
        "encoding": "json",
        "list_field": "instances",
        "params": {"parameters": request.params} if request.params else {},
        "binary": request.binary or ("b64" if bare else None),
    }
    return request.model_copy(update=form)


def _url(settings: VertexSettings, verb: str = "") -> str:
    base = settings.endpoint_url or f"https://{settings.location}-aiplatform.googleapis.com"
    base, mark, query = base.partition("?")
    name = (
        f"projects/{settings.project}/locations/{settings.location}/endpoints/{settings.endpoint}"
    )
    return f"{base.rstrip('/').removesuffix('/v1')}/v1/{name}{verb}{mark}{query}"
