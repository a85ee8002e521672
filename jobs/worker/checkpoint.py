"""Keeps a unit's finished rows across restarts, so that it ends even if no worker outlasts it."""

import base64
from contextlib import suppress

import pyarrow as pa
from cryptography.fernet import Fernet, InvalidToken

from shardwork.connectors.errors import StoreError
from shardwork.jobs.messages import RunContext
from shardwork.jobs.worker.write import PartBuilder


class Checkpoint:
    """A unit's rows so far, in the run's own folder. Losing it only means running them again.

    It is encrypted, since it may hold text that a step is yet to redact.
    """

    def __init__(self, context: RunContext, unit: str, part: PartBuilder) -> None:
        self.saved: list[str] = []
        """Its URI, once it has been written."""
        self._stores = context.output.stores
        self._uri = f"{context.staging}/checkpoint-{unit}"
        self._cipher = Fernet(base64.urlsafe_b64encode(context.checkpoint_key))
        self._part = part

    def restore(self) -> None:
        with suppress(InvalidToken, StoreError):
            data = self._cipher.decrypt(self._stores.read(self._uri))
            self._part.restore(pa.ipc.open_stream(data).read_all())

    def save(self) -> None:
        if (table := self._part.progress()) is None:
            return
        sink = pa.BufferOutputStream()
        options = pa.ipc.IpcWriteOptions(compression="zstd", use_threads=False)
        with pa.ipc.new_stream(sink, table.schema, options=options) as writer:
            writer.write_table(table)
        with suppress(StoreError):
            self._stores.write(self._uri, self._cipher.encrypt(sink.getvalue().to_pybytes()))
            self.saved = [self._uri]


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
