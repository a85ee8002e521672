"""The readers of PCM and FLAC: `wave` and libsndfile."""

import re
import wave
from collections.abc import Iterator
from typing import BinaryIO

import numpy as np
import soundfile

from shardwork.inference.media.audio.headers import is_placeholder
from shardwork.inference.media.audio.source import AudioBlock, SourceAudio, block_frames

_SNDFILE_MAGIC = (b"RIFF", b"RIFX", b"RF64", b"FORM", b"fLaC", b"NIST")
# Integer PCM, in one or two channels of 16 bits.
_PLAIN_WAV = re.compile(rb"RIFF.{4}WAVEfmt .{4}\x01\0[\x01\x02]\0.{10}\x10\0", re.DOTALL)


def plain_wav(file: BinaryIO, head: bytes, offset: float) -> SourceAudio | None:
    """A whole WAV file of 16-bit PCM, or None for any other.

    Corpora of short clips are mostly such files, and libsndfile takes longer to open one than
    this takes to read it. The samples are the same.
    """
    if not _PLAIN_WAV.match(head):
        return None
    file.seek(0)
    try:
        reader = wave.Wave_read(file)
    except (wave.Error, EOFError, RuntimeError):
        return None
    channels, rate, count = reader.getnchannels(), reader.getframerate(), reader.getnframes()
    end = file.tell() + 2 * channels * count
    if not (count and 0 < rate < 1 << 31 and end <= file.seek(0, 2)):
        return None

    def blocks() -> Iterator[AudioBlock]:
        size = block_frames(rate, channels)
        for start in range(round(offset * rate), count, size):
            file.seek(end - 2 * channels * (count - start))
            values = np.frombuffer(file.read(2 * channels * min(size, count - start)), "<i2")
            yield AudioBlock((values * np.float32(2**-15)).reshape(-1, channels), rate)

    return SourceAudio(count / rate, blocks(), "wav")


def open_sndfile(file: BinaryIO, head: bytes) -> soundfile.SoundFile | None:
    """Open the file with libsndfile, or return None to leave it to FFmpeg.

    FFmpeg handles other codecs in WAV, and FLAC of unknown length.
    """
    if not head.startswith(_SNDFILE_MAGIC):
        return None
    file.seek(0)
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


def sndfile_audio(sound_file: soundfile.SoundFile, head: bytes, offset: float) -> SourceAudio:
    return SourceAudio(
        _sndfile_duration(sound_file, head),
        _sndfile_blocks(sound_file, offset),
        sound_file.format.lower(),
        is_wide=sound_file.subtype in ("PCM_32", "FLOAT", "DOUBLE"),
    )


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
    if (
        truncated
        and int(truncated[2]) < int(truncated[1])
        and not is_placeholder(int(truncated[1]))
    ):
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
    size = block_frames(sound_file.samplerate, sound_file.channels)
    while left > 0 and len(frames := sound_file.read(size, "float32", always_2d=True)):
        left -= len(frames)
        if skip < len(frames):
            yield AudioBlock(frames[skip:], sound_file.samplerate)
        skip = max(skip - len(frames), 0)
