"""Transcribing at an endpoint: long audio is cut at pauses, and the answers are joined."""

import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import soundfile

from shardwork.connectors.errors import RowError
from shardwork.connectors.media import Media
from shardwork.inference.endpoints import transcripts
from shardwork.inference.endpoints.config import MIN_CHUNK_SECONDS
from shardwork.inference.endpoints.requests import Chunk, RequestEncoder, RowRequest
from shardwork.inference.endpoints.serialize import Blob
from shardwork.inference.media.audio.chunking import split_into_windows
from shardwork.inference.media.audio.decoding import Slice, container_of, decode
from shardwork.inference.media.audio.formats import MEDIA_TYPES
from shardwork.inference.media.audio.recording import RATE
from shardwork.inference.rows import Answer, RowInput

_FORMATS = (Blob(b"", "audio/wav", "wav"), Blob(b"", "audio/flac", "flac"))
_HEADER_BYTES = 128


@dataclass(frozen=True)
class AudioRequestEncoder(RequestEncoder):
    def examine(self, request: RowInput, media: Media) -> RowRequest:
        settings, part = self.wire.request, Slice(request.offset, request.duration)
        seconds = sum(map(len, decode(media, part, self.limits.max_audio_seconds))) / RATE
        media_type, extension = MEDIA_TYPES.get(container_of(media), ("", ""))
        usable = (
            extension
            and (self.audio_formats is None or extension in self.audio_formats)
            and part == Slice()
            and not settings.transcode
            and seconds <= (settings.max_seconds or seconds)
        )
        record = {"language": request.language} if request.language else {}
        original = Blob(b"", media_type, extension) if usable else None
        return RowRequest(
            None, {"duration": seconds}, replace(request, record=record), media, original
        )

    def chunks(self, upload: RowRequest, most: int) -> Iterator[Chunk]:
        request, media, known = upload.request, upload.media, upload.known
        assert request
        assert media
        assert known
        if entry := self.as_it_is(upload, request.record, most):
            yield Chunk(entry, 0, known["duration"], original=True)
            return
        like = self.remade(_FORMATS)
        # FLAC of noise is a little longer than its samples.
        longest = int((self.wire.room(request.record, like, most) - _HEADER_BYTES) / 2.01)
        if longest < min(MIN_CHUNK_SECONDS, known["duration"]) * RATE:
            message = f"A request of {most:,} bytes holds too little audio to cut it at pauses."
            raise RowError("too_large", message)
        longest = min(longest, round((self.wire.request.max_seconds or longest) * RATE))
        part, start = Slice(request.offset, request.duration), 0
        blocks = decode(media, part, self.limits.max_audio_seconds)
        for window in (
            split_into_windows(blocks, longest) if known["duration"] else [np.zeros(0, np.float32)]
        ):
            file, samples = io.BytesIO(), np.clip(window * 32768, -32768, 32767).round()
            soundfile.write(file, samples.astype(np.int16), RATE, format=like.extension)
            entry = self.wire.entry(request.record, like._replace(data=file.getvalue()))
            yield Chunk(entry, start / RATE, len(window) / RATE)
            start += len(window)

    def read(self, answer: Any, upload: RowRequest, chunk: Chunk) -> Answer:
        heard = transcripts.read(self.reader, answer, chunk.start, chunk.seconds)
        return heard | self.reader.added(answer)

    def join(self, upload: RowRequest, chunks: Sequence[Chunk], read: Sequence[Answer]) -> Answer:
        assert upload.request
        lengths = [chunk.seconds for chunk in chunks]
        joined = transcripts.join(read, lengths, upload.request.language)
        return {**self.reader.joined(read), **joined, **(upload.known or {})}
