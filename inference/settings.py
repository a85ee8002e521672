"""The `backend` section of a job: one class of settings for each backend."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, field_validator

from shardwork.inference.languages import iso_code

TaskName = Literal["transcribe", "predict"]


class Settings(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        coerce_numbers_to_str=True,
        allow_inf_nan=False,
        hide_input_in_errors=True,
        serialize_by_alias=True,
    )


class _BackendSettings(Settings):
    version: str | None = Field(
        None, description="Free text, for a model that changes behind the same name."
    )
    batch_size: PositiveInt | None = Field(None, description="Rows per call of the model.")


class TorchSettings(_BackendSettings):
    type: Literal["torch"] = "torch"
    model: str = Field(
        "openai/whisper-small", min_length=1, description="A hub name, folder or bucket prefix."
    )
    revision: str | None = Field(
        None, description="A hub branch, tag or commit. Its commit is pinned at the first run."
    )
    mode: Literal["exact"] = Field("exact", description="`exact` gives greedy decoding's words.")
    dtype: Literal["auto", "float32", "float16", "bfloat16"] = Field(
        "auto", description="`auto` is float16 on CUDA and float32 on a CPU."
    )
    language: str | None = Field(None, description="An ISO 639 code. Detected per row if unset.")
    trust_remote_code: bool = Field(False, description="Run Python code that comes with the model.")

    @field_validator("language", mode="before")
    @classmethod
    def _language_code(cls, value: object) -> str | None:
        # YAML reads the code for Norwegian as a boolean.
        return None if value is None else iso_code("no" if value is False else str(value))


class PythonSettings(_BackendSettings):
    type: Literal["python"] = "python"
    class_: str = Field(alias="class", description="`module:Name`, found from the current folder.")
    options: dict[str, Any] = Field({}, description="Keyword arguments for the class.")

    @field_validator("class_")
    @classmethod
    def _module_and_name(cls, value: str) -> str:
        module, _, name = value.partition(":")
        if module.endswith(".py") or not name.isidentifier() or "/" in module or not module:
            raise ValueError("write it as module:Name, such as my_model:Sentiment")
        return value


BackendSettings = Annotated[TorchSettings | PythonSettings, Field(discriminator="type")]
