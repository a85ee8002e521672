"""What `prepare` runs in place of a model: it validates a row, and answers with its bytes."""

import io
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
import pyarrow as pa

from shardwork.connectors.errors import FatalError, RowError
from shardwork.connectors.media import Media
from shardwork.connectors.parts import MEDIA
from shardwork.inference.backends.base import BackendCheck
from shardwork.inference.media.audio.recording import RATE
from shardwork.inference.settings import MediaLimits, TaskName
from shardwork.inference.tasks.base import MAX_MEDIA_BYTES, Answer, RowInput

_OWN_COLUMN = {"transcribe": ["language"], "detect": [], "predict": ["record"]}


@dataclass(frozen=True)
class PackingBackend:
    task_name: TaskName
    batch_size = 64

    def check(self, commit: str | None) -> BackendCheck:
        own = [(name, pa.string()) for name in _OWN_COLUMN[self.task_name]]
        return BackendCheck(pa.schema([(MEDIA, pa.large_binary()), *own]))

    def task(self, limits: MediaLimits, commit: str | None) -> "_Packing":
        return _Packing(self.task_name, limits)

    def load(self, commit: str | None, threads: int, gpu: bool) -> "PackingBackend":
        return self

    def __call__(self, items: Sequence[Answer]) -> Sequence[Answer]:
        return items


@dataclass(frozen=True)
class _Packing:
    name: TaskName
    limits: MediaLimits

    def encode(self, request: RowInput, media: Media | None, room: int) -> tuple[Answer, int]:
        if self.name == "predict":
            fields = request.record | ({request.media_field: None} if request.media_field else {})
            return {MEDIA: media and _whole(media), "record": _as_json(fields)}, 0
        assert media
        if self.name == "transcribe":
            return {MEDIA: self._audio(request, media), "language": request.language}, 0
        from shardwork.inference.media.images.decoding import decode

        # At its smallest scale, a JPEG is still read to its end.
        decode(media, self.limits.max_image_pixels, 1)
        return {MEDIA: _whole(media)}, 0

    def complete(self, item: Answer, answer: Answer) -> Answer:
        return answer

    def _audio(self, request: RowInput, media: Media) -> bytes:
        """A slice is cut out, or each one would carry its whole recording."""
        import soundfile

        from shardwork.inference.media.audio.decoding import Slice, count_channels, decode

        given = Slice(request.offset, request.duration), self.limits.max_audio_seconds
        count = count_channels(media, *given)
        if given[0] == Slice():
            return _whole(media)
        tracks = [
            np.concatenate([np.empty(0, np.float32), *decode(media, *given, channel)])
            for channel in (range(count) if count > 1 else [None])
        ]
        _refuse_large(sum(track.nbytes for track in tracks))
        file = io.BytesIO()
        soundfile.write(file, np.stack(tracks, axis=1), RATE, "FLOAT", format="WAV")
        return file.getvalue()


def _as_json(record: dict[str, Any]) -> str:
    def refuse(value: object) -> NoReturn:
        raise FatalError(
            f"`prepare` keeps a record as JSON, which has no {type(value).__name__}. Run the job "
            f"on the Parquet files themselves. The fields are {list(record)[:30]}."
        )

    return json.dumps(record, default=refuse)


def _whole(media: Media) -> bytes:
    with media.open() as file:
        _refuse_large(file.seek(0, 2))
        file.seek(0)
        return file.read()


def _refuse_large(size: int) -> None:
    if size > MAX_MEDIA_BYTES:
        raise RowError("too_large", f"The media is over {MAX_MEDIA_BYTES >> 30} GiB.")
