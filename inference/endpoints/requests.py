"""A row as an endpoint is sent it: in one portion or, where that would be too big, in several."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import filetype

from shardwork.connectors.endpoints.calls import Call
from shardwork.connectors.errors import FatalError, RowError
from shardwork.connectors.media import Media
from shardwork.inference.endpoints.responses import ResponseReader
from shardwork.inference.endpoints.serialize import Blob, BodySerializer
from shardwork.inference.rows import Answer, RowInput
from shardwork.inference.settings import MediaLimits

_OTHER_NAMES = {"wav": ("wav",), "flac": ("flac",), "jpg": ("jpeg", "jpg"), "png": ("png",)}
_GENERAL = ("octet-stream", "x-audio", "x-image")


class Chunk(NamedTuple):
    entry: Call
    start: float = 0
    seconds: float = 0
    """Of audio, within the row."""
    size: tuple[int, int] = (1, 1)
    """Of a photo, as it is sent."""
    original: bool = False
    """It holds the media unchanged."""

    def without_body(self) -> "Chunk":
        return self._replace(entry=self.entry._replace(body=b""))


@dataclass(frozen=True, slots=True)
class RowRequest:
    chunks: Sequence[Chunk] | None
    """None where they are too large to carry, and are made when their turn comes."""
    known: Answer | None = None
    """The columns that do not come from the endpoint."""
    request: RowInput | None = None
    media: Media | None = None
    original: Blob | None = None
    """The type of the media, with no data, if it may be sent as it is."""

    def without_media(self) -> "RowRequest":
        """Only what is needed to read the row's responses."""
        language = self.request.language if self.request else None
        return RowRequest(None, self.known, RowInput({}, language=language))


class StagedRow(NamedTuple):
    """A row's requests to a batch service, without their bytes."""

    request: RowRequest
    chunks: list[Chunk]
    keys: list[str]
    """For each chunk, the key that its response comes back under."""


@dataclass(frozen=True)
class RequestEncoder:
    """The task of predicting at an endpoint, and what the other two build on."""

    wire: BodySerializer
    reader: ResponseReader
    limits: MediaLimits
    audio_formats: frozenset[str] | None = None
    """The extensions of the audio that the service takes, where that is known."""

    @property
    def max_bytes(self) -> int:
        assert self.wire.request.max_bytes
        return self.wire.request.max_bytes

    def encode(
        self, row: RowInput, media: Media | None, byte_budget: int
    ) -> tuple[RowRequest, int]:
        if media is None:
            entry = self.wire.entry(row.record, None)
            if (size := self.wire.size(len(entry.body))) > self.max_bytes:
                raise too_large(size, self.max_bytes)
            return RowRequest([Chunk(entry)]), 0
        upload, chunks = self.examine(row, media), []
        for chunk in self.chunks(upload, self.max_bytes) if byte_budget else ():
            chunks.append(chunk)
            if (byte_budget := byte_budget - len(chunk.entry.body)) <= 0:
                break
        return replace(
            upload, chunks=chunks if byte_budget > 0 else None, media=media.without_cache()
        ), 0

    def all_chunks(self, upload: RowRequest) -> Iterable[Chunk]:
        """The row's chunks, made now if they were too large to carry."""
        return self.chunks(upload, self.max_bytes) if upload.chunks is None else upload.chunks

    def examine(self, request: RowInput, media: Media) -> RowRequest:
        """Validate the media."""
        with media.open() as file:
            kind = filetype.guess(file.read(8192) or b"\0")
        if kind and self.wire.request.encoding == "raw":
            try:
                self.wire.request.refuse_binary_as_text(kind.mime)
            except ValueError as error:
                raise FatalError(f"{error}.") from None
        # The same names as for `transcribe`.
        name = kind.mime.replace("/x-wav", "/wav").replace("/x-flac", "/flac") if kind else None
        original = Blob(b"", name or "application/octet-stream", kind.extension if kind else "bin")
        record = {key: value for key, value in request.record.items() if key != request.media_field}
        return RowRequest(None, None, replace(request, record=record), media, original)

    def chunks(self, upload: RowRequest, most: int) -> Iterator[Chunk]:
        """Each fits a body of `most` bytes."""
        assert upload.request
        assert upload.media
        if not (entry := self.as_it_is(upload, upload.request.record, most)):
            with upload.media.open() as file:
                raise too_large(file.seek(0, 2), most)
        yield Chunk(entry, original=True)

    def read(self, answer: Any, upload: RowRequest, chunk: Chunk) -> Answer:
        """One portion's columns. Raises ValueError, with what is wrong with the answer."""
        return self.reader.prediction(answer) | self.reader.added(answer)

    def join(self, upload: RowRequest, chunks: Sequence[Chunk], read: Sequence[Answer]) -> Answer:
        return {**read[0], **(upload.known or {})}

    def as_it_is(self, upload: RowRequest, record: dict[str, Any], most: int) -> Call | None:
        """An entry with the original bytes, if they may be sent and they fit."""
        assert upload.media
        if not (like := upload.original):
            return None
        if self.wire.request.encoding != "json":
            like = like._replace(media_type=self.wire.request.content_type or like.media_type)
        with upload.media.open() as file:
            if file.seek(0, 2) > min(most, self.wire.room(record, like, most) + 6):
                return None
            file.seek(0)
            entry = self.wire.entry(record, like._replace(data=file.read()))
        return entry if self.wire.size(len(entry.body)) <= most else None

    def remade(self, choices: Sequence[Blob]) -> Blob:
        """The format for media that is encoded anew: the one that the settings name, or the first.

        A content type for some other format would be a lie, and is not used.
        """
        request = self.wire.request
        named = request.transcode or request.essence
        fitting = (one for one in choices if any(n in named for n in _OTHER_NAMES[one.extension]))
        like = next(fitting, choices[0])
        true = any(name in request.essence for name in (*_OTHER_NAMES[like.extension], *_GENERAL))
        return like._replace(media_type=request.content_type or "") if true else like


def too_large(size: int, most: int) -> RowError:
    return RowError(
        "too_large",
        f"The row is {size:,} bytes, and does not fit a request of {most:,} "
        "(backend.request.max_bytes).",
    )
