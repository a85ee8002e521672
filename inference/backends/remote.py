"""The settings of each service, and the request that it takes unless told otherwise."""

import math
import re
from typing import Annotated, Any, ClassVar, Literal, Self
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    Discriminator,
    Field,
    PositiveFloat,
    PositiveInt,
    Tag,
    field_validator,
    model_validator,
)

from shardwork.connectors.ratelimit.adaptive import DEFAULT_CONCURRENCY
from shardwork.inference.endpoints.config import (
    HeaderText,
    RequestSettings,
    Response,
    refuse_misplaced,
)
from shardwork.inference.settings import BackendSettings, Settings, TaskName, has_media


def with_resource_name(given: Any, key: str) -> Any:
    """Vertex settings, with a full name under `key` taken apart."""
    pattern = rf"projects/(?P<project>[^/]+)/locations/(?P<location>[^/]+)/{key}s/(?P<{key}>[^/]+)"
    if not (isinstance(given, dict) and (name := re.fullmatch(pattern, str(given.get(key))))):
        return given
    # A project has both an id and a number, so only the location can be compared.
    if given.get("location", name["location"]) != name["location"]:
        raise ValueError(f"location is {given['location']}, but the {key} is in {name['location']}")
    return {**given, **name.groupdict()}


def _plain_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.:-]*", name):
        raise ValueError("give the bare name or id, with no ARN or URL around it")
    return name


def _web_address(url: str) -> str:
    try:
        parts = urlsplit(url := url.strip())
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        usable = False
    if not usable or re.search(r"\s", parts.netloc):
        raise ValueError("write it as http://host:port/path or https://host/path")
    return url


Url = Annotated[str, AfterValidator(_web_address)]
Name = Annotated[str, AfterValidator(_plain_name)]


class Rate(Settings):
    requests_per_second: PositiveFloat | None = Field(None, description="For the whole cluster.")
    max_concurrency: PositiveInt | None = Field(None, description="Calls in flight, likewise.")


class RemoteSettings(BackendSettings):
    """A model that runs elsewhere, and is sent requests."""

    MOST_BYTES: ClassVar[int]

    request: RequestSettings = Field(RequestSettings(), description="What is sent for a row.")
    response: Response = Field({}, description="A JMESPath for each column.")
    keep_response: bool = Field(False, description="Keep each answer, as `raw_response`.")

    def wire(self, task: TaskName, media_field: str | None) -> RequestSettings:
        """`request` with this service's defaults. Raises ValueError where it cannot work."""
        refuse_misplaced(self.response, task)
        request = self._adapted(task, has_media(task, media_field))
        plain = task != "predict" and not request.implies_json
        filled: dict[str, Any] = {
            "encoding": request.encoding or ("raw" if plain else "json"),
            "max_bytes": request.max_bytes or self.MOST_BYTES,
        }
        request = request.model_copy(update=filled)
        request.refuse_what_cannot_work(task, has_media(task, media_field))
        return request

    def _adapted(self, task: TaskName, has_media: bool) -> RequestSettings:
        return self.request


class EndpointSettings(RemoteSettings):
    rate: Annotated[
        Annotated[Literal["auto"], Tag("")] | Annotated[Rate, Tag("given")],
        Discriminator(lambda value: "given" if isinstance(value, dict | Rate) else ""),
    ] = Field(Rate(), description="Ceilings for the whole cluster, or `auto` to search for them.")
    max_response_bytes: PositiveInt = Field(16 << 20, description="The longest reply to read.")

    @property
    def ceilings(self) -> tuple[float, float, bool]:
        """Requests a second, calls in flight, and whether to search for both."""
        if self.rate == "auto":
            return math.inf, math.inf, True
        rate, slots = self.rate.requests_per_second, self.rate.max_concurrency
        return rate or math.inf, slots or (math.inf if rate else DEFAULT_CONCURRENCY), False


