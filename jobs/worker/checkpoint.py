"""Keeps a unit's finished rows across restarts, so that it ends even if no worker outlasts it."""

from contextlib import suppress

from shardwork.connectors.errors import FatalError, StoreError
from shardwork.connectors.parts import read_part, write_part
from shardwork.jobs.messages import RunContext
from shardwork.jobs.worker.write import PartBuilder


class Checkpoint:
    """A unit's rows so far, in the run's own folder. Losing it only means running them again."""

    def __init__(self, context: RunContext, unit: str, part: PartBuilder) -> None:
        self._stores = context.output.stores
        self._uri = f"{context.staging}/checkpoint-{unit}"
        self._part = part

    def restore(self) -> None:
        with suppress(FatalError, StoreError):
            self._part.restore(read_part(self._stores, self._uri))

    def save(self) -> None:
        if (table := self._part.settled_rows()) is not None:
            with suppress(StoreError):
                write_part(self._stores, self._uri, table)


class SaveSchedule:
    """When a worker saves checkpoints: never, until it is given work that has crashed.

    The intervals then grow with its age, so saving costs little and a crash loses at most a fifth.
    """

    def __init__(self) -> None:
        self._calls = 0
        self._due: int | None = None

    def begin(self) -> None:
        self._calls, self._due = 0, 1

    def is_due(self) -> bool:
        """Count one more call."""
        self._calls += 1
        if self._due is None or self._calls < self._due:
            return False
        self._due = self._calls + max(self._calls // 4, 1)
        return True
