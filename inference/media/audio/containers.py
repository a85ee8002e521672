"""Reads audio containers by their content: libsndfile for PCM and FLAC, FFmpeg for the rest."""

import re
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
_FFMPEG_OPTIONS = {"format_whitelist": FFMPEG_CONTAINERS, "protocol_whitelist": "none"}
_TRAILING_BYTES = 32 << 10
# Shorter gaps in the time stamps are rounding, and longer ones are damage.
_GAP_SECONDS = (0.1, 3600)
_BLOCK_SECONDS = 10
_BLOCK_VALUES = 4 << 20
# A program that writes to a pipe puts a length at least this large in the header.
_UNKNOWN_LENGTH = 0x7F000000


class Block(NamedTuple):
    frames: Samples
    """One row per frame, one column per channel."""
    rate: int


class Track(NamedTuple):
    promised: float | None
    """Seconds, where the header states them and does not merely estimate."""
    blocks: Iterator[Block]
    container: str
    """Its decoder's name for it, in lower case."""


@contextmanager
def open_track(file: BinaryIO, offset: float) -> Iterator[Track]:
    """The file's audio from `offset` seconds on."""
    head = file.read(1024)
    file.seek(0)
    if not head:
        raise RowError("corrupt", "The file is empty.")
    try:
        stale = _outgrew_its_header(file, head)
        if head.startswith(_SNDFILE_MAGIC) and not stale and (sound := _open_sndfile(file)):
            with sound:
                blocks = _sndfile_blocks(sound, offset)
                yield Track(_sndfile_promise(sound, head), blocks, sound.format.lower())
            return
        file.seek(0)
        options = _FFMPEG_OPTIONS | ({"ignore_length": "1"} if stale else {})
        with av.open(file, "r", container_options=options, metadata_errors="ignore") as box:
            if not box.streams.audio:
                raise RowError("corrupt", "The file has no audio stream.")
            stream = box.streams.audio[0]
            if stream.codec_context is None:
                raise RowError("corrupt", "There is no decoder for the file's audio codec.")
            blocks, name = _merged(_ffmpeg_blocks(box, stream, offset)), box.format.name
            # A server would believe a stale header, and hear only the start.
            name = "" if stale else "webm" if b"webm" in head[:64] else name.split(",")[0]
            yield Track(_ffmpeg_promise(box, stream), blocks, name)
    except soundfile.LibsndfileError as error:
        raise RowError("corrupt", f"The audio breaks off: {error.error_string}") from error
    except av.FFmpegError as error:
        message = f"Not audio that can be decoded ({error.strerror}). It starts with {head[:16]!r}."
        raise RowError("corrupt", message) from error


def _outgrew_its_header(file: BinaryIO, head: bytes) -> bool:
    """Whether a WAV's recorder went on after it last wrote the length. A tag is not more audio."""
    if not re.match(rb"RIFF....WAVE", head, re.DOTALL):
        return False
    file.seek(8 + int.from_bytes(head[4:8], "little"))
    beyond = file.read(_TRAILING_BYTES)
    file.seek(0)
    return len(beyond) == _TRAILING_BYTES and not re.search(rb"(?i)id3|LIST|APETAG", beyond[:12])


def _open_sndfile(file: BinaryIO) -> soundfile.SoundFile | None:
    """None for what is left to FFmpeg: other codecs in WAV, and FLAC of unknown length."""
    try:
        sound = soundfile.SoundFile(file)
    except soundfile.LibsndfileError:
        return None
    if 0 < sound.frames < 1 << 62 and not sound.subtype.startswith("MPEG"):
        return sound
    if sound.frames == 0 and file.seek(0, 2) < 128:
        return sound
    sound.close()
    return None


def _sndfile_promise(sound: soundfile.SoundFile, head: bytes) -> float:
    """libsndfile shortens a truncated file's length to fit, and says so only in its log."""
    seconds: float = sound.frames / sound.samplerate
    if count := re.search(rb"^NIST.*\nsample_count -i (\d+)", head, re.DOTALL):
        return int(count[1]) / int(sound.samplerate)
    if count := re.search(rb"^RF64....WAVEds64.{20}(.{8})", head, re.DOTALL):
        frames = int.from_bytes(count[1], "little")
        return max(seconds, frames / int(sound.samplerate) if frames < 1 << 48 else 0)
    short = re.search(r"(?:data|SSND) : (\d+) \(should be (\d+)\)", sound.extra_info)
    if short and int(short[2]) < int(short[1]) < _UNKNOWN_LENGTH:
        # With no samples to go by, two bytes each is near enough to tell that some are missing.
        bytes_a_second = (
            int(short[2]) / seconds if seconds else 2 * sound.samplerate * sound.channels
        )
        return float(int(short[1]) / bytes_a_second)
    return seconds


