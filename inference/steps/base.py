"""The protocol of a step. As with a backend, its settings are all that travels to a worker."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Self

from shardwork.connectors.errors import RowError
from shardwork.connectors.heartbeat import beat
from shardwork.connectors.stores.client import Stores
from shardwork.inference.pinned_files import FilesPin, PinnedFiles
from shardwork.inference.rows import Answer
from shardwork.inference.settings import SettingsWithSecrets

if TYPE_CHECKING:
    from pathlib import Path

    import pyarrow as pa

StepCall = Callable[[list[Any], list[Answer]], Sequence[Answer]]
"""A loaded step: from a batch's items and rows to its rows."""


class StepError(RowError):
    """A step's own verdict on a row. Its message holds none of the row's text."""

    def __init__(self, message: str) -> None:
        super().__init__("model_error", message)


@dataclass(frozen=True)
class StepPins:
    """The models that an output's steps keep to."""

    commits: Mapping[str, str] = field(default_factory=dict)
    """By `Step.hub_model`."""
    files: Mapping[str, FilesPin] = field(default_factory=dict)
    """By setting."""


@dataclass(frozen=True)
class StepContext:
    """What a step is told of its job and its process."""

    name: str
    """Its place in the job, such as `steps.0`."""
    stores: Stores
    folder: str
    """The driver's current directory, where the user's modules are."""
    pins: StepPins = field(default_factory=StepPins)
    import_timeout: float | None = None
    objects: Mapping[str, bytes] = field(default_factory=dict)
    """The pickles of the steps that workers cannot import."""


class Step(SettingsWithSecrets):
    """One entry of `steps`. A subclass gives `type` its one value."""

    type: str

    takes_items: ClassVar[bool] = False
    """Whether it reads the rows' media or records. Any other gets None for each item."""
    takes_batches: ClassVar[bool] = False
    adds_speakers: ClassVar[bool] = False

    @property
    def reference(self) -> str | None:
        """The user's code that it runs, as module:name."""
        return None

    @property
    def model_path(self) -> str | None:
        """The folder or bucket prefix of its model, if it has one there."""
        return None

    @property
    def hub_model(self) -> str | None:
        """The name and revision of its model, if it has one on the hub."""
        return None

    @property
    def packages(self) -> tuple[str, ...]:
        """The packages that a container needs for it."""
        return ()

    def with_model(self, path: str) -> Self:
        return self.model_copy(update={"model": path})

    def check_job(self, task_columns: Sequence[str], kept_fields: Sequence[str]) -> None:
        """Raise ValueError if it cannot follow a task that has these columns."""

    def check(self, context: StepContext) -> Sequence[pa.Field]:
        """Raise SetupError if it cannot be loaded here. Returns the columns that it adds."""
        return ()

    def commit(self, context: StepContext) -> str | None:
        """The commit of its `hub_model`."""
        return None

    def files(self, context: StepContext) -> list[PinnedFiles]:
        """The files at its `model_path`."""
        return []

    def model_folder(self, context: StepContext) -> Path | None:
        """Its model's files, for a container."""
        return None

    @abstractmethod
    def load(self, context: StepContext, threads: int, gpu: bool) -> StepCall: ...


def row_by_row(function: Callable[[Any, Answer], Answer]) -> StepCall:
    """The step that calls a function of one item and its row."""

    def call(items: list[Any], rows: list[Answer]) -> list[Answer]:
        changed = []
        for item, row in zip(items, rows, strict=True):
            beat()
            changed.append(function(item, row))
        return changed

    return call
