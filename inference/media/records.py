"""Preprocessing of records. A record's media, if it has any, stays undecoded."""

import copy
import json
from dataclasses import dataclass
from typing import Any, NoReturn

from shardwork.connectors.errors import FatalError
from shardwork.connectors.field_paths import with_field
from shardwork.connectors.media import EmbeddedMedia, Media
from shardwork.inference.media.raw import check_size, read_whole
from shardwork.inference.rows import Answer, Preprocessor, RowInput
from shardwork.inference.settings import MediaLimits


@dataclass(frozen=True, slots=True)
class RecordItem:
    """A record with its media, which is read now or only when its batch comes up."""

    record: dict[str, Any]
    field: str = ""
    media: Media | None = None
    size: int = 0
    """Of the media."""

    @property
    def nbytes(self) -> int:
        return self.size if isinstance(self.media, EmbeddedMedia) else 0

    def read(self) -> dict[str, Any]:
        """A copy of the record, with the media's bytes in its media field."""
        record = copy.deepcopy(self.record)
        if self.media:
            return with_field(record, self.field, read_whole(self.media))
        return record


@dataclass(frozen=True)
class RecordPreprocessor:
    """Makes a `RecordItem` of a row."""

    limits: MediaLimits

    def encode(
        self, row: RowInput, media: Media | None, byte_budget: int
    ) -> tuple[RecordItem, int]:
        if media is None or row.media_field is None:
            return RecordItem(row.record), 0
        with media.open() as file:
            size = file.seek(0, 2)
        check_size(size)
        held = EmbeddedMedia(read_whole(media)) if size <= byte_budget else media.without_cache()
        return RecordItem(
            with_field(row.record, row.media_field, None), row.media_field, held, size
        ), 0


@dataclass(frozen=True, slots=True)
class DecodedRecord:
    """A record, and the item of the audio or image in one of its fields."""

    record: dict[str, Any]
    field: str
    item: Any

    @property
    def nbytes(self) -> int:
        return int(self.item.nbytes)


@dataclass(frozen=True)
class DecodingPreprocessor:
    """Makes a `DecodedRecord` of a row."""

    of_media: Preprocessor
    field: str

    def encode(
        self, row: RowInput, media: Media | None, byte_budget: int
    ) -> tuple[DecodedRecord, int]:
        item, sort_key = self.of_media.encode(row, media, byte_budget)
        return DecodedRecord(with_field(row.record, self.field, None), self.field, item), sort_key


def pack(row: RowInput, media: Media | None, limits: MediaLimits) -> tuple[bytes | None, Answer]:
    """The media's bytes, and the rest of the record as JSON."""
    record = with_field(row.record, row.media_field, None) if row.media_field else row.record

    def refuse(value: object) -> NoReturn:
        raise FatalError(
            f"`prepare` keeps a record as JSON, which has no {type(value).__name__}. Run the job "
            f"on the Parquet files themselves. The fields are {list(record)[:30]}."
        )

    data = read_whole(media) if media else None
    return data, {"record": json.dumps(record, default=refuse)}
