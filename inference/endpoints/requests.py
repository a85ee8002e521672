"""The encoder of a row's requests: one chunk or, where that would be too large, several."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import filetype

from shardwork.connectors.endpoints.calls import Call, Demand, Tokens
from shardwork.connectors.errors import FatalError, RowError
from shardwork.connectors.field_paths import without_field
from shardwork.connectors.media import Media
from shardwork.inference.endpoints.config import RequestSettings
from shardwork.inference.endpoints.responses import ResponseReader
from shardwork.inference.endpoints.serialize import Blob, BodySerializer
from shardwork.inference.rows import Answer, BadAnswer, RowInput
from shardwork.inference.settings import MediaLimits

_FORMAT_NAMES = {"wav": ("wav",), "flac": ("flac",), "jpg": ("jpeg", "jpg"), "png": ("png",)}
_GENERIC_TYPES = ("octet-stream", "x-audio", "x-image")


class Chunk(NamedTuple):
    """The part of a row that goes into one request. Only long audio has several."""

    payload: Call
    start: float = 0
    seconds: float = 0
    """The span of audio, within the row."""
    size: tuple[int, int] = (1, 1)
    """The width and height of a photo, as it is sent."""
    original: bool = False
    """Whether it holds the media unchanged."""

    def without_body(self) -> "Chunk":
        return self._replace(payload=self.payload._replace(body=b""))


@dataclass(frozen=True, slots=True)
class RowRequest:
    """A row that has been preprocessed for a remote model."""

    chunks: Sequence[Chunk] | None
    """None if they are too large for the shard. They are then encoded just before they are sent."""
    measured: Answer | None = None
    """The columns that are measured here, and do not come from the endpoint."""
    input: RowInput | None = None
    media: Media | None = None
    original: Blob | None = None
    """The type of the media, with no data, if it may be sent unchanged."""
    demand: Demand | None = None
    """For an API that counts tokens."""

    @property
    def nbytes(self) -> int:
        return sum(len(chunk.payload.body) for chunk in self.chunks or ())

    def without_media(self) -> "RowRequest":
        """Return only what is needed to read the row's responses."""
        language = self.input.language if self.input else None
        return RowRequest(None, self.measured, RowInput({}, language=language))


class StagedRow(NamedTuple):
    """A row's requests to a batch service, without their bytes."""

    request: RowRequest
    chunks: list[Chunk]
    keys: list[str]
    """For each chunk, the key that its response comes back under."""


