"""Preprocessing of audio rows. Decoders are imported on first use."""

import io
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial

import numpy as np

from shardwork.connectors.errors import RowError
from shardwork.connectors.media import Media
from shardwork.inference.media.audio.recording import RATE, Recording, Samples, Spans, Track
from shardwork.inference.media.raw import check_size, read_whole
from shardwork.inference.rows import Answer, RowInput
from shardwork.inference.settings import MediaLimits

MAX_CHANNELS = 16
"""The maximum number of channels that are transcribed separately."""

_MAX_CARRIED_SAMPLES = 10 * 60 * RATE


@dataclass(frozen=True)
class AudioPreprocessor:
    """Decodes a row to a `Recording`. A long one is decoded again when the model reads it."""

    limits: MediaLimits
    split_channels: bool = False
    detect_speech: bool = False

    def encode(self, row: RowInput, media: Media | None, byte_budget: int) -> tuple[Recording, int]:
        from shardwork.inference.media.audio.decoding import Slice, count_channels, decode

        assert media is not None
        part = Slice(row.offset, row.duration)
        max_seconds = self.limits.max_audio_seconds
        count = count_channels(media, part, max_seconds) if self.split_channels else 1
        if count > MAX_CHANNELS:
            message = f"The audio has {count} channels, and at most {MAX_CHANNELS} are split."
            raise RowError("too_large", message)
        max_samples = min(_MAX_CARRIED_SAMPLES, byte_budget // 4) // count
        tracks = []
        for channel in range(count) if self.split_channels else [None]:
            blocks = decode(media, part, max_seconds, channel)
            length, samples, speech = self._scan(blocks, max_samples)
            decode_again = partial(decode, media.without_cache(), part, max_seconds, channel)
            tracks.append(Track(decode_again if samples is None else samples, channel, speech))
        return Recording(length, row.language, tracks), length

    def _scan(
        self, blocks: Iterable[Samples], max_samples: int
    ) -> tuple[int, Samples | None, Spans | None]:
        """A track's length, its samples unless they are too many, and where its speech is."""
        detector = None
        if self.detect_speech:
            from shardwork.inference.media.audio.vad import SpeechDetector

            detector = SpeechDetector()
        length = 0
        kept = [np.empty(0, np.float32)]
        # Long audio is decoded to its end too, so that no model time goes to a broken file.
        for block in blocks:
            length += len(block)
            if length <= max_samples:
                kept.append(block)
            if detector:
                detector.add(block)
        samples = np.concatenate(kept) if length <= max_samples else None
        return length, samples, detector.finish() if detector else None


def pack(row: RowInput, media: Media | None, limits: MediaLimits) -> tuple[bytes, Answer]:
    """The file's bytes. A slice is extracted, or each one would carry its whole recording."""
    import soundfile

    from shardwork.inference.media.audio.decoding import Slice, count_channels, decode

    assert media is not None
    part = Slice(row.offset, row.duration)
    columns = {"language": row.language}
    count = count_channels(media, part, limits.max_audio_seconds)
    if part == Slice():
        return read_whole(media), columns
    tracks = []
    for channel in range(count) if count > 1 else [None]:
        blocks = decode(media, part, limits.max_audio_seconds, channel)
        tracks.append(np.concatenate([np.empty(0, np.float32), *blocks]))
    check_size(sum(track.nbytes for track in tracks))
    file = io.BytesIO()
    soundfile.write(file, np.stack(tracks, axis=1), RATE, "FLOAT", format="WAV")
    return file.getvalue(), columns
