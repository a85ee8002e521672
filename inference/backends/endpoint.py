"""What the backends that call an online endpoint share: their rate limit, and their runner."""

from __future__ import annotations

import math
from abc import abstractmethod
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Literal, Self, TypeVar

from pydantic import (
    Discriminator,
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    Tag,
    model_validator,
)

from shardwork.connectors import secrets
from shardwork.connectors.endpoints.calls import EndpointClient
from shardwork.connectors.ratelimit.adaptive import DEFAULT_CONCURRENCY
from shardwork.connectors.ratelimit.budget import Tariff
from shardwork.connectors.ratelimit.coordinator import Quota
from shardwork.inference.backends.base import Profile, Runner, WorkerEnv
from shardwork.inference.backends.remote import RemoteBackend, RemoteSettings, check_media_settings
from shardwork.inference.endpoints.api import ApiSettings
from shardwork.inference.endpoints.config import RequestSettings
from shardwork.inference.settings import MayChange, Settings
from shardwork.inference.tasks.registry import task_names
from shardwork.inference.unit_size import UnitSize

if TYPE_CHECKING:
    from shardwork.inference.endpoints.requests import RequestEncoder
    from shardwork.inference.tasks.base import Task

_UNIT_SECONDS = 10
# A run that is failing stops only once a unit has ended, and these calls are slow and dear.
_MAX_TOKEN_CALLS = 256
_SHAPING_SETTINGS = ("encoding", "field", "body", "binary", "list_field")
# So that a shard that waits for one slow call holds nothing up.
_CONCURRENT_SHARDS = 4
_DEFAULT_CONCURRENCY_ADVICE = (
    f"The default of {DEFAULT_CONCURRENCY} calls in flight was the limit. If the endpoint can take "
    "more, set backend.rate to its quota, or to auto."
)


class Rate(Settings):
    """An endpoint's rate limit."""

    requests_per_second: PositiveFloat | None = Field(
        None,
        description="Calls are spaced evenly. Set alone, it allows 256 in flight for each worker.",
    )
    max_concurrency: PositiveInt | None = Field(None, description="Maximum calls in flight.")
    requests_per_minute: PositiveFloat | None = Field(
        None, description="In place of `requests_per_second`."
    )
    tokens_per_minute: PositiveFloat | None = Field(
        None, description="For `generate` and `embed`. Default: what the replies' headers give."
    )

    @model_validator(mode="after")
    def _one_request_rate(self) -> Self:
        if self.requests_per_second and self.requests_per_minute:
            raise ValueError("give requests_per_second or requests_per_minute, not both")
        return self


class Price(Settings):
    """What an endpoint's calls cost, in any one currency."""

    per_request: NonNegativeFloat = Field(0, description="For each call that is answered.")
    input_per_million: NonNegativeFloat = Field(0, description="For a million tokens of input.")
    output_per_million: NonNegativeFloat = Field(0, description="For a million tokens of replies.")

    @property
    def tariff(self) -> Tariff:
        return Tariff(self.per_request, self.input_per_million / 1e6, self.output_per_million / 1e6)


