"""The settings that say which local model to run, and how."""

from typing import Annotated, Any, Literal

from pydantic import Field, PositiveInt, field_validator

from shardwork.inference.languages import iso_code
from shardwork.inference.settings import MayChange, Settings


class ModelSettings(Settings):
    """The part of the `torch` backend's settings that model code reads."""

    batch_size: Annotated[PositiveInt | None, MayChange] = Field(
        None,
        description="Audio chunks or images per forward pass. Default: 16 chunks or 4 images; on "
        "CUDA, 128 or 32. On a CPU only Whisper's decoder and Parakeet are batched. For "
        "`embed` and `classify`, 64 texts or 8 images; on CUDA, 512 or 64.",
    )
    model: str = Field(
        "openai/whisper-small",
        min_length=1,
        description="A hub name, folder or bucket prefix, in the transformers layout, or a PEFT "
        "adapter. Each task has [its own default](models.md).",
    )
    revision: str | None = Field(
        None, description="A hub branch, tag or commit, pinned at the first run. Default: `main`."
    )
    mode: Literal["exact", "fast"] = Field(
        "exact",
        description="`exact` matches transformers with greedy decoding. `fast` is close, and "
        "faster.",
    )
    dtype: Literal["auto", "float32", "float16", "bfloat16"] = Field(
        "auto",
        description="`auto` is float16 on CUDA and float32 on a CPU, where `fast` may use int8 "
        "or bfloat16. Exact `embed` and `classify` are always float32. An output keeps its first "
        "run's choice.",
    )
    trust_remote_code: bool = Field(False, description="Run Python code that comes with the model.")

    language: str | None = Field(
        None,
        description="An ISO 639 code, such as `de`. If unset, Whisper detects it. For other "
        "models it only fills the column. Whisper and Parakeet refuse one that they cannot do.",
    )
    timestamps: Literal[False, True, "words"] = Field(
        False, description="`true` fills `segments`, and `words` also each segment's `words`."
    )
    channels: Literal["mix", "split"] = Field(
        "mix", description="`split` transcribes each channel separately, and fills `segments`."
    )
    channel_names: list[Annotated[str, Field(min_length=1)]] = Field(
        [], description="With `split`: each channel's `speaker`, such as `[agent, customer]`."
    )
    translate: bool = Field(
        False, description="Whisper writes English. `language` stays the spoken one."
    )
    prompt: str | None = Field(
        None,
        max_length=10_000,
        description="Text given to Whisper before each chunk, up to 223 tokens. It steers "
        "spelling and style, and guarantees neither. For `embed`, it is put before each text.",
    )
    speech_detection: bool = Field(
        True, description="Skip non-speech with voice activity detection (VAD)."
    )
    generate: dict[str, Any] = Field(
        {}, description="Arguments for transformers' `generate`, such as `{num_beams: 5}`."
    )

    threshold: float = Field(
        0.5, ge=0, le=1, description="Minimum confidence score. A detection must exceed it."
    )
    tile: int | None = Field(
        None,
        ge=64,
        description="Also detect in overlapping tiles of this many pixels a side, from 64 up.",
    )

    top_k: PositiveInt = Field(5, description="How many labels `classify` writes to `labels`.")

    @field_validator("language", mode="before")
    @classmethod
    def _language_code(cls, value: object) -> str | None:
        # YAML reads the code for Norwegian as a boolean.
        return None if value is None else iso_code("no" if value is False else str(value))
