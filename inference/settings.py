"""What all settings classes share, and the limits that decoders and the server apply."""

from typing import Any, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    ModelWrapValidatorHandler,
    PositiveFloat,
    PositiveInt,
    PrivateAttr,
    SerializerFunctionWrapHandler,
    model_serializer,
    model_validator,
)

from shardwork.connectors import secrets


class MayChange:
    """Marks a setting that changes no result, and so may differ between runs on one output.

    Write `Annotated[int, MayChange]`. On a section, it marks each setting in it.
    """


class Settings(BaseModel):
    """A section of a job. It is immutable, and refuses keys that it does not know."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        coerce_numbers_to_str=True,
        allow_inf_nan=False,
        hide_input_in_errors=True,
        serialize_by_alias=True,
    )


class SettingsWithSecrets(Settings):
    """A section whose `options` or `params` may have come from secret variables."""

    _secrets: dict[secrets.Place, secrets.Secret] = PrivateAttr({})

    @model_validator(mode="wrap")
    @classmethod
    def _remember_secrets(cls, given: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        """Note which options were given as secrets. Their user gets them as plain text."""
        marks = secrets.marks_in(given)
        if not marks:
            return validate(given)
        plain = {place: str(secret) for place, secret in marks.items()}
        settings = validate(secrets.with_marks(given, plain))
        settings._secrets = {
            place: secret for place, secret in marks.items() if {"options", "params"} & {*place}
        }
        return settings

    @model_serializer(mode="wrap")
    def _mark_secrets(self, serialize: SerializerFunctionWrapHandler) -> Any:
        return secrets.with_marks(serialize(self), self._secrets)


class MediaLimits(Settings):
    """The limits on one row's media."""

    max_audio_seconds: PositiveFloat = Field(
        86_400, description="Longer audio fails as `too_large`."
    )
    max_image_pixels: PositiveInt = Field(
        120_000_000, description="An image with more pixels fails as `too_large`."
    )


class ServingLimits(MediaLimits):
    """The limits that `serve` applies."""

    row_timeout: PositiveFloat = Field(
        300,
        le=1e7,
        description="Seconds that decoding a row's media, a model call, a step or an endpoint "
        "call may go without progress. In a run, loading the model may take ten times as long.",
    )
    max_body_bytes: PositiveInt = Field(
        32 << 20, description="The largest request body that `serve` accepts."
    )
    max_queued_requests: PositiveInt = Field(
        64, description="Maximum requests that `serve` holds. Further ones get a 429."
    )
