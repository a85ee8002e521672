"""A row as tasks and backends see it: its input, the item made from that, and its answer."""

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias, runtime_checkable

from shardwork.connectors.errors import RowError
from shardwork.connectors.media import Media

if TYPE_CHECKING:
    import pyarrow as pa

Answer = dict[str, Any]
"""A row's result, by column."""

Answers: TypeAlias = "Sequence[Answer] | pa.RecordBatch"
"""A batch's results. A record batch has exactly the backend's columns."""


class BadAnswer(RowError):
    """A reply that has been paid for and cannot be used. Its row fails, and keeps the evidence."""

    def __init__(self, message: str, evidence: Answer) -> None:
        super().__init__("bad_response", message)
        self.evidence = evidence


def kept_column(name: str, columns: Container[str]) -> str:
    """The column that holds a kept field, among these. Only a key that has a dot keeps it."""
    column = f"input_{name}"
    return column if column in columns else column.replace(".", "_")


@dataclass(slots=True)
class RowInput:
    """What one row gives its task, apart from the media itself."""

    record: dict[str, Any]
    media_field: str | None = None
    offset: float = 0.0
    duration: float | None = None
    language: str | None = None
    threshold: float | None = None
    """In place of the model's own. Only a request to `serve` sets it."""
    audio_track: int | None = None
    text_field: str | None = None


class Preprocessor(Protocol):
    """The CPU work that turns a row into the item that a backend takes."""

    def encode(self, row: RowInput, media: Media | None, byte_budget: int) -> tuple[Any, int]:
        """Validate a row, and return its item and a sort key. Rows with close keys share a batch.

        An item says in `nbytes` how much media it holds. One that would exceed `byte_budget`
        refers to its media instead. One that holds only the start of its row has `is_truncated`.
        """


def is_truncated(item: object) -> bool:
    return bool(getattr(item, "is_truncated", False))


Spill = Callable[[bytes], Callable[[], bytes]]
"""Stores bytes where a worker can read them, and returns the function that does."""


class UnitEncoder(Preprocessor, Protocol):
    """The preprocessor of one unit, whose items are complete only after `finish`."""

    decoded_bytes: int
    """Of all its rows so far, whether their items hold them or not."""

    def finish(self) -> None: ...


@runtime_checkable
class UnitPreprocessor(Protocol):
    """A preprocessor that is quicker on a whole unit than row by row."""

    def for_unit(self, spill: Spill | None) -> UnitEncoder:
        """With `spill`, what exceeds the byte budget goes there, so the worker decodes nothing."""


class Model(Protocol):
    """A loaded model, in the process that calls it."""

    @property
    def batch_size(self) -> int: ...

    def __call__(self, items: Any) -> Answers:
        """One answer per item, in order. If it raises, the batch is bisected.

        It must not change the items that a preprocessor has made, since it may get them again.
        """
