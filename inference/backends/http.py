"""The `http` backend: any endpoint that takes a POST."""

import re
from typing import TYPE_CHECKING, Annotated, Literal, Self
from urllib.parse import urlsplit

from pydantic import Field, field_validator, model_validator

from shardwork.connectors.endpoints.calls import EndpointClient
from shardwork.inference.backends.base import BackendContext
from shardwork.inference.backends.endpoint import EndpointBackend, EndpointSettings
from shardwork.inference.backends.remote import Url
from shardwork.inference.endpoints.config import HeaderText
from shardwork.inference.settings import MayChange

if TYPE_CHECKING:
    from shardwork.inference.tasks.base import Task


class HttpSettings(EndpointSettings):
    """Any HTTP endpoint."""

    MAX_BYTES = 25 << 20

    type: Literal["http"] = "http"
    url: Url = Field(description="Where requests are posted.")
    headers: Annotated[dict[str, HeaderText], MayChange] = Field(
        {}, repr=False, description="Sent with every request. Their values are secrets."
    )

    @field_validator("headers")
    @classmethod
    def _header_names(cls, headers: dict[str, str]) -> dict[str, str]:
        if not all(re.fullmatch(r"[\w!#$%&'*+.^`|~-]+", name, re.ASCII) for name in headers):
            raise ValueError("a header's name is one word, such as X-Api-Key, with no colon")
        lower = {name.lower(): value for name, value in headers.items()}
        if "content-type" in lower:
            raise ValueError("set backend.request.content_type in place of Content-Type")
        if ours := lower.keys() & {"content-length", "transfer-encoding"}:
            raise ValueError(f"{ours.pop()} is set for each request, so leave it out")
        return lower

    @model_validator(mode="after")
    def _one_authorization(self) -> Self:
        if urlsplit(self.url).username is not None and "authorization" in self.all_headers:
            raise ValueError("the url has a user name, so there can be no other authorization")
        return self

    def address(self, task: "Task") -> str:
        return self.url

    @property
    def all_headers(self) -> dict[str, str]:
        return self.headers

    def build(self, context: BackendContext) -> "HttpBackend":
        return HttpBackend(self, context)


class HttpBackend(EndpointBackend[HttpSettings]):
    """Posts each request to one URL."""

    def connect(self, timeout: float, hidden: list[str]) -> EndpointClient:
        from shardwork.connectors.endpoints.http import HttpClient

        settings = self.settings
        headers = {"accept": settings.request.accept, **settings.all_headers}
        address = settings.address(self.context.task)
        return HttpClient(address, headers, settings.max_response_bytes, hidden)
