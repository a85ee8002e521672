"""The `openai` backend: a server with OpenAI's API for transcription, chat or embeddings."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import Field

from shardwork.inference.backends.base import BackendContext
from shardwork.inference.backends.http import HttpBackend, HttpSettings
from shardwork.inference.backends.remote import Url
from shardwork.inference.endpoints.config import HeaderText, RequestSettings
from shardwork.inference.settings import MayChange

if TYPE_CHECKING:
    from shardwork.inference.tasks.base import Task

# They refuse over 1,400 s, and may measure a compressed file as a little longer than we do.
_MODELS_WITH_MAX_SECONDS = re.compile(r"gpt-4o-(mini-)?transcribe")
_MAX_SECONDS = 1390
# OpenAI's reasoning models refuse `max_tokens`, and some other servers ignore its successor.
_OPENAI_HOSTS = re.compile(r"(.+\.)?(api\.openai\.com|(openai|cognitiveservices)\.azure\.com)")


class OpenAISettings(HttpSettings):
    """An OpenAI-style API."""

    type: Literal["openai"] = "openai"  # type: ignore[assignment]
    url: Url = Field("https://api.openai.com/v1", description="The API's base, or the full route.")
    model: str = Field(min_length=1, description="The model's name at that server.")
    api_key: Annotated[HeaderText | None, MayChange] = Field(
        None,
        repr=False,
        description="Sent as a bearer token. Write `${OPENAI_API_KEY}`: it is not read otherwise.",
    )

    def address(self, task: Task) -> str:
        parts = urlsplit(self.url)
        path = parts.path.rstrip("/") or "/v1"
        route = task.api.route if task.api else "/audio/transcriptions"
        if not path.endswith((route, "/transcriptions", "/translations")):
            path += route
        return parts._replace(path=path).geturl()

    @property
    def max_tokens_key(self) -> str:
        is_openai = _OPENAI_HOSTS.fullmatch(urlsplit(self.url).hostname or "")
        return "max_completion_tokens" if is_openai else "max_tokens"

    @property
    def all_headers(self) -> dict[str, str]:
        return (
            self.headers
            if not self.api_key
            else {"authorization": f"Bearer {self.api_key}", **self.headers}
        )

    @property
    def language_key(self) -> str:
        return "languages[]" if "gpt-transcribe" in self.model else "language"

    def with_word_times(self) -> Self:
        params = self.request.params
        if any(name.startswith("timestamp_granularities") for name in params):
            return self
        times = {"response_format": "verbose_json", "timestamp_granularities": ["word", "segment"]}
        request = self.request.model_copy(update={"params": times | params})
        return self.model_copy(update={"request": request})

    def _with_service_defaults(self, task: Task, has_media: bool) -> RequestSettings:
        request = self.request
        if task.media.name != "audio":
            raise ValueError(
                f"backend.type: openai only transcribes, generates and embeds. To {task.name}, "
                "use type: http"
            )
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
        form: dict[str, Any] = {"encoding": "multipart", "params": {**params, "model": self.model}}
        if not request.max_seconds and _MODELS_WITH_MAX_SECONDS.search(self.model):
            form["max_seconds"] = _MAX_SECONDS
        return request.model_copy(update=form)

    def build(self, context: BackendContext) -> OpenAIBackend:
        return OpenAIBackend(self, context)


class OpenAIBackend(HttpBackend):
    """Posts forms, with audio in a format that OpenAI takes."""

    audio_formats = frozenset({"flac", "m4a", "mp3", "ogg", "wav", "webm"})
