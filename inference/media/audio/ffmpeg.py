"""The reader of every other format: FFmpeg's packets, placed on the container's timeline."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from typing import BinaryIO

import av
import numpy as np

from shardwork.connectors.errors import RowError
from shardwork.inference.media.audio.formats import FFMPEG_CONTAINERS
from shardwork.inference.media.audio.headers import OggEnd, ends_in_zeros, ogg_end, promised_bytes
from shardwork.inference.media.audio.recording import Samples
from shardwork.inference.media.audio.source import AudioBlock, SourceAudio, block_frames

_OPTIONS = {"format_whitelist": FFMPEG_CONTAINERS, "protocol_whitelist": "none"}
# Only these store time stamps. For the others the demuxer computes them, from the first frame.
_STAMPED = {"asf", "flv", "matroska", "mov", "mpeg", "mpegts", "ogg"}
# These may restart or change their rate midway, which a seek would not notice.
_READ_FROM_THE_START = {"aac", "ac3", "amr", "eac3", "mpeg", "mpegts"}
# Shorter gaps in the time stamps are rounding, and longer ones are damage or a restart.
_MIN_GAP_SECONDS = 0.1
_MAX_GAP_SECONDS = 3600
# In a broadcast stream, FFmpeg takes a longer jump for a new clock.
_MAX_BROADCAST_GAP_SECONDS = 10
_MAX_PACKET_SECONDS = 10


def open_container(file: BinaryIO, *, ignore_length: bool = False) -> av.container.InputContainer:
    file.seek(0)
    options = _OPTIONS | ({"ignore_length": "1"} if ignore_length else {})
    return av.open(file, "r", container_options=options, metadata_errors="ignore")


def track_error(track: int, count: int) -> RowError:
    message = f"input.audio_track is {track}, and the file has {count}, counted from 0."
    return RowError("invalid_record", message)


class FfmpegAudio:
    """One audio track of an open container."""

    def __init__(
        self, container: av.container.InputContainer, file: BinaryIO, head: bytes, track: int | None
    ) -> None:
        self.ends_in_damage = False
        self.has_inner_damage = False
        self._container = container
        self._file = file
        self._head = head
        self._kind = container.format.name.split(",")[0]
        self._stream = stream = _chosen_stream(container, track)
        self._time_base = float(stream.time_base or 0)
        self._origin = (stream.start_time or 0) * self._time_base
        """The time stamp of the recording's start, in seconds."""
        lead = self._origin - (container.start_time or 0) / av.time_base
        self._ogg = ogg_end(file, head) if self._kind == "ogg" else OggEnd(False, False)
        self._has_stamps = self._kind in _STAMPED and not self._ogg.is_chained
        has_lead = self._has_stamps and _MIN_GAP_SECONDS < lead < _MAX_GAP_SECONDS
        self._lead = lead if has_lead and len(container.streams) > 1 else 0.0
        """The seconds by which the video starts before the audio."""
        self._origin -= self._lead
        self.packet_bytes = 0
        self._has_sought = False

    def source(self, offset: float) -> SourceAudio:
        is_plain = len(self._container.streams.audio) == 1 and not self._lead
        # FFmpeg has one name for both Matroska and WebM.
        name = "webm" if b"webm" in self._head[:64] else self._kind
        return SourceAudio(
            self._declared_seconds(),
            self.blocks(offset),
            name if is_plain else "",
            self._lacks_bytes,
            self._stream.codec_context.name.startswith(("pcm_f", "pcm_s32")),
        )

    def blocks(self, offset: float, *, may_seek: bool = True) -> Iterator[AudioBlock]:
        """The audio from `offset` seconds on, with gaps filled by silence."""
        return _coalesce(self._placed_frames(offset, may_seek))

    def _declared_seconds(self) -> float | None:
        container, stream = self._container, self._stream
        # An MP3 has a start time only if it has the encoder's header, which also counts its frames.
        if self._kind in ("mov", "flac", "ape", "wv") or (
            self._kind == "mp3" and stream.start_time
        ):
            return self._lead + stream.duration * self._time_base if stream.duration else None
        if self._kind in ("matroska", "flv") and container.duration:
            return (container.duration - max(container.start_time or 0, 0)) / av.time_base
        return None

    def _lacks_bytes(self) -> bool:
        stream, size = self._stream, self._file.seek(0, 2)
        if not self.packet_bytes or ends_in_zeros(self._file):
            return True
        if self._kind == "mp3":
            declared_bytes = (self._declared_seconds() or 0) * (stream.bit_rate or 0) / 8
            return (size if self._has_sought else self.packet_bytes) < 0.995 * declared_bytes
        if self._kind == "mov" and len(stream.index_entries):
            last = stream.index_entries[len(stream.index_entries) - 1]
            return bool(last.pos + last.size > size)
        if self._kind == "flac":
            return self.ends_in_damage
        if (promised := promised_bytes(self._head)) is not None:
            return size < promised
        # The video may be the longer stream.
        return len(self._container.streams) == 1

    def _placed_frames(self, offset: float, may_seek: bool) -> Iterator[AudioBlock]:
        position: float | None = 0.0
        if may_seek and offset > self._lead + 2 and self._can_seek():
            # Seek a little early, since a decoder needs a few packets to warm up.
            target = int((self._origin + offset - 1) / self._time_base)
            # A file whose index does not reach there is read from its start.
            with suppress(av.FFmpegError):
                self._container.seek(target, stream=self._stream)
                self._has_sought, position = True, None
        origin = self._origin
        is_broadcast = self._kind in ("mpeg", "mpegts")
        for pts, decoded in self._frames():
            stamp = None if pts is None else pts * self._time_base - origin
            if position is None:
                position = stamp or 0.0
            gap = 0.0 if stamp is None else stamp - position
            if self._kind == "flac" and gap > 1e-3:
                self.has_inner_damage = True
            max_gap = _MAX_BROADCAST_GAP_SECONDS if is_broadcast and position else _MAX_GAP_SECONDS
            if is_broadcast and not -1 < gap < max_gap:
                origin += gap
            # A muted or lossy call has gaps. Filling them keeps later time stamps correct.
            if not (self._has_stamps and _MIN_GAP_SECONDS < gap < max_gap):
                gap = 0.0
            for frames, rate in chain(
                _silence(gap, decoded.rate, decoded.frames.shape[1]), [decoded]
            ):
                skip = max(round((offset - position) * rate), 0)
                position += len(frames) / rate
                if skip < len(frames):
                    yield AudioBlock(frames[skip:], rate)
        self._require_promised_bytes(position or 0)

    def _can_seek(self) -> bool:
        may_restart = self._kind in _READ_FROM_THE_START or self._ogg.is_chained
        return self._time_base > 0 and not may_restart

    def _require_promised_bytes(self, seconds: float) -> None:
        """For the formats whose duration FFmpeg shortens to fit a file that has been cut."""
        if self._ogg.is_cut:
            message = f"The audio ends after {seconds:.1f} s, in the middle of a page."
            raise RowError("corrupt", f"{message} Was the copy interrupted?")
        promised, size = promised_bytes(self._head), self._file.seek(0, 2)
        if promised and self._declared_seconds() is None and size < promised - max(size // 100, 8):
            raise RowError(
                "corrupt",
                f"The audio ends after {seconds:.1f} s, with {size:,} of the {promised:,} bytes "
                "that its header declares. Was the copy interrupted?",
            )

    def _frames(self) -> Iterator[tuple[int | None, AudioBlock]]:
        """Decoded frames with their time stamps. A bad packet becomes silence of its length."""
        stream = self._stream
        converters: dict[tuple[str, str, int], av.AudioResampler] = {}
        decoded_count = failed_count = 0
        is_flac_chain = self._ogg.is_chained and stream.codec_context.name == "flac"
        rate_codes = set()
        for packet in self._container.demux(stream):
            self.packet_bytes += packet.size
            if is_flac_chain and (header := bytes(packet)[:3]).startswith(b"\xff"):
                # FFmpeg would go on at the first stream's rate.
                rate_codes.add(header[-1] % 16)
                if len(rate_codes) > 1:
                    raise RowError("corrupt", "It is a chain of Ogg streams whose rates differ.")
            try:
                frames = packet.decode()
            except av.FFmpegError:
                failed_count += 1
                self.ends_in_damage = True
                seconds = min((packet.duration or 0) * self._time_base, _MAX_PACKET_SECONDS)
                gap = _silence(seconds, stream.rate or 0, stream.channels or 1)
                yield from ((packet.pts, block) for block in gap)
                continue
            for frame in frames:
                assert isinstance(frame, av.AudioFrame)
                decoded_count += 1
                self.has_inner_damage |= self.ends_in_damage
                self.ends_in_damage = False
                sample_format = (frame.format.name, frame.layout.name, frame.sample_rate)
                if sample_format not in converters:
                    converters[sample_format] = av.AudioResampler("flt")
                for packed in converters[sample_format].resample(frame):
                    values = packed.to_ndarray().reshape(packed.samples, -1)
                    yield (
                        frame.pts,
                        AudioBlock(values.astype(np.float32, copy=False), frame.sample_rate),
                    )
        # FFmpeg rejects AMR's comfort-noise packets, which can be most of a quiet call.
        is_quiet_call = decoded_count > 0 and stream.codec_context.name.startswith("amr")
        if failed_count > decoded_count and not is_quiet_call:
            total = decoded_count + failed_count
            message = f"{failed_count} of the file's {total} packets cannot be decoded."
            raise RowError("corrupt", message)


def _chosen_stream(container: av.container.InputContainer, track: int | None) -> av.AudioStream:
    streams = container.streams.audio
    if not streams:
        raise RowError("corrupt", "The file has no audio stream.")
    if track is None:
        marked = (one for one in streams if one.disposition & av.stream.Disposition.default)
        stream = next(marked, streams[0])
    elif track < len(streams):
        stream = streams[track]
    else:
        raise track_error(track, len(streams))
    if stream.codec_context is None:
        raise RowError("corrupt", "There is no decoder for the file's audio codec.")
    return stream


def _silence(seconds: float, rate: int, channels: int) -> Iterator[AudioBlock]:
    for remaining in range(round(seconds * rate), 0, -max(rate, 1)):
        yield AudioBlock(np.zeros((min(remaining, rate), channels), np.float32), rate)


def _coalesce(blocks: Iterator[AudioBlock]) -> Iterator[AudioBlock]:
    """Join a codec's short frames into large blocks of one sample rate and channel count."""
    buffer: list[Samples] = []
    rate = count = 0
    for frames, frame_rate in blocks:
        full = count >= block_frames(rate, frames.shape[1])
        if buffer and (full or (frame_rate, frames.shape[1]) != (rate, buffer[0].shape[1])):
            yield AudioBlock(np.concatenate(buffer), rate)
            buffer = []
            count = 0
        buffer.append(frames)
        rate = frame_rate
        count += len(frames)
    if buffer:
        yield AudioBlock(np.concatenate(buffer), rate)
