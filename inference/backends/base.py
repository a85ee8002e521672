"""The contract between the engine and a backend. A backend knows nothing of Ray or Parquet."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import starmap
from typing import Any, Protocol, runtime_checkable

import pyarrow as pa

from shardwork.inference.settings import BackendSettings, MediaLimits
from shardwork.inference.tasks.base import Answer, LocalPreprocessor, Preprocessor


@dataclass(frozen=True)
class BackendCheck:
    """What the driver learns of a backend without loading its model."""

    columns: pa.Schema = field(default_factory=lambda: pa.schema([]))
    """Those beyond the task's own."""
    commit: str | None = None
    """The hub commit to pin."""
    memory: int = 0
    """Roughly the bytes that one worker needs on a CPU, where that is known."""
    settings: BackendSettings | None = None
    """For this run's workers, where the check has found out more than the job says."""


class Model(Protocol):
    """A backend once loaded, in one worker."""

    @property
    def batch_size(self) -> int: ...

    def __call__(self, items: Sequence[Any]) -> Sequence[Answer]:
        """One answer per item, in order. Raising fails the batch, which the engine then splits."""


class Backend(Protocol):
    def check(self, commit: str | None) -> BackendCheck:
        """Raise SetupError if the backend cannot work. `commit` is an earlier run's pin."""

    def task(self, limits: MediaLimits, commit: str | None) -> Preprocessor:
        """How the CPU stage is to encode rows for this backend."""


@runtime_checkable
class LocalBackend(Backend, Protocol):
    def task(self, limits: MediaLimits, commit: str | None) -> LocalPreprocessor: ...

    def load(self, commit: str | None, threads: int, gpu: bool) -> Model: ...


def answered(model: Model, task: LocalPreprocessor, items: Sequence[Any]) -> list[Answer]:
    answers = model(items)
    if strange := [kind for kind in set(map(type, answers)) if not issubclass(kind, dict)]:
        raise TypeError(f"each answer must be a dict, not {strange[0].__name__}")
    return list(starmap(task.complete, zip(items, answers, strict=True)))
