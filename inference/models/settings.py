"""The settings that say which local model to run, and how."""

from typing import Annotated, Any, Literal

from pydantic import Field, PositiveInt, field_validator

from shardwork.inference.languages import iso_code
from shardwork.inference.settings import MayChange, Settings


class ModelSettings(Settings):
    """The part of the `torch` backend's settings that model code reads."""

    batch_size: Annotated[PositiveInt | None, MayChange] = Field(
        None, description="Rows per call of the model."
    )
    model: str = Field(
        "openai/whisper-small",
        min_length=1,
        description="A hub name, folder or bucket prefix. The default depends on the task.",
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
    speech_detection: bool = Field(
        True, description="Skip non-speech with voice activity detection (VAD)."
    )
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
