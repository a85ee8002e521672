"""Requests for transcription: long audio is split at pauses, and the transcripts are joined."""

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
# FLAC of noise is a little longer than its 16-bit samples.
_MAX_BYTES_PER_SAMPLE = 2.01


@dataclass(frozen=True)
class AudioRequestEncoder(RequestEncoder):
    """The encoder for recordings. It sends the original file where it can, or else transcodes."""

    def inspect(self, row: RowInput, media: Media) -> RowRequest:
        span = Slice.of(row)
        seconds = sum(map(len, decode(media, span, self.limits.max_audio_seconds))) / RATE
        media_type, extension = MEDIA_TYPES.get(container_of(media), ("", ""))
        can_send_original = (
            extension
            and (self.audio_formats is None or extension in self.audio_formats)
            and span == Slice()
            and not self.settings.transcode
            and seconds <= (self.settings.max_seconds or seconds)
        )
        record = {"language": row.language} if row.language else {}
        original = Blob(b"", media_type, extension) if can_send_original else None
        return RowRequest(None, {"duration": seconds}, replace(row, record=record), media, original)

    def chunks(self, request: RowRequest, max_bytes: int) -> Iterator[Chunk]:
        assert request.input
        assert request.media
        assert request.measured
        row, duration = request.input, request.measured["duration"]
        if payload := self.original_payload(request, row.record, max_bytes):
            yield Chunk(payload, 0, duration, original=True)
            return
        format = self.transcode_format(_FORMATS)
        byte_budget = self.serializer.byte_budget(row.record, format, max_bytes)
        max_samples = int((byte_budget - _HEADER_BYTES) / _MAX_BYTES_PER_SAMPLE)
        if max_samples < min(MIN_CHUNK_SECONDS, duration) * RATE:
            raise RowError(
                "too_large",
                f"A request of {max_bytes:,} bytes holds too little audio to split it at pauses.",
            )
        if self.settings.max_seconds:
            max_samples = min(max_samples, round(self.settings.max_seconds * RATE))
        span = Slice.of(row)
        blocks = decode(request.media, span, self.limits.max_audio_seconds)
        windows = split_into_windows(blocks, max_samples) if duration else [np.zeros(0, np.float32)]
        start = 0
        for window in windows:
            file = io.BytesIO()
            samples = np.clip(window * 32768, -32768, 32767).round().astype(np.int16)
            soundfile.write(file, samples, RATE, format=format.extension)
            payload = self.serializer.payload(row.record, format._replace(data=file.getvalue()))
            yield Chunk(payload, start / RATE, len(window) / RATE)
            start += len(window)

    def read(self, response: Any, request: RowRequest, chunk: Chunk) -> Answer:
        transcript = transcripts.read(self.reader, response, chunk.start, chunk.seconds)
        return transcript | self.reader.extra_columns(response)

    def join(
        self, request: RowRequest, chunks: Sequence[Chunk], answers: Sequence[Answer]
    ) -> Answer:
        assert request.input
        durations = [chunk.seconds for chunk in chunks]
        transcript = transcripts.join(answers, durations, request.input.language)
        return {**self.reader.join(answers), **transcript, **(request.measured or {})}
