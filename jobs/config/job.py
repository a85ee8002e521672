"""The job: every setting with its type, default and description."""

import os
import re
from functools import cache
from typing import TYPE_CHECKING, Annotated, Any, Self, Union

from pydantic import (
    BeforeValidator,
    Field,
    ModelWrapValidatorHandler,
    PlainValidator,
    PrivateAttr,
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
from shardwork.inference.settings import MayChange, Settings
from shardwork.inference.steps.base import Step, StepPins
from shardwork.inference.steps.chain import Steps
from shardwork.inference.steps.clean import CLEANERS, CleanStep
from shardwork.inference.steps.registry import STEPS, parse_step
from shardwork.inference.tasks.registry import TASKS, load_task, task_names
from shardwork.inference.user_code import is_reference
from shardwork.inference.user_objects import Objects
from shardwork.jobs.config.input import Input, Location, one_or_many, path_as_text
from shardwork.jobs.config.objects import with_references
from shardwork.jobs.config.sections import Container, Limits, Resources
from shardwork.jobs.config.storage import StorageByPrefix, access_by_prefix

if TYPE_CHECKING:
    from shardwork.inference.tasks.base import Task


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
    settings = {key: path_as_text(value) for key, value in given.items()}
    return chosen.model_validate({"type": chosen.model_fields["type"].default, **settings})


class Job(Settings):
    """A job, with the same keys as a job file."""

    task: str = Field(
        description="What to compute for each row.", json_schema_extra={"enum": list(TASKS)}
    )
    input: Input = Field(description="The corpus. A string or list is short for `{uri: ...}`.")
    output: Annotated[Location, MayChange] = Field(
        description="The output folder, or `{uri: ..., partition_by: [...]}`."
    )
    partition_by: Annotated[list[str], BeforeValidator(one_or_many)] = Field(
        [],
        description="Written under `output`: the `key=value` folders of the input that the output "
        "is to have too.",
    )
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
    clean: Annotated[list[str], BeforeValidator(one_or_many)] = Field(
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
        BeforeValidator(one_or_many),
    ] = Field([], description="What is done to each row after the backend and `clean`, in order.")
    drop: Annotated[list[str], BeforeValidator(one_or_many)] = Field(
        [], description="Columns that the steps see, and that are never written."
    )
    container: Annotated[Container, MayChange] = Container()
    storage: Annotated[StorageByPrefix, MayChange] = Field(
        {}, description="How to reach the stores, by URL prefix. The longest prefix applies."
    )

    _objects: Objects = PrivateAttr({})

    @model_validator(mode="wrap")
    @classmethod
    def _from_long_forms(cls, given: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        if not isinstance(given, dict):
            return validate(given)
        objects: Objects = {}
        job = validate(with_references(with_flat_output(given), objects))
        job._objects = objects
        return job

    @field_validator("partition_by")
    @classmethod
    def _folder_keys(cls, keys: list[str]) -> list[str]:
        if len(set(keys)) < len(keys) or not all(
            re.fullmatch(r"[^\W_][\w-]*", key) for key in keys
        ):
            raise ValueError("name each key once, in letters, digits, _ and -, such as [date]")
        return keys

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
        if self.input.kind not in (None, task.media.name):
            raise ValueError(f"input.kind: task: {task.name} reads {task.media.name}")
        if self.input.text and task.media.name != "text":
            raise ValueError(
                f"input.text is only for task: {task_names(lambda other: other.of_text)}"
            )
        if self.input.id and not self.reads_records:
            raise ValueError(
                "input.id names a field of a manifest, so it needs input.media"
                + (" or input.text" if task.of_text else "")
            )
        if self.clean and not task.can_clean:
            raise ValueError(f"clean is only for task: {task_names(lambda other: other.can_clean)}")
        self.backend.check_task(task, self.input.media)
        if self.limits.max_cost:
            self.backend.check_budget(task, self.input.media)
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
        is_of_a_job = given.prepared or given.output is not None
        return task_of(self).media.is_record or given.media is not None or is_of_a_job


def task_of(job: Job) -> "Task":
    return task_reading(job.task, job.input.kind, job.input.media, job.input.text)


@cache
def task_reading(name: str, kind: str | None, media: str | None, text: str | None) -> "Task":
    return load_task(name).for_input(kind, media, text)


def with_flat_output(settings: dict[str, Any]) -> dict[str, Any]:
    """The settings with `output` as a URI alone, and what else it has beside it."""
    output = settings.get("output")
    if not isinstance(output, dict):
        return settings
    if "uri" not in output or output.keys() - {"uri", "partition_by"}:
        raise ValueError("output: write it as a folder, or as {uri: ..., partition_by: [...]}")
    return settings | {"output" if key == "uri" else key: value for key, value in output.items()}


def objects_of(job: Job) -> Objects:
    return job._objects


def with_objects(job: Job, objects: Objects) -> Job:
    """For a job that was built from the settings of another, which hold only names."""
    job = job.model_copy()
    job._objects = objects
    return job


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
        objects=job._objects,
    )
    return job.backend.build(context)


def build_steps(
    job: Job, stores: Stores | None = None, folder: str | None = None, pins: StepPins | None = None
) -> Steps:
    """The job's `clean` and `steps`. The arguments are as for `build_backend`."""
    steps: list[tuple[str, Step]] = [("clean", CleanStep(name=name)) for name in job.clean]
    steps += [(f"steps.{number}", step) for number, step in enumerate(job.steps)]
    stores = stores or Stores(storage=access_by_prefix(job.storage))
    folder = folder or os.getcwd()
    return Steps(steps, stores, folder, job.quotes_rows, pins or StepPins(), job._objects)


def with_plain_items(job: Job) -> Job:
    """The job for reading rows as a user's class would get them. Its backend cannot be loaded."""
    return job.model_copy(update={"backend": PythonSettings.model_construct(class_="")})


def same_backend(job: Job, stored: dict[str, Any]) -> bool:
    """Whether a job has the `backend.type` of these stored settings."""
    return bool(stored["backend.type"] == job.backend.type)


def with_absolute_paths(job: Job) -> Job:
    """The job with full URIs, so that it means the same in any directory and on any node."""
    input: dict[str, Any] = {"uri": [uris.absolute(uri) for uri in job.input.uri]}
    for name in ("root", "output", "media_root"):
        if place := getattr(job.input, name):
            input[name] = uris.absolute(place)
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
