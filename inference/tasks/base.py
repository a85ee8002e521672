"""The record that defines a task. The engine and the backends know a task only through it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Protocol

import pyarrow as pa

from shardwork.inference.endpoints.api import TaskApi
from shardwork.inference.endpoints.requests import RequestEncoder
from shardwork.inference.media.kinds import DECODED, RECORD, MediaKind
from shardwork.inference.models.cpu import Cpu, Precision
from shardwork.inference.models.settings import ModelSettings
from shardwork.inference.models.source import ModelSource
from shardwork.inference.rows import Answer, Model, Preprocessor, RowInput
from shardwork.inference.settings import MediaLimits
from shardwork.inference.unit_size import UnitSize

if TYPE_CHECKING:
    from shardwork.inference.models.arithmetic import Arithmetic
    from shardwork.inference.models.files import ModelFiles

_MEDIA_BATCH_SIZE = 8


class ModelLoader(Protocol):
    """A module that checks and loads a task's models. `config` is the model's config.json."""

    def check(
        self,
        settings: ModelSettings,
        files: "ModelFiles",
        config: dict[str, Any],
        precision: Precision,
    ) -> int | None:
        """Raise SetupError if the model does not fit. Returns a CPU worker's bytes, if known."""

    def fast_precision(
        self, settings: ModelSettings, files: "ModelFiles", config: dict[str, Any], cpu: Cpu
    ) -> Precision:
        """What `dtype: auto` means in fast mode on this CPU."""

    def load(
        self,
        settings: ModelSettings,
        files: "ModelFiles",
        config: dict[str, Any],
        arithmetic: "Arithmetic",
    ) -> Model: ...


@dataclass(frozen=True)
class TorchSupport:
    """How the `torch` backend runs a task."""

    default_model: str
    settings: tuple[str, ...]
    """The backend's settings that apply only to this task."""
    loader: Callable[[], ModelLoader]
    """Imports the model code."""
    preprocessor: Callable[[ModelSource, MediaLimits], Preprocessor]
    exact_on_gpu: Precision = "float16"
    """What `dtype: auto` means there in exact mode."""


@dataclass(frozen=True)
class RemoteSupport:
    """How endpoints and batch services run a task."""

    encoder: Callable[[], type[RequestEncoder]]
    """Imports the class that writes a row's requests and reads their responses."""
    measured: tuple[str, ...] = ()
    """The columns that come from the input, which no response may set."""
    boxes: str | None = None
    """The column whose entry in `backend.response` may describe boxes."""
    columns: pa.Schema = field(default_factory=lambda: pa.schema([]))
    """What a response always adds to the task's columns."""


def _default_unit_size(gpu: bool, has_media: bool) -> UnitSize:
    if has_media:
        return UnitSize(16, 1024 if gpu else 256, 64 << 20)
    return UnitSize(16, 8192, 16 << 20)


def _answer_unchanged(item: Any, answer: Answer) -> Answer:
    return answer


def _no_parameters(parameters: Mapping[str, Any]) -> RowInput:
    return RowInput({})


@dataclass(frozen=True)
class Task:
    """What is asked of each row. With its first three fields, a user's class can run it."""

    name: str
    media: MediaKind
    columns: pa.Schema
    """The same with every backend. They are stored, so a released task's never change."""

    complete: Callable[[Any, Answer], Answer] = _answer_unchanged
    """Validates a local model's answer to an item, and adds the columns that the item gives."""
    batch_size: int = 64
    """The rows in one call of a user's class, unless the job says otherwise."""
    unit_size: Callable[[bool, bool], UnitSize] = _default_unit_size
    """For a local model, given whether it has a GPU and whether rows have media."""
    can_clean: bool = False
    """Whether `clean` applies to its `text`."""

    speaker_columns: pa.Schema | None = None
    """Its columns in a job that has speakers."""

    torch: TorchSupport | None = None
    remote: RemoteSupport | None = None
    api: TaskApi | None = None
    """In place of `remote`, for a task that only online endpoints run, with a body of its own."""

    of_text: "Task | None" = None
    """The task as it reads the field `input.text`."""
    only_kind: str | None = None
    """For a task that reads records: what their media is, if it cannot be anything."""

    read_parameters: Callable[[Mapping[str, Any]], RowInput] = _no_parameters
    """For `serve`: the input of a media row, from a request's parameters. Raises RowError."""
    served_answer: Callable[[RowInput, Answer], Answer] = _answer_unchanged
    """For `serve`: what is sent for a row, given its columns."""

    has_given_kind: bool = False
    """Whether its `media` is the job's `input.kind`, in place of records."""

    def for_input(self, kind: str | None, media: str | None, text: str | None) -> "Task":
        """The task as it reads a job's input, given these settings of that."""
        if text and self.of_text:
            return self.of_text
        if self.only_kind and (kind or media):
            kind = self.only_kind
        if not (kind and self.media.is_record):
            return self
        return replace(self, media=DECODED[kind], has_given_kind=True, batch_size=_MEDIA_BATCH_SIZE)

    @property
    def reads_whole_records(self) -> bool:
        return self.media == RECORD or self.has_given_kind

    def has_media(self, media_field: str | None) -> bool:
        """Whether rows have media, given the job's `input.media`."""
        return not self.media.is_record or media_field is not None