@dataclass(frozen=True)
class RequestEncoder:
    """The preprocessor of a remote backend, which also turns responses into columns.

    This one serves `predict`. The encoders for audio and images extend it.
    """

    serializer: BodySerializer
    reader: ResponseReader
    limits: MediaLimits
    audio_formats: frozenset[str] | None = None
    """The extensions of the audio that the service takes, where that is known."""
    validate: Callable[[RowInput, Media, MediaLimits], object] | None = None
    """For `input.kind`: raises RowError for media that is not of that kind."""

    @property
    def settings(self) -> RequestSettings:
        return self.serializer.settings

    @property
    def max_bytes(self) -> int:
        assert self.settings.max_bytes
        return self.settings.max_bytes

    def encode(
        self, row: RowInput, media: Media | None, byte_budget: int
    ) -> tuple[RowRequest, int]:
        """Validate a row, and encode its chunks now if they fit in `byte_budget`."""
        if media is None:
            payload = self.serializer.payload(row.record, None)
            size = self.serializer.body_size(len(payload.body))
            if size > self.max_bytes:
                raise too_large(size, self.max_bytes)
            return RowRequest([Chunk(payload)]), 0
        request = self.inspect(row, media)
        chunks = self._chunks_within(request, byte_budget)
        return replace(request, chunks=chunks, media=media.without_cache()), 0

    def all_chunks(self, request: RowRequest) -> Iterable[Chunk]:
        """Return the row's chunks, encoded now if they were too large for the shard."""
        return self.chunks(request, self.max_bytes) if request.chunks is None else request.chunks

    def inspect(self, row: RowInput, media: Media) -> RowRequest:
        """Validate and measure the media. The result has no chunks yet."""
        if self.validate:
            self.validate(row, media, self.limits)
        with media.open() as file:
            kind = filetype.guess(file.read(8192) or b"\0")
        original = Blob(b"", "application/octet-stream", "bin")
        if kind:
            if self.settings.encoding == "raw":
                try:
                    self.settings.refuse_binary_as_text(kind.mime)
                except ValueError as error:
                    raise FatalError(f"{error}.") from None
            # The same names as for `transcribe`.
            media_type = kind.mime.replace("/x-wav", "/wav").replace("/x-flac", "/flac")
            original = Blob(b"", media_type, kind.extension)
        record = without_field(row.record, row.media_field or "")
        return RowRequest(None, input=replace(row, record=record), media=media, original=original)

    def chunks(self, request: RowRequest, max_bytes: int) -> Iterator[Chunk]:
        """Encode the row as chunks that each fit in a body of `max_bytes`."""
        assert request.input
        assert request.media
        payload = self.original_payload(request, request.input.record, max_bytes)
        if not payload:
            with request.media.open() as file:
                raise too_large(file.seek(0, os.SEEK_END), max_bytes)
        yield Chunk(payload, original=True)

    def responses(self, reply: Any, count: int) -> list[Any]:
        """Return the responses in a parsed reply, in the order of its rows."""
        return self.reader.responses(reply, count)

    def tokens(self, reply: Any) -> Tokens | None:
        """Return what a parsed reply says that its call took."""
        return None

    def read(self, response: Any, request: RowRequest, chunk: Chunk) -> Answer | BadAnswer:
        """Return one chunk's columns, or the model's own unusable answer, which is not retried.

        Raises ValueError, with what is wrong, for a response that may not be the model's at all.
        """
        return self.reader.prediction(response) | self.reader.extra_columns(response)

    def join(
        self, request: RowRequest, chunks: Sequence[Chunk], answers: Sequence[Answer]
    ) -> Answer:
        """Merge the columns of a row's chunks into the row's answer."""
        return {**answers[0], **(request.measured or {})}

    def original_payload(
        self, request: RowRequest, record: dict[str, Any], max_bytes: int
    ) -> Call | None:
        """Return a payload with the original bytes, if they may be sent and they fit."""
        assert request.media
        format = request.original
        if not format:
            return None
        if self.settings.encoding != "json":
            format = format._replace(media_type=self.settings.content_type or format.media_type)
        with request.media.open() as file:
            # The budget is rounded down, so a file just above it is read and tried too.
            budget = self.serializer.byte_budget(record, format, max_bytes) + 6
            if file.seek(0, os.SEEK_END) > min(max_bytes, budget):
                return None
            file.seek(0)
            payload = self.serializer.payload(record, format._replace(data=file.read()))
        return payload if self.serializer.body_size(len(payload.body)) <= max_bytes else None

    def transcode_format(self, formats: Sequence[Blob]) -> Blob:
        """Choose the format for transcoded media: the one that the settings name, or the first.

        `request.content_type` is not used if it names some other format.
        """
        settings = self.settings
        wanted = settings.transcode or settings.mime_type
        matching = (one for one in formats if _mentions(wanted, _FORMAT_NAMES[one.extension]))
        format = next(matching, formats[0])
        if _mentions(settings.mime_type, _FORMAT_NAMES[format.extension] + _GENERIC_TYPES):
            return format._replace(media_type=settings.content_type or "")
        return format

    def _chunks_within(self, request: RowRequest, byte_budget: int) -> list[Chunk] | None:
        if not byte_budget:
            return None
        chunks = []
        for chunk in self.chunks(request, self.max_bytes):
            chunks.append(chunk)
            byte_budget -= len(chunk.payload.body)
            if byte_budget <= 0:
                return None
        return chunks


def too_large(size: int, max_bytes: int) -> RowError:
    """Return the error for a row that no request can hold."""
    return RowError(
        "too_large",
        f"The row is {size:,} bytes, and does not fit a request of {max_bytes:,} "
        "(backend.request.max_bytes).",
    )


def _mentions(text: str, names: Iterable[str]) -> bool:
    return any(name in text for name in names)
