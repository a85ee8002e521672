"""The job: every setting with its type, default and description."""

import os
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    ValidationInfo,
    field_validator,
    model_validator,
)

from shardwork.inference.backends.cloud_batch_settings import (
    CloudBatchSettings,
    SageMakerBatchSettings,
    VertexBatchSettings,
)
from shardwork.inference.backends.remote import (
    EndpointSettings,
    HttpSettings,
    OpenAISettings,
    RemoteSettings,
    SageMakerSettings,
    VertexSettings,
)
from shardwork.inference.cleaning import STEPS
from shardwork.inference.settings import (
    PrepareSettings,
    PythonSettings,
    ServingLimits,
    Settings,
    TaskName,
    TorchSettings,
    has_media,
)
from shardwork.inference.user_code import is_reference

AnyBackend = (
    TorchSettings
    | PythonSettings
    | SageMakerSettings
    | VertexSettings
    | OpenAISettings
    | HttpSettings
    | SageMakerBatchSettings
    | VertexBatchSettings
    | PrepareSettings
)


def _path_as_text(value: object) -> object:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _one_or_many(value: object) -> object:
    return [value] if isinstance(value, str | os.PathLike) else value


Location = Annotated[str, Field(min_length=1), BeforeValidator(_path_as_text)]


class Input(Settings):
    uri: Annotated[list[Location], BeforeValidator(_one_or_many)] = Field(
        min_length=1, description="A folder, a glob, a file, or a list of them."
    )
    root: Location | None = Field(
        None,
        description="What default ids are relative to: the deepest folder of all `uri` if unset.",
    )
    media: str | None = Field(None, description="The field with each row's path, URI or bytes.")
    id: str | None = Field(None, description="The field that names a row.")
    offset: str | None = Field(None, description="The field with the slice's start, in seconds.")
    duration: str | None = Field(None, description="The field with the slice's seconds.")
    language: str | None = Field(
        None, description="The field with a row's language, over the backend's."
    )
    keep: Annotated[list[str] | dict[str, str], BeforeValidator(_one_or_many)] = Field(
        [], description="Fields or `key=value` folders to copy to the output as `input_<name>`."
    )
    on_change: Literal["stop", "replace", "keep"] = Field(
        "stop", description="What to do about a file that changed after its rows landed."
    )
    prepared: bool = Field(
        False, description="Whether `uri` is the output of `prepare`. A run finds that out itself."
    )


class Resources(Settings):
    workers: PositiveInt | tuple[PositiveInt, PositiveInt] | None = Field(
        None,
        description="Copies of the model: a number, or `[min, max]`. Unset, they fill the cluster.",
    )
    gpus_per_worker: NonNegativeFloat | None = Field(
        None, description="For each copy: 1 if there are GPUs. A fraction shares one."
    )
    cpus_per_worker: NonNegativeFloat | None = Field(
        None, description="For each copy, and its number of torch threads."
    )
    unit_rows: PositiveInt | None = Field(
        None, description="Rows in a unit, for files not yet planned."
    )

    @field_validator("workers")
    @classmethod
    def _in_order(cls, value: Any) -> Any:
        if isinstance(value, tuple) and value[0] > value[1]:
            raise ValueError("in [min, max], min cannot be above max")
        return value

    @field_validator("gpus_per_worker", "cpus_per_worker")
    @classmethod
    def _schedulable(cls, value: float | None) -> float | None:
        if value and (value < 0.001 or (value > 1 and value % 1)):
            raise ValueError("use a fraction from 0.001 to 1, or a whole number")
        return value


class Limits(ServingLimits):
    max_failure_rate: float = Field(
        0.1, ge=0, le=1, description="The share of failed rows above which a run exits 3."
    )
    outage_timeout: PositiveFloat = Field(
        600, description="Seconds to wait for a failing store or endpoint before stopping."
    )
    cluster_timeout: NonNegativeFloat = Field(
        1800, description="Seconds to wait for a cluster to have room for the fewest workers."
    )
    max_requests: PositiveInt | None = Field(
        None, description="The most requests that one run sends to an endpoint, with retries."
    )

    @property
    def lands_all(self) -> bool:
        """Whether failures land even before any row has succeeded."""
        return self.max_failure_rate == 1


