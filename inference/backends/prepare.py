"""The backend of `prepare`: it has no model, and answers a valid row with the row's own bytes."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

from shardwork.connectors.media import Media
from shardwork.inference.backends.base import (
    Answered,
    Backend,
    BackendCheck,
    BackendContext,
    BackendSettings,
    CrashGuard,
    Items,
    Profile,
    RowOutcome,
    Runner,
    WorkerEnv,
)
from shardwork.inference.rows import Answer, Preprocessor, RowInput
from shardwork.inference.unit_size import UnitSize

_BATCH_ROWS = 64


class PrepareSettings(BackendSettings):
    """What `prepare` puts in place of a job's own backend."""

    type: Literal["prepare"] = "prepare"

    def build(self, context: BackendContext) -> "PrepareBackend":
        return PrepareBackend(self, context)


class PrepareBackend(Backend[PrepareSettings]):
    """Does all its work in preprocessing."""

    @property
    def profile(self) -> Profile:
        return Profile(stores_input=True)

    def check(self, pin: str | None) -> BackendCheck:
        import pyarrow as pa

        from shardwork.connectors.parts import MEDIA

        packed = [(name, pa.string()) for name in self.context.task.media.packed_columns]
        return BackendCheck(pa.schema([(MEDIA, pa.large_binary()), *packed]))

    def unit_size(self, workers: int, gpu: bool) -> UnitSize:
        return UnitSize(256, 8192, 128 << 20, workers)

    def preprocessor(self, pin: str | None) -> Preprocessor:
        from shardwork.connectors.parts import MEDIA

        return _Packer(self.context, MEDIA)

    def open(self, env: WorkerEnv) -> Runner:
        return _PassThroughRunner()


@dataclass(frozen=True)
class _Packer:
    """The preprocessor whose item is already the row's answer."""

    context: BackendContext
    media_column: str

    def encode(self, row: RowInput, media: Media | None, byte_budget: int) -> tuple["_Packed", int]:
        data, columns = self.context.task.media.pack(row, media, self.context.limits)
        return _Packed({self.media_column: data, **columns}, len(data or b"")), 0


class _Packed(NamedTuple):
    """The item of a row that is being prepared."""

    answer: Answer
    nbytes: int


class _PassThroughRunner(Runner):
    """Answers each row with its item."""

    def run(self, items: Items, guard: CrashGuard) -> Iterator[RowOutcome]:
        for rows in items.batches(_BATCH_ROWS):
            yield Answered(rows, [item.answer for item in items.take(rows)])