def _sndfile_blocks(sound: soundfile.SoundFile, offset: float) -> Iterator[Block]:
    skip = min(round(offset * sound.samplerate), sound.frames)
    if skip and sound.seekable():
        sound.seek(skip)
        skip = 0
    size = min(_BLOCK_SECONDS * sound.samplerate, _BLOCK_VALUES // sound.channels)
    while len(frames := sound.read(size, "float32", always_2d=True)):
        if skip < len(frames):
            yield Block(frames[skip:], sound.samplerate)
        skip = max(skip - len(frames), 0)


def _ffmpeg_promise(box: av.container.InputContainer, stream: av.AudioStream) -> float | None:
    kind = box.format.name.split(",")[0]
    # An MP3 has a start time only if it has the encoder's header, which also counts its frames.
    stated = kind in ("mov", "flac", "ape", "wv") or (kind == "mp3" and stream.start_time)
    if stated and stream.duration and stream.time_base:
        return float(stream.duration * stream.time_base)
    if kind == "matroska" and box.duration and len(box.streams) == 1:
        return box.duration / av.time_base - float((box.start_time or 0) / av.time_base)
    return None


def _ffmpeg_blocks(
    box: av.container.InputContainer, stream: av.AudioStream, offset: float
) -> Iterator[Block]:
    tick = float(stream.time_base or 0)
    origin = stream.start_time or 0
    # Land a little early, since a decoder needs a few packets to settle.
    sought = offset > 2 and tick > 0
    if sought:
        box.seek(origin + int((offset - 1) / tick), stream=stream)
    now: float | None = None if sought else 0.0
    for stamp, decoded in _ffmpeg_frames(box, stream):
        due = None if stamp is None else (stamp - origin) * tick
        now = (due or 0.0) if now is None else now
        # A muted or lossy call has gaps, which keep their time.
        gap = due - now if due and _GAP_SECONDS[0] < due - now < _GAP_SECONDS[1] else 0
        for frames, rate in chain(_silence(gap, decoded.rate, decoded.frames.shape[1]), [decoded]):
            skip = max(round((offset - now) * rate), 0)
            now += len(frames) / rate
            if skip < len(frames):
                yield Block(frames[skip:], rate)


def _silence(seconds: float, rate: int, channels: int) -> Iterator[Block]:
    for left in range(round(seconds * rate), 0, -max(rate, 1)):
        yield Block(np.zeros((min(left, rate), channels), np.float32), rate)


def _ffmpeg_frames(
    box: av.container.InputContainer, stream: av.AudioStream
) -> Iterator[tuple[int | None, Block]]:
    """Decoded frames with their time stamps. A packet that fails becomes silence of its length."""
    converters: dict[tuple[str, str, int], av.AudioResampler] = {}
    good = bad = 0
    for packet in box.demux(stream):
        try:
            frames = packet.decode()
        except av.FFmpegError:
            bad += 1
            seconds = min(float((packet.duration or 0) * (stream.time_base or 0)), _BLOCK_SECONDS)
            gap = _silence(seconds, stream.rate or 0, stream.channels or 1)
            yield from ((packet.pts, block) for block in gap)
            continue
        for frame in frames:
            assert isinstance(frame, av.AudioFrame)
            good += 1
            form = (frame.format.name, frame.layout.name, frame.sample_rate)
            if form not in converters:
                converters[form] = av.AudioResampler("flt")
            for packed in converters[form].resample(frame):
                values = packed.to_ndarray().reshape(packed.samples, -1)
                yield frame.pts, Block(values.astype(np.float32, copy=False), frame.sample_rate)
    # FFmpeg refuses AMR's comfort-noise packets, which can be most of a quiet call.
    if bad > good and not (good and stream.codec_context.name.startswith("amr")):
        raise RowError("corrupt", f"{bad} of the file's {good + bad} packets cannot be decoded.")


def _merged(blocks: Iterator[Block]) -> Iterator[Block]:
    """Joins a codec's short frames, for as long as the rate and the channels stay the same."""
    held: list[Samples] = []
    rate = count = 0
    for frames, frame_rate in blocks:
        full = count >= min(_BLOCK_SECONDS * rate, _BLOCK_VALUES // frames.shape[1])
        if held and (full or (frame_rate, frames.shape[1]) != (rate, held[0].shape[1])):
            yield Block(np.concatenate(held), rate)
            held, count = [], 0
        held.append(frames)
        rate, count = frame_rate, count + len(frames)
    if held:
        yield Block(np.concatenate(held), rate)
