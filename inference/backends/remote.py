"""What backends with a remote model share: the request for a row, and reading its response."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, Annotated, ClassVar, TypeVar
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field

from shardwork.connectors.errors import RowError, SetupError
from shardwork.inference.backends.base import (
    Backend,
    BackendCheck,
    BackendSettings,
    Profile,
)
from shardwork.inference.endpoints.config import RequestSettings, ResponseSettings, fields_read
from shardwork.inference.endpoints.serialize import Blob, BodySerializer
from shardwork.inference.tasks.registry import all_tasks, task_names

if TYPE_CHECKING:
    from shardwork.inference.endpoints.requests import RequestEncoder
    from shardwork.inference.tasks.base import Task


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


class RemoteSettings(BackendSettings):
    """The settings of a model that runs elsewhere, and is sent requests."""

    MAX_BYTES: ClassVar[int]
    """The largest request that the service takes."""

    request: RequestSettings = Field(RequestSettings(), description="What is sent for a row.")
    response: ResponseSettings = Field({}, description="A JMESPath for each column.")
    keep_response: bool = Field(
        False,
        description="Add `raw_response`: the row's answer as JSON text, or a list of them for a "
        "chunked recording.",
    )

    @property
    def language_key(self) -> str:
        """The name under which the service takes a recording's language."""
        return "language"

    def check_task(self, task: Task, media_field: str | None) -> None:
        if not task.remote:
            raise ValueError(f"backend.type: {self.type} cannot run task: {task.name}")
        _check_response(self.response, task)
        request = self.resolved_request(task, media_field)
        check_media_settings(request, task)
        request.check(
            has_media=task.has_media(media_field), example_type=task.media.example_content_type
        )

    def resolved_request(self, task: Task, media_field: str | None) -> RequestSettings:
        """`request` with this service's defaults. Raises ValueError where it cannot work."""
        request = self._with_service_defaults(task, task.has_media(media_field))
        is_json = task.media.is_record or request.implies_json
        defaults = {
            "encoding": request.encoding or ("json" if is_json else "raw"),
            "max_bytes": request.max_bytes or self.MAX_BYTES,
        }
        return request.model_copy(update=defaults)

    def _with_service_defaults(self, task: Task, has_media: bool) -> RequestSettings:
        return self.request


R = TypeVar("R", bound=RemoteSettings)


class RemoteBackend(Backend[R]):
    """A backend whose items are requests."""

    audio_formats: ClassVar[frozenset[str] | None] = None
    """The extensions of the audio that the service takes, where that is known."""

    @property
    def profile(self) -> Profile:
        body = self.settings.request.body
        if body and not self.context.has_media:
            read = dict.fromkeys(fields_read(body), False)
            return Profile(is_remote=True, fields={"backend.request.body": read})
        return Profile(is_remote=True)

    def check(self, pin: str | None) -> BackendCheck:
        return BackendCheck(self.preprocessor(pin).reader.columns)

    def preprocessor(self, pin: str | None) -> RequestEncoder:
        from shardwork.inference.endpoints.responses import ResponseReader

        settings, task = self.settings, self.context.task
        assert task.remote
        request = settings.resolved_request(task, self.context.media_field)
        reader = ResponseReader(
            settings.response,
            request,
            task.columns,
            task.remote.columns,
            keep_response=settings.keep_response,
            quotes=self.context.quotes_rows,
        )
        serializer = self._serializer(request)
        validate = task.media.pack if task.has_given_kind else None
        return task.remote.encoder()(
            serializer, reader, self.context.limits, self.audio_formats, validate
        )

    def _serializer(self, request: RequestSettings) -> BodySerializer:
        media = self.context.task.media
        # A form has its own default field.
        is_form = request.encoding == "multipart"
        if media.is_record:
            return BodySerializer(request, None if is_form else self.context.media_field)
        # {"b64": ...} can be a whole instance.
        is_bare = is_form or request.binary == "b64"
        serializer = BodySerializer(
            request, None if is_bare else media.name, self.settings.language_key
        )
        try:
            serializer.byte_budget({"language": "en"}, Blob(b"", "", ""), 0)
        except RowError as error:
            place = request.field or ("b64" if is_bare else media.name)
            raise SetupError(f"backend.{error} The media is under {place!r}.") from None
        return serializer


def _check_response(response: ResponseSettings, task: Task) -> None:
    assert task.remote
    for name, column in response.items():
        key = f"backend.response.{name}"
        if name in task.remote.measured:
            raise ValueError(f"{key}: Shardwork measures this itself. Give the column another name")
        if name == task.remote.boxes:
            continue
        if column.boxes or column.names or column.format or column.normalized:
            tasks = task_names(lambda other: other.remote and other.remote.boxes)
            raise ValueError(f"{key}: boxes are only for `detections`, with task: {tasks}")
        if not column.path:
            raise ValueError(f"{key} needs a path")


def check_media_settings(request: RequestSettings, task: Task) -> None:
    """Refuse the settings that are for another kind of media."""
    for other in all_tasks():
        kind = other.media
        if kind == task.media:
            continue
        misplaced = [name for name in kind.request_settings if getattr(request, name)]
        if request.transcode in kind.transcodes:
            misplaced.append(f"transcode: {request.transcode}")
        if misplaced:
            raise ValueError(f"backend.request.{misplaced[0]} is only for task: {other.name}")
