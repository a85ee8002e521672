"""The `backend` section of a job, for the backends that run a model themselves."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, PositiveInt, field_validator

from shardwork.inference.languages import iso_code
from shardwork.inference.user_code import is_reference

TaskName = Literal["transcribe", "detect", "predict"]

DEFAULT_DETECTOR = "facebook/detr-resnet-50"


_ONLY_FOR = {
    "transcribe": (
        *("language", "timestamps", "channels", "translate"),
        *("prompt", "speech_detection", "generate"),
    ),
    "detect": ("threshold", "tile"),
}


def has_media(task: TaskName, media_field: str | None) -> bool:
    return task != "predict" or media_field is not None


class Settings(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        coerce_numbers_to_str=True,
        allow_inf_nan=False,
        hide_input_in_errors=True,
        serialize_by_alias=True,
    )


class MediaLimits(Settings):
    max_audio_seconds: PositiveFloat = Field(
        86_400, description="Longer audio lands as `too_large`."
    )
    max_image_pixels: PositiveInt = Field(
        120_000_000, description="An image with more pixels lands as `too_large`."
    )


class ServingLimits(MediaLimits):
    row_timeout: PositiveFloat = Field(
        300, le=1e7, description="Seconds without progress after which a row counts as hung."
    )
    max_body_bytes: PositiveInt = Field(32 << 20, description="The largest request to `serve`.")
    max_queued_requests: PositiveInt = Field(
        64, description="The most requests that `serve` holds. Further ones get a 429."
    )


class BackendSettings(Settings):
    version: str | None = Field(
        None, description="Free text, for a model that changes behind the same name."
    )


class _LocalSettings(BackendSettings):
    batch_size: PositiveInt | None = Field(None, description="Rows per call of the model.")


class TorchSettings(_LocalSettings):
    type: Literal["torch"] = "torch"
    model: str = Field(
        "openai/whisper-small",
        min_length=1,
        description=f"A hub name, folder or bucket prefix. To detect, {DEFAULT_DETECTOR} if unset.",
    )
    revision: str | None = Field(
        None, description="A hub branch, tag or commit. Its commit is pinned at the first run."
    )
    mode: Literal["exact", "fast"] = Field(
        "exact", description="`exact` gives the answers of transformers. `fast` gives close ones."
    )
    dtype: Literal["auto", "float32", "float16", "bfloat16"] = Field(
        "auto", description="`auto` is float16 on CUDA and float32 on a CPU."
    )
    trust_remote_code: bool = Field(False, description="Run Python code that comes with the model.")

    language: str | None = Field(None, description="An ISO 639 code. Detected per row if unset.")
    timestamps: Literal[False, True, "words"] = Field(
        False, description="`true` fills `segments`, and `words` also their words."
    )
    channels: Literal["mix", "split"] = Field(
        "mix", description="`split` transcribes each channel apart, and fills `segments`."
    )
    translate: bool = Field(False, description="Write English, whatever language is spoken.")
    prompt: str | None = Field(
        None, max_length=10_000, description="Names and terms, spelled as they should be written."
    )
    speech_detection: bool = Field(True, description="Keep what is not speech from the model.")
    generate: dict[str, Any] = Field(
        {}, description="Arguments for transformers' `generate`, such as `{num_beams: 5}`."
    )

    threshold: float = Field(0.5, ge=0, le=1, description="Detections must score above this.")
    tile: int | None = Field(
        None, ge=64, description="Also look at overlapping tiles of this many pixels a side."
    )

    @field_validator("language", mode="before")
    @classmethod
    def _language_code(cls, value: object) -> str | None:
        # YAML reads the code for Norwegian as a boolean.
        return None if value is None else iso_code("no" if value is False else str(value))

    def for_task(self, task: TaskName) -> "TorchSettings":
        """With the task's default model, and refusing what only the other task takes."""
        for other, names in _ONLY_FOR.items():
            for name in names if other != task else ():
                if getattr(self, name) != TorchSettings.model_fields[name].default:
                    raise ValueError(f"{name} is only for task: {other}")
        if task != "detect" or "model" in self.model_fields_set:
            return self
        chosen = {**dict(self), "model": DEFAULT_DETECTOR}
        return TorchSettings.model_construct(self.model_fields_set, **chosen)


class PrepareSettings(BackendSettings):
    """What `prepare` puts in place of a job's own backend."""

    type: Literal["prepare"] = "prepare"


class PythonSettings(_LocalSettings):
    type: Literal["python"] = "python"
    class_: str = Field(alias="class", description="`module:Name`, found from the current folder.")
    options: dict[str, Any] = Field({}, description="Keyword arguments for the class.")

    @field_validator("class_")
    @classmethod
    def _module_and_name(cls, value: str) -> str:
        if not is_reference(value):
            raise ValueError("write it as module:Name, such as my_model:Sentiment")
        return value
