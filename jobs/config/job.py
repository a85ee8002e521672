"""The job: every setting with its type, default and description."""

import os
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self, Union

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PlainValidator,
    PositiveFloat,
    PositiveInt,
    SerializeAsAny,
    field_validator,
    model_validator,
)
from pydantic_core import PydanticCustomError

from shardwork.connectors import uris
from shardwork.connectors.stores.client import Stores
from shardwork.inference.backends.base import Backend, BackendContext, BackendSettings
from shardwork.inference.backends.cloud_batch import CloudBatchSettings
from shardwork.inference.backends.endpoint import EndpointSettings
from shardwork.inference.backends.python import PythonSettings
from shardwork.inference.backends.registry import BACKENDS
from shardwork.inference.backends.torch import TorchSettings
from shardwork.inference.settings import MayChange, ServingLimits, Settings
from shardwork.inference.steps.base import Step, StepPins
from shardwork.inference.steps.chain import Steps
from shardwork.inference.steps.clean import CLEANERS, CleanStep
from shardwork.inference.steps.registry import STEPS, parse_step
from shardwork.inference.tasks.registry import TASKS, load_task, task_names
from shardwork.inference.user_code import is_reference
from shardwork.jobs.config.storage import StorageByPrefix, access_by_prefix

if TYPE_CHECKING:
    from shardwork.inference.tasks.base import Task


def _path_as_text(value: object) -> object:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _one_or_many(value: object) -> object:
    return [value] if isinstance(value, str | os.PathLike) else value


Location = Annotated[str, Field(min_length=1), BeforeValidator(_path_as_text)]


def backend_class(given: Any) -> type[BackendSettings]:
    """The settings class for a `backend` section. Its `type` is torch, or python with a `class`."""
    name = given.get("type", "python" if "class" in given else "torch")
    if not isinstance(name, str) or name not in BACKENDS:
        raise PydanticCustomError("unknown_backend", f"type must be one of {', '.join(BACKENDS)}")
    return BACKENDS[name]


def _backend_settings(given: object) -> BackendSettings:
    if isinstance(given, BackendSettings):
        return given
    if not isinstance(given, dict):
        raise PydanticCustomError("model_type", "Input should be a mapping of settings")
    chosen = backend_class(given)
    settings = {key: _path_as_text(value) for key, value in given.items()}
    return chosen.model_validate({"type": chosen.model_fields["type"].default, **settings})


class Input(Settings):
    """The `input` section: where the corpus is, and how its rows are read."""

    uri: Annotated[list[Location], BeforeValidator(_one_or_many), MayChange] = Field(
        min_length=1, description="A folder, a glob, a file, or a list of them."
    )
    root: Location | None = Field(
        None,
        description="The folder that default ids are relative to. Default: the deepest that holds "
        "every `uri`.",
    )
    media: str | None = Field(
        None, description="The field with each row's media: a path, a URI or bytes."
    )
    id: str | None = Field(None, description="The field with each row's id.")
    offset: str | None = Field(None, description="The field with the slice's start, in seconds.")
    duration: str | None = Field(None, description="The field with the slice's length, in seconds.")
    language: str | None = Field(
        None, description="The field with each row's language. It overrides the backend's."
    )
    audio_track: NonNegativeInt | None = Field(
        None,
        description="Which audio track of each file to read, from 0. Default: the one that the "
        "file marks as its default.",
    )
    keep: Annotated[list[str] | dict[str, str], BeforeValidator(_one_or_many)] = Field(
        [], description="Fields or `key=value` folders to copy to the output as `input_<name>`."
    )
    on_change: Annotated[Literal["stop", "replace", "keep"], MayChange] = Field(
        "stop", description="What to do about a file that changed after its rows were written."
    )
    prepared: bool = Field(
        False, description="Whether `uri` is the output of `prepare`. A run detects this."
    )


