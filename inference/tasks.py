"""The tasks: their columns, and how each turns a row into an item for a backend."""

from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import numpy as np
import pyarrow as pa

from shardwork.connectors.errors import RowError
from shardwork.connectors.media import Media
from shardwork.inference.audio.recording import RATE, Recording, Samples
from shardwork.inference.settings import TaskName

MAX_MEDIA_BYTES = 1 << 30
"""The most that `predict` hands to a model as one row's bytes."""

_CARRIED_SAMPLES = 10 * 60 * RATE

_WORD = pa.struct([("start", pa.float64()), ("end", pa.float64()), ("text", pa.string())])
_SEGMENT = pa.struct([*_WORD, ("channel", pa.int32()), ("words", pa.list_(_WORD))])

COLUMNS: dict[TaskName, pa.Schema] = {
    "transcribe": pa.schema(
        [
            ("text", pa.string()),
            ("language", pa.string()),
            ("duration", pa.float64()),
            ("confidence", pa.float64()),
            ("segments", pa.list_(_SEGMENT)),
        ]
    ),
    "predict": pa.schema([]),
}

Answer = dict[str, Any]


@dataclass(slots=True)
class Request:
    """What a row asks of its task."""

    record: dict[str, Any]
    media_field: str | None = None
    offset: float = 0.0
    duration: float | None = None
    language: str | None = None


class Task(Protocol):
    def encode(self, request: Request, media: Media | None, room: int) -> tuple[Any, int]:
        """Validate a row, and give its item and how much work it is.

        An item that would take more than `room` bytes refers to its media instead.
        """

    def complete(self, item: Any, answer: Answer) -> Answer:
        """Add the columns that do not come from the model."""


@dataclass(frozen=True)
class Transcribe:
    max_seconds: float

    def encode(self, request: Request, media: Media | None, room: int) -> tuple[Recording, int]:
        from shardwork.inference.audio.decoding import Slice, decode

        assert media is not None
        part = Slice(request.offset, request.duration)
        most = min(_CARRIED_SAMPLES, room // 4)
        blocks: list[Samples] = [np.empty(0, np.float32)]
        length = 0
        # Long audio is decoded to its end too, so that no model time goes to a broken file.
        for block in decode(media, part, self.max_seconds):
            length += len(block)
            if length <= most:
                blocks.append(block)
        if length <= most:
            return Recording(length, request.language, np.concatenate(blocks)), length
        again = partial(decode, media.lightened(), part, self.max_seconds)
        return Recording(length, request.language, again), length

    def complete(self, item: Recording, answer: Answer) -> Answer:
        return {"language": item.language, **answer, "duration": item.seconds}


@dataclass(frozen=True, slots=True)
class UnreadRecord:
    """A record whose media is read only when its batch comes up."""

    record: dict[str, Any]
    field: str
    media: Media

    def read(self) -> dict[str, Any]:
        with self.media.open() as file:
            return {**self.record, self.field: file.read()}


class Predict:
    def encode(self, request: Request, media: Media | None, room: int) -> tuple[Any, int]:
        if media is None or request.media_field is None:
            return request.record, 0
        with media.open() as file:
            size = file.seek(0, 2)
        if size > MAX_MEDIA_BYTES:
            raise RowError("too_large", f"The media is over {MAX_MEDIA_BYTES >> 30} GiB.")
        record = {**request.record, request.media_field: None}
        if size <= room:
            return UnreadRecord(record, request.media_field, media).read(), 0
        return UnreadRecord(record, request.media_field, media.lightened()), 0

    def complete(self, item: Any, answer: Answer) -> Answer:
        return answer
