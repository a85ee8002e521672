"""Preprocessing of records. A record's media, if it has any, stays undecoded."""

import json
from dataclasses import dataclass
from typing import Any, NoReturn

from shardwork.connectors.errors import FatalError
from shardwork.connectors.media import Media
from shardwork.inference.media.raw import check_size, read_whole
from shardwork.inference.rows import Answer, RowInput
from shardwork.inference.settings import MediaLimits


@dataclass(frozen=True, slots=True)
class UnreadRecord:
    """A record whose media is read only when its batch comes up."""

    record: dict[str, Any]
    field: str
    media: Media

    def read(self) -> dict[str, Any]:
        with self.media.open() as file:
            return {**self.record, self.field: file.read()}


@dataclass(frozen=True)
class RecordPreprocessor:
    """Gives the record itself, with the media's bytes in its media field."""

    limits: MediaLimits

    def encode(self, row: RowInput, media: Media | None, byte_budget: int) -> tuple[Any, int]:
        if media is None or row.media_field is None:
            return row.record, 0
        with media.open() as file:
            size = file.seek(0, 2)
        check_size(size)
        record = {**row.record, row.media_field: None}
        if size <= byte_budget:
            return UnreadRecord(record, row.media_field, media).read(), 0
        return UnreadRecord(record, row.media_field, media.without_cache()), 0


def pack(row: RowInput, media: Media | None, limits: MediaLimits) -> tuple[bytes | None, Answer]:
    """The media's bytes, and the rest of the record as JSON."""
    record = {**row.record, row.media_field: None} if row.media_field else row.record

    def refuse(value: object) -> NoReturn:
        raise FatalError(
            f"`prepare` keeps a record as JSON, which has no {type(value).__name__}. Run the job "
            f"on the Parquet files themselves. The fields are {list(record)[:30]}."
        )

    data = read_whole(media) if media else None
    return data, {"record": json.dumps(record, default=refuse)}