class Resources(Settings):
    """The `resources` section: where workers run, how many there are, and what each gets."""

    executor: Literal["auto", "local", "ray"] = Field(
        "auto",
        description="`local` is worker processes on this machine's CPUs. `auto` is `ray` if a Ray "
        "is there or the job gets a GPU, and otherwise `local`.",
    )
    workers: PositiveInt | tuple[PositiveInt, PositiveInt] | None = Field(
        None,
        description="Copies of the model: a number, or `[min, max]`. Default: as many as the "
        "cluster holds.",
    )
    gpus_per_worker: NonNegativeFloat | None = Field(
        None,
        description="Default: 1 if there are GPUs. With 0.5, two workers share a GPU and its "
        "memory.",
    )
    cpus_per_worker: NonNegativeFloat | None = Field(
        None, description="Cores for each worker, and its number of torch threads."
    )
    unit_rows: PositiveInt | None = Field(
        None,
        description="Rows in a unit, for files not yet planned. Default: by task, backend, device "
        "and corpus size.",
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
    """The `limits` section: when a row fails, and when a run stops."""

    max_failure_rate: float = Field(
        0.1,
        ge=0,
        le=1,
        description="The share of failed rows above which a run exits 3. 1 also turns off "
        "fail-fast.",
    )
    outage_timeout: PositiveFloat = Field(
        600, description="Seconds to wait for a failing store or endpoint before stopping."
    )
    cluster_timeout: NonNegativeFloat = Field(
        1800,
        description="Seconds to wait for capacity for the minimum number of workers.",
    )
    max_requests: PositiveInt | None = Field(
        None, description="Maximum requests that one run sends to an endpoint, retries included."
    )

    @property
    def fail_fast(self) -> bool:
        """Whether a run whose first rows all fail stops, and leaves them pending."""
        return self.max_failure_rate < 1


class Container(Settings):
    """The `container` section, for `render container`."""

    server: Literal["shardwork", "sagemaker"] = Field(
        "shardwork", description="Shardwork's server, or handlers for SageMaker's PyTorch image."
    )
    base_image: str | None = Field(
        None,
        pattern=r"^[\w][\w./:@-]*$",
        description="Needs Python 3.11 or later, with pip; torch brings its own CUDA. Default: "
        "`python:<this version>-slim`.",
    )
    requirements: list[Annotated[str, Field(pattern=r"^[^\r\n]+$")]] = Field(
        [], description="More lines for requirements.txt, beyond what your modules import."
    )
    include: list[Location] = Field(
        [],
        description="More files or folders to copy in, such as weights, or modules imported late.",
    )


class Job(Settings):
    """A job, with the same keys as a job file."""

    task: str = Field(
        description="What to compute for each row.", json_schema_extra={"enum": list(TASKS)}
    )
    input: Input = Field(description="The corpus. A string or list is short for `{uri: ...}`.")
    output: Annotated[Location, MayChange] = Field(description="The output folder.")
    backend: SerializeAsAny[
        Annotated[
            BackendSettings,
            PlainValidator(_backend_settings, json_schema_input_type=Union[*BACKENDS.values()]),
        ]
    ] = Field(
        TorchSettings(),
        description="The model or service to run. Its `type` defaults to `torch`, or to `python` "
        "if it has a `class`.",
    )
    resources: Annotated[Resources, MayChange] = Resources()
    limits: Annotated[Limits, MayChange] = Limits()
    clean: Annotated[list[str], BeforeValidator(_one_or_many)] = Field(
        [],
        description="Functions applied to a transcript's `text`: built in, or `module:function`.",
    )
    steps: Annotated[
        list[
            SerializeAsAny[
                Annotated[
                    Step,
                    PlainValidator(parse_step, json_schema_input_type=Union[str, *STEPS.values()]),
                ]
            ]
        ],
        BeforeValidator(_one_or_many),
    ] = Field([], description="What is done to each row after the backend and `clean`, in order.")
    drop: Annotated[list[str], BeforeValidator(_one_or_many)] = Field(
        [], description="Columns that the steps see, and that are never written."
    )
    container: Annotated[Container, MayChange] = Container()
    storage: Annotated[StorageByPrefix, MayChange] = Field(
        {}, description="How to reach the stores, by URL prefix. The longest prefix applies."
    )

    @field_validator("task")
    @classmethod
    def _known_task(cls, name: str) -> str:
        if name not in TASKS:
            *others, last = map(repr, TASKS)
            raise ValueError(f"should be {', '.join(others)} or {last}")
        return name

    @field_validator("clean")
    @classmethod
    def _known_cleaners(cls, steps: list[str]) -> list[str]:
        if unknown := [step for step in steps if step not in CLEANERS and not is_reference(step)]:
            raise ValueError(f"{unknown[0]} is not one of {', '.join(CLEANERS)} or module:function")
        return steps

    @field_validator("input", mode="before")
    @classmethod
    def _short_input(cls, value: object) -> object:
        return {"uri": value} if isinstance(value, str | os.PathLike | list | tuple) else value

    @model_validator(mode="after")
    def _sections_agree(self) -> Self:
        task = task_of(self)
        for name in ("offset", "duration", "language"):
            if getattr(self.input, name) and not (task.media.is_timed and self.input.media):
                tasks = task_names(lambda other: other.media.is_timed)
                raise ValueError(f"input.{name} needs task: {tasks}, and input.media")
        if self.input.audio_track is not None and not task.media.is_timed:
            tasks = task_names(lambda other: other.media.is_timed)
            raise ValueError(f"input.audio_track needs task: {tasks}")
        if self.input.id and not self.reads_records:
            raise ValueError("input.id names a field of a manifest, so it needs input.media")
        if self.clean and not task.can_clean:
            raise ValueError(f"clean is only for task: {task_names(lambda other: other.can_clean)}")
        self.backend.check_task(task, self.input.media)
        for number, step in enumerate(self.steps):
            try:
                step.check_job(task.columns.names, list(self.input.keep))
            except ValueError as error:
                raise ValueError(f"steps.{number}: {error}") from None
        if self.backend.names_speakers and any(step.adds_speakers for step in self.steps):
            raise ValueError("backend.channel_names and a speakers step both name the speakers")
        backend = self.backend.with_defaults(task)
        # The job is frozen for everyone else.
        vars(self)["backend"] = backend.with_word_times() if self.has_speakers else backend
        return self

    @property
    def has_speakers(self) -> bool:
        return self.backend.names_speakers or any(step.adds_speakers for step in self.steps)

    @property
    def quotes_rows(self) -> bool:
        """Whether a message may quote an answer. `steps` and `drop` may be there to remove it."""
        return not (self.steps or self.drop)

    @property
    def paths(self) -> dict[str, str]:
        """The settings that name models' files, which workers read."""
        paths = {f"backend.{name}": path for name, path in self.backend.paths().items()}
        of_steps = {f"steps.{n}.model": step.model_path for n, step in enumerate(self.steps)}
        return paths | {name: path for name, path in of_steps.items() if path}

    @property
    def managed(self) -> CloudBatchSettings | None:
        """The backend's settings, if it is a batch service."""
        return self.backend if isinstance(self.backend, CloudBatchSettings) else None

    @property
    def endpoint(self) -> EndpointSettings | None:
        """The backend's settings, if it is an online endpoint."""
        return self.backend if isinstance(self.backend, EndpointSettings) else None

    @property
    def has_media(self) -> bool:
        return task_of(self).has_media(self.input.media)

    @property
    def reads_records(self) -> bool:
        """Whether a row is a record, and not a whole media file."""
        given = self.input
        return task_of(self).media.is_record or given.media is not None or given.prepared


def task_of(job: Job) -> "Task":
    return load_task(job.task)


def build_backend(
    job: Job, stores: Stores | None = None, folder: str | None = None
) -> Backend[Any]:
    """The job's backend. `folder` is the driver's current directory, which by default this is."""
    context = BackendContext(
        task=task_of(job),
        media_field=job.input.media,
        reads_records=job.reads_records,
        limits=job.limits,
        stores=stores or Stores(storage=access_by_prefix(job.storage)),
        folder=folder or os.getcwd(),
        requires_gpu=bool(job.resources.gpus_per_worker),
        quotes_rows=job.quotes_rows,
    )
    return job.backend.build(context)


def build_steps(
    job: Job, stores: Stores | None = None, folder: str | None = None, pins: StepPins | None = None
) -> Steps:
    """The job's `clean` and `steps`. The arguments are as for `build_backend`."""
    steps: list[tuple[str, Step]] = [("clean", CleanStep(name=name)) for name in job.clean]
    steps += [(f"steps.{number}", step) for number, step in enumerate(job.steps)]
    stores = stores or Stores(storage=access_by_prefix(job.storage))
    return Steps(steps, stores, folder or os.getcwd(), job.quotes_rows, pins or StepPins())


def with_plain_items(job: Job) -> Job:
    """The job for reading rows as a user's class would get them. Its backend cannot be loaded."""
    return job.model_copy(update={"backend": PythonSettings.model_construct(class_="")})


def same_backend(job: Job, stored: dict[str, Any]) -> bool:
    """Whether a job has the `backend.type` of these stored settings."""
    return bool(stored["backend.type"] == job.backend.type)


def with_absolute_paths(job: Job) -> Job:
    """The job with full URIs, so that it means the same in any directory and on any node."""
    input: dict[str, Any] = {"uri": [uris.absolute(uri) for uri in job.input.uri]}
    if job.input.root:
        input["root"] = uris.absolute(job.input.root)
    paths = {name: uris.absolute(path) for name, path in job.backend.paths().items()}
    update = {
        "input": job.input.model_copy(update=input),
        "output": uris.absolute(job.output),
        "backend": job.backend.model_copy(update=paths),
        "steps": [
            step.with_model(uris.absolute(step.model_path)) if step.model_path else step
            for step in job.steps
        ],
    }
    return job.model_copy(update=update)
