"""Audio container readers, chosen by content: `wave`, libsndfile for PCM and FLAC, else FFmpeg."""

import re
import wave
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from typing import BinaryIO, NamedTuple

import av
import numpy as np
import soundfile

from shardwork.connectors.errors import RowError
from shardwork.inference.media.audio.formats import FFMPEG_CONTAINERS
from shardwork.inference.media.audio.recording import Samples

_SNDFILE_MAGIC = (b"RIFF", b"RIFX", b"RF64", b"FORM", b"fLaC", b"NIST")
# Integer PCM, in one or two channels of 16 bits.
_PLAIN_WAV = re.compile(rb"RIFF.{4}WAVEfmt .{4}\x01\0[\x01\x02]\0.{10}\x10\0", re.DOTALL)
_FFMPEG_OPTIONS = {"format_whitelist": FFMPEG_CONTAINERS, "protocol_whitelist": "none"}
_TRAILING_BYTES = 32 << 10
# Shorter gaps in the time stamps are rounding, and longer ones are damage.
_MIN_GAP_SECONDS = 0.1
_MAX_GAP_SECONDS = 3600
_BLOCK_SECONDS = 10
_BLOCK_VALUES = 4 << 20
# A program that writes to a pipe puts a length at least this large in the header.
_UNKNOWN_LENGTH = 0x7F000000


class AudioBlock(NamedTuple):
    """A run of decoded frames, at the file's own sample rate."""

    frames: Samples
    """One row per frame, one column per channel."""
    rate: int


class SourceAudio(NamedTuple):
    """The audio stream of an open file, before mixing and resampling."""

    declared_seconds: float | None
    """The duration in the header, or None if it is absent or only an estimate."""
    blocks: Iterator[AudioBlock]
    container: str
    """The decoder's name for the container format, in lower case."""


@contextmanager
def open_audio(file: BinaryIO, offset: float) -> Iterator[SourceAudio]:
    """Open the file's audio at `offset` seconds. A decoding error is raised as a RowError."""
    head = file.read(1024)
    file.seek(0)
    if not head:
        raise RowError("corrupt", "The file is empty.")
    try:
        stale_header = _has_stale_header(file, head)
        if not stale_header and (source := _plain_wav(file, head, offset)):
            yield source
            return
        file.seek(0)
        try_sndfile = head.startswith(_SNDFILE_MAGIC) and not stale_header
        sound_file = _open_sndfile(file) if try_sndfile else None
        if sound_file:
            with sound_file:
                blocks = _sndfile_blocks(sound_file, offset)
                duration = _sndfile_duration(sound_file, head)
                yield SourceAudio(duration, blocks, sound_file.format.lower())
            return
        file.seek(0)
        options = _FFMPEG_OPTIONS | ({"ignore_length": "1"} if stale_header else {})
        with av.open(file, "r", container_options=options, metadata_errors="ignore") as container:
            stream = _first_audio_stream(container)
            blocks = _coalesce(_ffmpeg_blocks(container, stream, offset))
            # A server would trust a stale header and decode only the start. With no container
            # name, the file is re-encoded before it is sent.
            name = "" if stale_header else _container_name(container, head)
            yield SourceAudio(_ffmpeg_duration(container, stream), blocks, name)
    except soundfile.LibsndfileError as error:
        message = f"The audio is damaged or truncated: {error.error_string}"
        raise RowError("corrupt", message) from error
    except av.FFmpegError as error:
        message = f"Not audio that can be decoded ({error.strerror}). It starts with {head[:16]!r}."
        raise RowError("corrupt", message) from error


def _first_audio_stream(container: av.container.InputContainer) -> av.AudioStream:
    if not container.streams.audio:
        raise RowError("corrupt", "The file has no audio stream.")
    stream = container.streams.audio[0]
    if stream.codec_context is None:
        raise RowError("corrupt", "There is no decoder for the file's audio codec.")
    return stream


def _container_name(container: av.container.InputContainer, head: bytes) -> str:
    # FFmpeg has one name for both Matroska and WebM.
    return "webm" if b"webm" in head[:64] else container.format.name.split(",")[0]