class SageMakerSettings(EndpointSettings):
    MOST_BYTES = 6 << 20

    type: Literal["sagemaker"] = "sagemaker"
    endpoint: Name = Field(description="The endpoint's name.")
    region: str | None = Field(None, description="From the AWS settings if unset.")
    endpoint_url: Url | None = Field(None, description="A private link or a test server.")
    variant: Name | None = Field(None, description="One production variant.")
    target_model: HeaderText | None = Field(None, description="On a multi-model endpoint.")
    inference_component: Name | None = Field(None, description="On an endpoint that hosts them.")
    container: Name | None = Field(None, description="On a multi-container endpoint.")
    custom_attributes: HeaderText | None = Field(
        None, max_length=1024, description="Passed on to the container."
    )


class VertexSettings(EndpointSettings):
    MOST_BYTES = 1_500_000

    type: Literal["vertex"] = "vertex"
    project: Name = Field(description="The project's id or number.")
    location: str = Field(pattern=r"^[a-z0-9-]+$", description="Such as us-central1.")
    endpoint: Name = Field(description="The endpoint's id, or its full resource name.")
    endpoint_url: Url | None = Field(None, description="A private link or a test server.")
    method: Literal["predict", "rawPredict"] | None = Field(
        None, description="`predict`, unless request.encoding is raw or multipart."
    )

    @model_validator(mode="before")
    @classmethod
    def _resource_name(cls, given: Any) -> Any:
        return with_resource_name(given, "endpoint")

    @property
    def verb(self) -> str:
        is_json = self.request.encoding in (None, "json")
        return self.method or ("predict" if is_json else "rawPredict")

    def _adapted(self, task: TaskName, has_media: bool) -> RequestSettings:
        return as_instances(self.request, has_media) if self.verb == "predict" else self.request


def as_instances(request: RequestSettings, has_media: bool) -> RequestSettings:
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


class HttpSettings(EndpointSettings):
    MOST_BYTES = 25 << 20

    type: Literal["http"] = "http"
    url: Url = Field(description="Where requests are posted.")
    headers: dict[str, HeaderText] = Field({}, repr=False, description="Their values are secrets.")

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

    @property
    def address(self) -> str:
        return self.url

    @property
    def all_headers(self) -> dict[str, str]:
        return self.headers


class OpenAISettings(HttpSettings):
    type: Literal["openai"] = "openai"  # type: ignore[assignment]
    url: Url = Field("https://api.openai.com/v1", description="The API's base, or the full route.")
    model: str = Field(min_length=1, description="The model's name at that server.")
    api_key: HeaderText | None = Field(None, repr=False, description="Sent as a bearer token.")

    @property
    def address(self) -> str:
        parts = urlsplit(self.url)
        path = parts.path.rstrip("/") or "/v1"
        if not path.endswith(("/transcriptions", "/translations")):
            path += "/audio/transcriptions"
        return parts._replace(path=path).geturl()

    @property
    def all_headers(self) -> dict[str, str]:
        return ({"authorization": f"Bearer {self.api_key}"} if self.api_key else {}) | self.headers

    def _adapted(self, task: TaskName, has_media: bool) -> RequestSettings:
        request = self.request
        if task != "transcribe":
            raise ValueError(f"backend.type: openai only transcribes. To {task}, use type: http")
        if request.encoding not in (None, "multipart"):
            raise ValueError("backend.request.encoding: openai takes multipart. Use type: http")
        if request.params.get("response_format") in ("text", "srt", "vtt"):
            raise ValueError(
                "backend.request.params.response_format must give JSON, such as verbose_json"
            )
        # The API names a list in a form as PHP does.
        params = {
            f"{name.removesuffix('[]')}[]" if isinstance(value, list) else name: value
            for name, value in request.params.items()
        }
        form = {"encoding": "multipart", "params": {**params, "model": self.model}}
        return request.model_copy(update=form)
