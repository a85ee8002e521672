"""The tasks whose requests have a fixed form, that of one of OpenAI's JSON APIs."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

from pydantic import BeforeValidator, Field, PositiveInt

from shardwork.connectors.endpoints.calls import Tokens
from shardwork.inference.endpoints.config import RequestSettings, ResponseSettings
from shardwork.inference.settings import MediaLimits, Settings

if TYPE_CHECKING:
    from shardwork.inference.endpoints.requests import RequestEncoder

# No model takes so many, and a sum of such counts still fits an int64.
_MAX_TOKEN_COUNT = 1 << 31


def _quoted_choices(schema: object) -> object:
    for name, kind in schema.items() if isinstance(schema, dict) else ():
        if not isinstance(name, str):
            raise ValueError(f"put the key that YAML reads as {name} in quotes")
        is_choice = isinstance(kind, list) and kind
        if not (isinstance(kind, str) or is_choice):
            raise ValueError(f"{name} needs a type, such as int64, or a list of choices")
        if is_choice and any(one is None or isinstance(one, bool) for one in kind):
            raise ValueError(f"put the choices of {name} in quotes: YAML reads yes as a boolean")
    return schema


ReplySchema = Annotated[dict[str, str | list[str]], BeforeValidator(_quoted_choices)]


class ApiSettings(Settings):
    """The part of an endpoint's settings that such a task reads."""

    model: str | None = Field(
        None, min_length=1, description="For `generate` and `embed`: the body's `model`."
    )
    prompt: str | None = Field(
        None,
        description="For `generate`: the user message, a Jinja template over the record. For "
        "`embed`: plain text to put before each text.",
    )
    system: str | None = Field(None, description="The system message, also a template.")
    schema_: ReplySchema | None = Field(
        None,
        alias="schema",
        description="The keys of a JSON reply, each with a type or a list of choices. Each becomes "
        "a column.",
    )
    max_tokens: PositiveInt | None = Field(
        None, description="The longest reply. One that it cuts off fails as `bad_response`."
    )

    if TYPE_CHECKING:
        request: RequestSettings
        response: ResponseSettings
        keep_response: bool

    @property
    def max_tokens_key(self) -> str:
        """The name under which the service takes the longest reply."""
        return "max_tokens"


class TaskApi(ABC):
    """How a task's rows become requests, on any endpoint. Its methods raise ValueError."""

    route: ClassVar[str]
    """Below an OpenAI-style server's base URL."""
    settings: ClassVar[tuple[str, ...]]
    """Those of `ApiSettings` that apply, by their names in a job file."""

    @abstractmethod
    def request(self, settings: ApiSettings, request: RequestSettings) -> RequestSettings:
        """The job's `request`, with all that the API adds to it."""

    @abstractmethod
    def encoder(
        self, settings: ApiSettings, request: RequestSettings, limits: MediaLimits, *, quotes: bool
    ) -> RequestEncoder:
        """`request` is what the method of that name gave. With `quotes`, a reply may be kept."""

    def is_bounded(self, request: RequestSettings) -> bool:
        """Whether there is a limit to the tokens of a reply."""
        return True

    def fields(self, settings: ApiSettings) -> Mapping[str, Mapping[str, bool]]:
        """By setting, the fields of a record that it reads, and whether each is required."""
        return {}


def usage_in(reply: Any) -> Tokens | None:
    """The tokens that a reply says its call took."""
    usage = reply.get("usage") if isinstance(reply, dict) else None
    if not isinstance(usage, dict):
        return None
    counts = {key: n for key, n in usage.items() if type(n) is int and 0 <= n < _MAX_TOKEN_COUNT}
    input = counts.get("prompt_tokens", counts.get("total_tokens"))
    if not input:
        return None
    # Some services bill a model's reasoning, and count it only in the total.
    output = max(counts.get("completion_tokens", 0), counts.get("total_tokens", 0) - input)
    return Tokens(input, output)