class Container(Settings):
    server: Literal["shardwork", "sagemaker"] = Field(
        "shardwork", description="Our server, or handlers for SageMaker's PyTorch image."
    )
    base_image: str | None = Field(
        None,
        pattern=r"^[\w][\w./:@-]*$",
        description="With Python and pip. `python:slim` if unset.",
    )
    requirements: list[Annotated[str, Field(pattern=r"^[^\r\n]+$")]] = Field(
        [], description="More lines for requirements.txt."
    )
    include: list[Location] = Field([], description="More files or folders to copy in.")


class Job(Settings):
    """A job, with the same keys as a job file."""

    task: TaskName = Field(description="What is asked of each row.")
    input: Input = Field(description="The corpus. A string or list is short for `{uri: ...}`.")
    output: Location = Field(description="The folder for the parts.")
    backend: AnyBackend = Field(
        TorchSettings(),
        discriminator="type",
        validate_default=True,
        description="What answers the rows. Its `type` is `torch`, or `python` with a `class`.",
    )
    resources: Resources = Resources()
    limits: Limits = Limits()
    clean: Annotated[list[str], BeforeValidator(_one_or_many)] = Field(
        [], description="Steps applied to `text`: built in, or `module:function`."
    )
    container: Container = Container()

    @field_validator("clean")
    @classmethod
    def _known_steps(cls, steps: list[str]) -> list[str]:
        if strange := [step for step in steps if step not in STEPS and not is_reference(step)]:
            raise ValueError(f"{strange[0]} is not one of {', '.join(STEPS)} or module:function")
        return steps

    @field_validator("input", mode="before")
    @classmethod
    def _short_input(cls, value: object) -> object:
        return {"uri": value} if isinstance(value, str | os.PathLike | list | tuple) else value

    @field_validator("backend", mode="before")
    @classmethod
    def _torch_unless_said(cls, value: object) -> object:
        if not isinstance(value, dict):
            return value
        model = {"model": _path_as_text(value["model"])} if "model" in value else {}
        return {"type": "python" if "class" in value else "torch", **value, **model}

    @field_validator("backend")
    @classmethod
    def _for_the_task(cls, value: AnyBackend, info: ValidationInfo) -> AnyBackend:
        task = info.data.get("task")
        return value.for_task(task) if task and isinstance(value, TorchSettings) else value

    @model_validator(mode="after")
    def _parts_agree(self) -> Self:
        if self.task == "predict" and self.backend.type == "torch":
            raise ValueError(
                "task: predict needs a backend, such as {type: python, class: my_model:Name}"
            )
        for name in ("offset", "duration", "language"):
            if getattr(self.input, name) and not (self.task == "transcribe" and self.input.media):
                raise ValueError(f"input.{name} needs task: transcribe, and input.media")
        if self.input.id and not self.reads_records:
            raise ValueError("input.id names a field of a manifest, so it needs input.media")
        if self.clean and self.task != "transcribe":
            raise ValueError("clean is only for task: transcribe")
        if isinstance(self.backend, RemoteSettings):
            self.backend.wire(self.task, self.input.media)
        return self

    @property
    def managed(self) -> CloudBatchSettings | None:
        return self.backend if isinstance(self.backend, CloudBatchSettings) else None

    @property
    def endpoint(self) -> EndpointSettings | None:
        return self.backend if isinstance(self.backend, EndpointSettings) else None

    @property
    def has_media(self) -> bool:
        return has_media(self.task, self.input.media)

    @property
    def reads_records(self) -> bool:
        """Whether a row is a record, and not a whole media file."""
        return self.task == "predict" or self.input.media is not None or self.input.prepared
