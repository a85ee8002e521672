"""Preprocessing of audio rows. Decoders are imported on first use."""

import io
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from shardwork.connectors.errors import RowError
from shardwork.connectors.media import Media
from shardwork.inference.media.audio.crosstalk import PowerMeter, find_crosstalk
from shardwork.inference.media.audio.recording import (
    RATE,
    Recording,
    Samples,
    Spans,
    Track,
    subtract,
)
from shardwork.inference.media.audio.spill import PIECE_SAMPLES, SpilledSamples
from shardwork.inference.media.raw import check_size, read_whole
from shardwork.inference.rows import Answer, RowInput, Spill
from shardwork.inference.settings import MediaLimits

if TYPE_CHECKING:
    from shardwork.inference.media.audio.vad import SpeechDetector

MAX_CHANNELS = 16
"""The maximum number of channels that are transcribed separately."""

_MAX_CARRIED_SAMPLES = 10 * 60 * RATE
_MAX_WAITING_BYTES = 64 << 20
_MIN_SPEECH_SAMPLES = RATE // 8

_Source = Callable[[], Iterable[Samples]]


@dataclass(frozen=True)
class AudioPreprocessor:
    """Decodes a row to a `Recording`. A long one is decoded again when the model reads it."""

    limits: MediaLimits
    split_channels: bool = False
    detect_speech: bool = False
    channel_names: Sequence[str] = ()

    def encode(self, row: RowInput, media: Media | None, byte_budget: int) -> tuple[Recording, int]:
        unit = self.for_unit(None)
        encoded = unit.encode(row, media, byte_budget)
        unit.finish()
        return encoded

    def for_unit(self, spill: Spill | None) -> "_AudioUnit":
        return _AudioUnit(self, spill)


class _AudioUnit:
    """Decodes the rows of a unit, and finds the speech in many tracks at once."""

    def __init__(self, settings: AudioPreprocessor, spill: Spill | None) -> None:
        self.decoded_bytes = 0
        self._settings = settings
        self._spill = spill
        self._detecting: list[tuple[Track, SpeechDetector]] = []
        self._waiting_bytes = 0

    def encode(self, row: RowInput, media: Media | None, byte_budget: int) -> tuple[Recording, int]:
        from shardwork.inference.media.audio.decoding import Slice, count_channels, decode

        assert media is not None
        part = Slice.of(row)
        max_seconds, splits = self._settings.limits.max_audio_seconds, self._settings.split_channels
        count = count_channels(media, part, max_seconds) if splits else 1
        if count > MAX_CHANNELS:
            message = f"The audio has {count} channels, and at most {MAX_CHANNELS} are split."
            raise RowError("too_large", message)
        max_samples = (
            byte_budget // 4 if self._spill else min(_MAX_CARRIED_SAMPLES, byte_budget // 4)
        )
        tracks: list[Track] = []
        meters = [PowerMeter() for _ in range(count)] if count > 1 else []
        for channel in range(count) if splits else [None]:
            decode_again = partial(decode, media.without_cache(), part, max_seconds, channel)
            track = Track(decode_again, channel)
            blocks = decode(media, part, max_seconds, channel)
            if meters:
                blocks = _measuring(blocks, meters[len(tracks)])
            if self._settings.detect_speech:
                blocks = self._detecting_speech(blocks, track)
            length, track.source = self._keep(blocks, max_samples // count, decode_again)
            tracks.append(track)
        if meters:
            self._separate(tracks, meters)
        # Only now is all known of the tracks.
        if self._waiting_bytes > _MAX_WAITING_BYTES:
            self.finish()
        self.decoded_bytes += 4 * length * count
        return Recording(length, row.language, tracks), length

    def finish(self) -> None:
        if self._detecting:
            tracks, detectors = zip(*self._detecting, strict=True)
            for track, speech in zip(tracks, detectors[0].finish_all(detectors), strict=True):
                track.speech = speech if track.muted is None else _own_speech(speech, track.muted)
        self._detecting, self._waiting_bytes = [], 0

    def _detecting_speech(self, blocks: Iterable[Samples], track: Track) -> Iterator[Samples]:
        from shardwork.inference.media.audio.vad import SpeechDetector

        detector = SpeechDetector()
        for block in blocks:
            detector.add(block)
            yield block
        detector.end()
        self._detecting.append((track, detector))
        self._waiting_bytes += detector.waiting_bytes

    def _separate(self, tracks: Sequence[Track], meters: Sequence[PowerMeter]) -> None:
        """Mute the crosstalk. A channel is a speaker unless it is one side of dual mono."""
        found = find_crosstalk([meter.power for meter in meters])
        names = self._settings.channel_names
        has_speakers = names and sum(not one.is_copy for one in found) > 1
        for number, (track, crosstalk) in enumerate(zip(tracks, found, strict=True)):
            track.muted = crosstalk.spans if len(crosstalk.spans) else None
            if has_speakers:
                track.speaker = names[number] if number < len(names) else str(number)

    def _keep(
        self, blocks: Iterable[Samples], max_samples: int, decode_again: _Source
    ) -> tuple[int, Samples | _Source]:
        """A track's length, and its samples or, if they are too many, the way to them."""
        length = held = 0
        kept = [np.empty(0, np.float32)]
        pieces: list[Callable[[], bytes]] = []

        def spill_kept(spill: Spill) -> None:
            samples = np.concatenate(kept)
            starts = range(0, len(samples), PIECE_SAMPLES)
            pieces.extend(spill(samples[start:][:PIECE_SAMPLES].tobytes()) for start in starts)
            del kept[1:]

        # Long audio is decoded to its end too, so that no model time goes to a broken file.
        for block in blocks:
            length += len(block)
            if self._spill or length <= max_samples:
                kept.append(block)
                held += len(block)
            if self._spill and length > max_samples and held >= PIECE_SAMPLES // 2:
                spill_kept(self._spill)
                held = 0
        if length <= max_samples:
            return length, np.concatenate(kept)
        if not self._spill:
            return length, decode_again
        spill_kept(self._spill)
        return length, SpilledSamples(pieces, decode_again)


def _measuring(blocks: Iterable[Samples], meter: PowerMeter) -> Iterator[Samples]:
    for block in blocks:
        meter.add(block)
        yield block


def _own_speech(speech: Spans, muted: Spans) -> Spans:
    left = subtract(speech, muted)
    own: Spans = left[left[:, 1] - left[:, 0] >= _MIN_SPEECH_SAMPLES]
    return own


def pack(row: RowInput, media: Media | None, limits: MediaLimits) -> tuple[bytes, Answer]:
    """The file's bytes. A slice is extracted, or each one would carry its whole recording."""
    import soundfile

    from shardwork.inference.media.audio.decoding import Slice, count_channels, decode

    assert media is not None
    part = Slice.of(row)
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