def _has_stale_header(file: BinaryIO, head: bytes) -> bool:
    """Return whether a WAV file has audio past the length in its header.

    A recorder that is interrupted leaves such a file. A trailing metadata tag does not count.
    """
    if not re.match(rb"RIFF....WAVE", head, re.DOTALL):
        return False
    file.seek(8 + int.from_bytes(head[4:8], "little"))
    trailing = file.read(_TRAILING_BYTES)
    file.seek(0)
    return len(trailing) == _TRAILING_BYTES and not re.search(
        rb"(?i)id3|LIST|APETAG", trailing[:12]
    )


def _plain_wav(file: BinaryIO, head: bytes, offset: float) -> SourceAudio | None:
    """A whole WAV file of 16-bit PCM, or None for any other.

    Corpora of short clips are mostly such files, and libsndfile takes longer to open one than
    this takes to read it. The samples are the same.
    """
    if not _PLAIN_WAV.match(head):
        return None
    try:
        reader = wave.Wave_read(file)
    except (wave.Error, EOFError, RuntimeError):
        return None
    channels, rate, count = reader.getnchannels(), reader.getframerate(), reader.getnframes()
    end = file.tell() + 2 * channels * count
    if not (count and 0 < rate < 1 << 31 and end <= file.seek(0, 2)):
        return None

    def blocks() -> Iterator[AudioBlock]:
        size = min(_BLOCK_SECONDS * rate, _BLOCK_VALUES // channels)
        for start in range(round(offset * rate), count, size):
            file.seek(end - 2 * channels * (count - start))
            values = np.frombuffer(file.read(2 * channels * min(size, count - start)), "<i2")
            yield AudioBlock((values * np.float32(2**-15)).reshape(-1, channels), rate)

    return SourceAudio(count / rate, blocks(), "wav")


def _open_sndfile(file: BinaryIO) -> soundfile.SoundFile | None:
    """Open the file with libsndfile, or return None to leave it to FFmpeg.

    FFmpeg handles other codecs in WAV, and FLAC of unknown length.
    """
    try:
        sound_file = soundfile.SoundFile(file)
    except soundfile.LibsndfileError:
        return None
    if 0 < sound_file.frames < 1 << 62 and not sound_file.subtype.startswith("MPEG"):
        return sound_file
    if sound_file.frames == 0 and file.seek(0, 2) < 128:
        return sound_file
    sound_file.close()
    return None


def _sndfile_duration(sound_file: soundfile.SoundFile, head: bytes) -> float:
    """Return the duration in seconds that the header declares.

    libsndfile shortens a truncated file's length to fit, and reports that only in its log.
    """
    seconds: float = sound_file.frames / sound_file.samplerate
    if count := re.search(rb"^NIST.*\nsample_count -i (\d+)", head, re.DOTALL):
        return int(count[1]) / int(sound_file.samplerate)
    if count := re.search(rb"^RF64....WAVEds64.{20}(.{8})", head, re.DOTALL):
        frames = int.from_bytes(count[1], "little")
        return max(seconds, frames / int(sound_file.samplerate) if frames < 1 << 48 else 0)
    truncated = re.search(r"(?:data|SSND) : (\d+) \(should be (\d+)\)", sound_file.extra_info)
    if truncated and int(truncated[2]) < int(truncated[1]) < _UNKNOWN_LENGTH:
        if seconds:
            bytes_per_second = int(truncated[2]) / seconds
        else:
            # Assuming two bytes per sample is close enough to show that samples are missing.
            bytes_per_second = 2 * sound_file.samplerate * sound_file.channels
        return float(int(truncated[1]) / bytes_per_second)
    return seconds


def _sndfile_blocks(sound_file: soundfile.SoundFile, offset: float) -> Iterator[AudioBlock]:
    skip = min(round(offset * sound_file.samplerate), sound_file.frames)
    left = sound_file.frames
    if skip and sound_file.seekable():
        sound_file.seek(skip)
        left, skip = left - skip, 0
    size = min(_BLOCK_SECONDS * sound_file.samplerate, _BLOCK_VALUES // sound_file.channels)
    while left > 0 and len(frames := sound_file.read(size, "float32", always_2d=True)):
        left -= len(frames)
        if skip < len(frames):
            yield AudioBlock(frames[skip:], sound_file.samplerate)
        skip = max(skip - len(frames), 0)


def _ffmpeg_duration(
    container: av.container.InputContainer, stream: av.AudioStream
) -> float | None:
    """Return the duration in seconds that the header declares, unless it is an estimate."""
    kind = container.format.name.split(",")[0]
    # An MP3 has a start time only if it has the encoder's header, which also counts its frames.
    has_exact_duration = kind in ("mov", "flac", "ape", "wv") or (
        kind == "mp3" and stream.start_time
    )
    if has_exact_duration and stream.duration and stream.time_base:
        return float(stream.duration * stream.time_base)
    if kind == "matroska" and container.duration and len(container.streams) == 1:
        return container.duration / av.time_base - float((container.start_time or 0) / av.time_base)
    return None


def _ffmpeg_blocks(
    container: av.container.InputContainer, stream: av.AudioStream, offset: float
) -> Iterator[AudioBlock]:
    """Yield the decoded audio from `offset` seconds on, with gaps filled by silence."""
    time_base = float(stream.time_base or 0)
    origin = stream.start_time or 0
    position: float | None = 0.0
    if offset > 2 and time_base > 0:
        # Seek a little early, since a decoder needs a few packets to warm up.
        container.seek(origin + int((offset - 1) / time_base), stream=stream)
        position = None
    for pts, decoded in _ffmpeg_frames(container, stream):
        timestamp = None if pts is None else (pts - origin) * time_base
        if position is None:
            position = timestamp or 0.0
        # A muted or lossy call has gaps. Filling them keeps later time stamps correct.
        gap = 0.0
        if timestamp and _MIN_GAP_SECONDS < timestamp - position < _MAX_GAP_SECONDS:
            gap = timestamp - position
        for frames, rate in chain(_silence(gap, decoded.rate, decoded.frames.shape[1]), [decoded]):
            skip = max(round((offset - position) * rate), 0)
            position += len(frames) / rate
            if skip < len(frames):
                yield AudioBlock(frames[skip:], rate)


def _silence(seconds: float, rate: int, channels: int) -> Iterator[AudioBlock]:
    for remaining in range(round(seconds * rate), 0, -max(rate, 1)):
        yield AudioBlock(np.zeros((min(remaining, rate), channels), np.float32), rate)


def _ffmpeg_frames(
    container: av.container.InputContainer, stream: av.AudioStream
) -> Iterator[tuple[int | None, AudioBlock]]:
    """Yield decoded frames with their time stamps. A bad packet becomes silence of its length."""
    converters: dict[tuple[str, str, int], av.AudioResampler] = {}
    decoded_count = failed_count = 0
    for packet in container.demux(stream):
        try:
            frames = packet.decode()
        except av.FFmpegError:
            failed_count += 1
            seconds = min(float((packet.duration or 0) * (stream.time_base or 0)), _BLOCK_SECONDS)
            gap = _silence(seconds, stream.rate or 0, stream.channels or 1)
            yield from ((packet.pts, block) for block in gap)
            continue
        for frame in frames:
            assert isinstance(frame, av.AudioFrame)
            decoded_count += 1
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


def _coalesce(blocks: Iterator[AudioBlock]) -> Iterator[AudioBlock]:
    """Join a codec's short frames into large blocks of one sample rate and channel count."""
    buffer: list[Samples] = []
    rate = count = 0
    for frames, frame_rate in blocks:
        full = count >= min(_BLOCK_SECONDS * rate, _BLOCK_VALUES // frames.shape[1])
        if buffer and (full or (frame_rate, frames.shape[1]) != (rate, buffer[0].shape[1])):
            yield AudioBlock(np.concatenate(buffer), rate)
            buffer = []
            count = 0
        buffer.append(frames)
        rate = frame_rate
        count += len(frames)
    if buffer:
        yield AudioBlock(np.concatenate(buffer), rate)
