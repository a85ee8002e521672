"""The tasks: their columns, and how each turns a row into an item for a backend."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import numpy as np
import pyarrow as pa

from shardwork.connectors.errors import RowError
from shardwork.connectors.media import Media
from shardwork.inference.media.audio.recording import RATE, Recording, Samples, Spans, Track
from shardwork.inference.media.images.picture import Framing, Photo, Picture, View, as_it_is
from shardwork.inference.settings import TaskName

MAX_MEDIA_BYTES = 1 << 30
"""The most that `predict` hands to a model as one row's bytes."""

MAX_CHANNELS = 16
"""The most that are transcribed apart."""

_CARRIED_SAMPLES = 10 * 60 * RATE

_WORD = pa.struct([("start", pa.float64()), ("end", pa.float64()), ("text", pa.string())])
_SEGMENT = pa.struct([*_WORD, ("channel", pa.int32()), ("words", pa.list_(_WORD))])
# Not a list of fixed size, which Parquet readers cannot all read back under a null.
_DETECTION = pa.struct(
    [("label", pa.string()), ("score", pa.float64()), ("box", pa.list_(pa.float64()))]
)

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
    "detect": pa.schema(
        [("width", pa.int32()), ("height", pa.int32()), ("detections", pa.list_(_DETECTION))]
    ),
    "predict": pa.schema([]),
}

Answer = dict[str, Any]


@dataclass(slots=True)
class RowInput:
    """What a row asks of its task."""

    record: dict[str, Any]
    media_field: str | None = None
    offset: float = 0.0
    duration: float | None = None
    language: str | None = None


class Preprocessor(Protocol):
    def encode(self, request: RowInput, media: Media | None, room: int) -> tuple[Any, int]:
        """Validate a row, and give its item and how much work it is.

        An item that would take more than `room` bytes refers to its media instead.
        """


class LocalPreprocessor(Preprocessor, Protocol):
    def complete(self, item: Any, answer: Answer) -> Answer:
        """Add the columns that do not come from the model."""


@dataclass(frozen=True)
class Transcribe:
    max_seconds: float
    split: bool = False
    detect_speech: bool = False

    def encode(self, request: RowInput, media: Media | None, room: int) -> tuple[Recording, int]:
        from shardwork.inference.media.audio.decoding import Slice, count_channels, decode

        assert media is not None
        given = (Slice(request.offset, request.duration), self.max_seconds)
        count = count_channels(media, *given) if self.split else 1
        if count > MAX_CHANNELS:
            message = f"The audio has {count} channels, and at most {MAX_CHANNELS} are split."
            raise RowError("too_large", message)
        most, tracks = min(_CARRIED_SAMPLES, room // 4) // count, []
        for channel in range(count) if self.split else [None]:
            length, samples, speech = self._scan(decode(media, *given, channel), most)
            again = partial(decode, media.without_cache(), *given, channel)
            tracks.append(Track(again if samples is None else samples, channel, speech))
        return Recording(length, request.language, tracks), length

    def complete(self, item: Recording, answer: Answer) -> Answer:
        return {"language": item.language, **answer, "duration": item.seconds}

    def _scan(
        self, blocks: Iterable[Samples], most: int
    ) -> tuple[int, Samples | None, Spans | None]:
        """A track's length, its samples if they are at most `most`, and where its speech is."""
        detector = None
        if self.detect_speech:
            from shardwork.inference.media.audio.vad import SpeechDetector

            detector = SpeechDetector()
        length, kept = 0, [np.empty(0, np.float32)]
        # Long audio is decoded to its end too, so that no model time goes to a broken file.
        for block in blocks:
            length += len(block)
            if length <= most:
                kept.append(block)
            if detector:
                detector.add(block)
        samples = np.concatenate(kept) if length <= most else None
        return length, samples, detector.finish() if detector else None


@dataclass(frozen=True)
class Detect:
    max_pixels: int
    framing: Framing = as_it_is
    least_side: int | None = None
    """Lets a large JPEG be decoded at a smaller scale."""

    def encode(self, request: RowInput, media: Media | None, room: int) -> tuple[Picture, int]:
        assert media is not None
        photo = self._photo(media)
        views: list[View] = []
        source: list[View] | Callable[[], Iterable[View]] = views
        for view in self.framing(photo):
            if (room := room - view.pixels.nbytes) < 0:
                source = partial(self._views, media.without_cache())
                break
            views.append(view)
        # Rows are batched in this order, and pictures of one shape can share a batch.
        return Picture(photo.width, photo.height, source), 10_000 * photo.width // photo.height

    def complete(self, item: Picture, answer: Answer) -> Answer:
        # Arrow would drop a misspelt key, and leave the row a success with no box.
        for one in answer.get("detections") or ():
            if not isinstance(one, dict) or one.keys() - {"label", "score", "box"}:
                raise ValueError(f"a detection is a dict of label, score and box, not {one!r:.80}")
            if one.get("box") is None or len(one["box"]) != 4:
                raise ValueError("a detection's box must be [x_min, y_min, x_max, y_max]")
        return {**answer, "width": item.width, "height": item.height}

    def _photo(self, media: Media) -> Photo:
        from shardwork.inference.media.images.decoding import decode

        return decode(media, self.max_pixels, self.least_side)

    def _views(self, media: Media) -> Iterable[View]:
        return self.framing(self._photo(media))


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
    def encode(self, request: RowInput, media: Media | None, room: int) -> tuple[Any, int]:
        if media is None or request.media_field is None:
            return request.record, 0
        with media.open() as file:
            size = file.seek(0, 2)
        if size > MAX_MEDIA_BYTES:
            raise RowError("too_large", f"The media is over {MAX_MEDIA_BYTES >> 30} GiB.")
        record = {**request.record, request.media_field: None}
        if size <= room:
            return UnreadRecord(record, request.media_field, media).read(), 0
        return UnreadRecord(record, request.media_field, media.without_cache()), 0

    def complete(self, item: Any, answer: Answer) -> Answer:
        return answer
