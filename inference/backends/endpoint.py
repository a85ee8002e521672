"""What the backends that call an online endpoint share: their rate limit, and their runner."""

import math
from abc import abstractmethod
from dataclasses import replace
from typing import Annotated, Literal, TypeVar

from pydantic import (
    Discriminator,
    Field,
    PositiveFloat,
    PositiveInt,
    Tag,
)

from shardwork.connectors import secrets
from shardwork.connectors.endpoints.calls import EndpointClient
from shardwork.connectors.ratelimit.adaptive import DEFAULT_CONCURRENCY
from shardwork.connectors.ratelimit.coordinator import Quota
from shardwork.inference.backends.base import (
    Profile,
    Runner,
    WorkerEnv,
)
from shardwork.inference.backends.remote import RemoteBackend, RemoteSettings
from shardwork.inference.settings import MayChange, Settings
from shardwork.inference.unit_size import UnitSize

_UNIT_SECONDS = 10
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


class EndpointSettings(RemoteSettings):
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

    @property
    def quota(self) -> Quota:
        if self.rate == "auto":
            return Quota(search=True)
        rate, concurrency = self.rate.requests_per_second, self.rate.max_concurrency
        if not (rate or concurrency):
            concurrency = DEFAULT_CONCURRENCY
        return Quota(rate or math.inf, concurrency or math.inf)


E = TypeVar("E", bound=EndpointSettings)


class EndpointBackend(RemoteBackend[E]):
    """A backend that sends each request as it comes. A service adds only `connect`."""

    @property
    def profile(self) -> Profile:
        settings = self.settings
        return replace(
            super().profile,
            concurrent_shards=_CONCURRENT_SHARDS,
            quota=settings.quota,
            rows_per_call=settings.request.batch_size or 1,
            overload_advice=_DEFAULT_CONCURRENCY_ADVICE if settings.rate == Rate() else None,
        )

    def unit_size(self, workers: int, gpu: bool) -> UnitSize:
        quota, has_media = self.settings.quota, self.context.has_media
        # Some seconds of a stated rate, or enough rounds of calls for any latency.
        rounds = 8 if has_media else 64
        calls = max(min(_UNIT_SECONDS * quota.rate / workers, quota.concurrency * rounds), 4)
        rows = int(min(calls * self.profile.rows_per_call, 256 if has_media else 2048))
        return UnitSize(min(rows, 16), rows, 32 << 20, workers)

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
