"""The contract between the engine and a backend. A backend knows nothing of Ray or Parquet."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import pyarrow as pa

from shardwork.connectors.stores import Stores
from shardwork.inference.settings import BackendSettings, MediaLimits, TaskName, TorchSettings
from shardwork.inference.tasks import Answer, Task


@dataclass(frozen=True)
class Checked:
    """What the driver learns of a backend without loading its model."""

    columns: pa.Schema = field(default_factory=lambda: pa.schema([]))
    """Those beyond the task's own."""
    commit: str | None = None
    """The hub commit to pin."""
    memory: int = 0
    """Roughly the bytes that one worker needs on a CPU, where that is known."""


class Model(Protocol):
    """A backend once loaded, in one worker."""

    @property
    def batch_size(self) -> int: ...

    def __call__(self, items: Sequence[Any]) -> Sequence[Answer]:
        """One answer per item, in order. Raising fails the batch, which the engine then splits."""


class Backend(Protocol):
    def check(self, commit: str | None) -> Checked:
        """Raise SetupError if the backend cannot work. `commit` is an earlier run's pin."""

    def task(self, limits: MediaLimits, commit: str | None) -> Task:
        """How the CPU stage is to encode rows for this backend."""

    def load(self, commit: str | None, threads: int, gpu: bool) -> Model: ...


def backend_for(settings: BackendSettings, task: TaskName, stores: Stores, folder: str) -> Backend:
    """`folder` is the driver's current directory."""
    if isinstance(settings, TorchSettings):
        from shardwork.inference.torch_backend import TorchBackend

        return TorchBackend(settings, task, stores)
    from shardwork.inference.python_backend import PythonBackend

    return PythonBackend(settings, task, folder)