class EndpointSettings(ApiSettings, RemoteSettings):
    """The settings of any online endpoint."""

    rate: Annotated[
        Annotated[Literal["auto"], Tag("")] | Annotated[Rate, Tag("given")],
        Discriminator(lambda value: "given" if isinstance(value, dict | Rate) else ""),
        MayChange,
    ] = Field(
        Rate(),
        description="The rate limit for the whole cluster, or `auto` to find it. Default: at most "
        "8 calls in flight.",
    )
    max_response_bytes: Annotated[PositiveInt, MayChange] = Field(
        16 << 20, description="A longer reply fails as `bad_response`."
    )
    price: Annotated[Price | None, MayChange] = Field(
        None, description="What calls cost, for `plan`, the summary and `limits.max_cost`."
    )

    def quota(self, task: Task) -> Quota:
        tariff = self.price.tariff if self.price else None
        metered = Quota(counts_tokens=bool(task.api), tariff=tariff)
        if self.rate == "auto":
            return metered._replace(search=True)
        given = self.rate
        rate = given.requests_per_second or (given.requests_per_minute or 0) / 60
        is_stated = rate or given.tokens_per_minute
        return metered._replace(
            rate=rate or math.inf,
            concurrency=given.max_concurrency or (math.inf if is_stated else DEFAULT_CONCURRENCY),
            tokens_per_minute=given.tokens_per_minute or math.inf,
        )

    def check_task(self, task: Task, media_field: str | None) -> None:
        if task.of_text and task.of_text.api:
            raise ValueError(f"an endpoint can {task.name} only text, so set input.text")
        self._check_api_settings(task)
        if not task.api:
            super().check_task(task, media_field)
            return
        if shaping := [name for name in _SHAPING_SETTINGS if getattr(self.request, name)]:
            raise ValueError(f"backend.request.{shaping[0]}: task: {task.name} has a fixed body")
        if unset := [name for name, column in self.response.items() if not column.path]:
            raise ValueError(f"backend.response.{unset[0]} needs a path")
        check_media_settings(self.resolved_request(task, media_field), task)
        if not (task.media.is_record or media_field):
            for setting, fields in task.api.fields(self).items():
                if any(fields.values()):
                    raise ValueError(f"{setting} names a field, but a folder's files have none")

    def check_budget(self, task: Task, media_field: str | None) -> None:
        if not (self.price and any(self.price.tariff)):
            raise ValueError("limits.max_cost needs backend.price")
        request = self.resolved_request(task, media_field)
        if task.api and self.price.tariff.is_by_tokens and not task.api.is_bounded(request):
            raise ValueError("limits.max_cost needs backend.max_tokens, which bounds a call's cost")

    def resolved_request(self, task: Task, media_field: str | None) -> RequestSettings:
        if not task.api:
            return super().resolved_request(task, media_field)
        defaults = {"encoding": "json", "max_bytes": self.request.max_bytes or self.MAX_BYTES}
        return task.api.request(self, self.request.model_copy(update=defaults))

    def _check_api_settings(self, task: Task) -> None:
        """Refuse the settings that are for other tasks. A backend may need one for all."""
        for name in ApiSettings.model_fields:
            field = type(self).model_fields[name]
            key = field.alias or name
            applies = field.is_required() or (task.api and key in task.api.settings)
            if getattr(self, name) is not None and not applies:
                tasks = task_names(lambda other: other.api and key in other.api.settings)  # noqa: B023
                raise ValueError(f"backend.{key} is only for task: {tasks}")
        quota = self.quota(task)
        is_by_tokens = quota.tariff and quota.tariff.is_by_tokens
        if not task.api and (is_by_tokens or math.isfinite(quota.tokens_per_minute)):
            raise ValueError(
                "backend.rate and .price can count tokens only for task: "
                f"{task_names(lambda other: other.api)}"
            )


E = TypeVar("E", bound=EndpointSettings)


class EndpointBackend(RemoteBackend[E]):
    """A backend that sends each request as it comes. A service adds only `connect`."""

    @property
    def profile(self) -> Profile:
        settings, task = self.settings, self.context.task
        profile = super().profile
        return replace(
            profile,
            concurrent_shards=_CONCURRENT_SHARDS,
            quota=settings.quota(task),
            rows_per_call=settings.resolved_request(task, self.context.media_field).batch_size or 1,
            fields=task.api.fields(settings) if task.api else profile.fields,
            overload_advice=_DEFAULT_CONCURRENCY_ADVICE if settings.rate == Rate() else None,
        )

    def unit_size(self, workers: int, gpu: bool) -> UnitSize:
        quota, has_media = self.settings.quota(self.context.task), self.context.has_media
        # Some seconds of a stated rate, or enough rounds of calls for any latency.
        rounds = 8 if has_media else 64
        calls = max(min(_UNIT_SECONDS * quota.rate / workers, quota.concurrency * rounds), 4)
        if quota.counts_tokens and math.isinf(quota.rate):
            calls = min(calls, _MAX_TOKEN_CALLS)
        rows = int(min(calls * self.profile.rows_per_call, 256 if has_media else 2048))
        return UnitSize(min(rows, 16), rows, 32 << 20, workers)

    def preprocessor(self, pin: str | None) -> RequestEncoder:
        context = self.context
        if not (api := context.task.api):
            return super().preprocessor(pin)
        request = self.settings.resolved_request(context.task, context.media_field)
        return api.encoder(self.settings, request, context.limits, quotes=context.quotes_rows)

    def open(self, env: WorkerEnv) -> Runner:
        from shardwork.inference.backends.endpoint_runner import EndpointRunner

        hidden = list(secrets.find(self.settings.model_dump()))
        return EndpointRunner(
            self.preprocessor(None),
            lambda: self.connect(env.row_timeout, hidden),
            env,
            self.context.stores.tuning.backoff_scale,
        )

    @abstractmethod
    def connect(self, timeout: float, hidden: list[str]) -> EndpointClient:
        """Make the client, on the event loop that will use it. `hidden` are the job's secrets."""
