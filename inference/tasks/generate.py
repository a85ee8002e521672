"""The `generate` task: a chat model answers a prompt that is filled in from each record."""

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from shardwork.inference.endpoints.api import ApiSettings, TaskApi
from shardwork.inference.endpoints.config import RequestSettings
from shardwork.inference.endpoints.requests import RequestEncoder
from shardwork.inference.endpoints.responses import ResponseReader
from shardwork.inference.endpoints.structured import StructuredReply
from shardwork.inference.media.kinds import RECORD
from shardwork.inference.settings import MediaLimits
from shardwork.inference.tasks.base import Task

if TYPE_CHECKING:
    from shardwork.inference.endpoints.prompts import PromptTemplate

_COLUMNS = pa.schema(
    [
        ("text", pa.string()),
        ("finish_reason", pa.string()),
        ("input_tokens", pa.int64()),
        ("output_tokens", pa.int64()),
    ]
)
_MAX_TOKENS_KEYS = ("max_completion_tokens", "max_tokens")


class ChatApi(TaskApi):
    """OpenAI's chat completions."""

    route = "/chat/completions"
    settings = ("model", "prompt", "system", "schema", "max_tokens")

    def request(self, settings: ApiSettings, request: RequestSettings) -> RequestSettings:
        if not settings.prompt:
            raise ValueError('backend.prompt is missing. Write it like "Summarise: {{ body }}"')
        reads_a_field = any(template.fields for template in _templates(settings).values())
        if not reads_a_field and (slip := re.search(r"(?<!\{)\{([\w.]+)\}", settings.prompt)):
            raise ValueError(f"backend.prompt: write a field as {{{{ {slip[1]} }}}}, not {slip[0]}")
        given = request.params
        if "messages" in given:
            raise ValueError("backend.request.params.messages: set backend.prompt and .system")
        if given.get("stream") or given.get("n") not in (None, 1):
            raise ValueError("backend.request.params: a row has one whole reply, so no n or stream")
        if (request.batch_size or 1) > 1:
            raise ValueError("backend.request.batch_size: a chat request holds one row")
        if taken := settings.response.keys() & {*_COLUMNS.names, *(settings.schema_ or ())}:
            raise ValueError(f"backend.response.{taken.pop()}: the task fills this column itself")
        limits = [settings.max_tokens, *map(given.get, _MAX_TOKENS_KEYS)]
        limits = [limit for limit in limits if limit is not None]
        if any(type(limit) is not int or limit < 1 or limit != limits[0] for limit in limits):
            raise ValueError("backend.max_tokens and request.params must give one whole number")
        ours: dict[str, Any] = {"model": settings.model}
        if not _max_tokens(request):
            ours[settings.max_tokens_key] = settings.max_tokens
        if settings.schema_:
            ours["response_format"] = StructuredReply(settings.schema_).response_format
        params = {key: value for key, value in (ours | given).items() if value is not None}
        return request.model_copy(update={"params": params})

    def encoder(
        self, settings: ApiSettings, request: RequestSettings, limits: MediaLimits, *, quotes: bool
    ) -> RequestEncoder:
        from shardwork.inference.endpoints.chat import ChatRequestEncoder, ChatSerializer

        structured = StructuredReply(settings.schema_) if settings.schema_ else None
        reader = ResponseReader(
            settings.response,
            request,
            _COLUMNS,
            structured.columns if structured else pa.schema([]),
            keep_response=settings.keep_response,
            quotes=quotes,
        )
        templates = _templates(settings)
        return ChatRequestEncoder(
            ChatSerializer(request, None),
            reader,
            limits,
            templates={name.replace("prompt", "user"): one for name, one in templates.items()},
            structured=structured,
            max_tokens=_max_tokens(request),
        )

    def is_bounded(self, request: RequestSettings) -> bool:
        return bool(_max_tokens(request))

    def fields(self, settings: ApiSettings) -> Mapping[str, Mapping[str, bool]]:
        return {f"backend.{name}": one.fields for name, one in _templates(settings).items()}


def _templates(settings: ApiSettings) -> dict[str, "PromptTemplate"]:
    from shardwork.inference.endpoints.prompts import prompt_template

    sources = {"system": settings.system, "prompt": settings.prompt}
    return {name: prompt_template(f"backend.{name}", one) for name, one in sources.items() if one}


def _max_tokens(request: RequestSettings) -> int | None:
    limits = map(request.params.get, _MAX_TOKENS_KEYS)
    return next((limit for limit in limits if isinstance(limit, int)), None)


TASK = Task(name="generate", media=RECORD, columns=_COLUMNS, api=ChatApi(), only_kind="image")
