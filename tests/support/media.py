"""Makes media with the ffmpeg program, and gives files the faults that real ones have."""

import shutil
import struct
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from shardwork.connectors.media import EmbeddedMedia
from shardwork.inference.media.audio.decoding import Slice, decode

VIDEO = ("-f", "lavfi", "-i", "color=size=32x32:rate=10:duration=20")


def ffmpeg(extension, *arguments):
    """The bytes of a file that it has written to disk, and so has given a complete header."""
    assert shutil.which("ffmpeg"), "ffmpeg is not installed; run .ci/tools"
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, f"out.{extension}")
        command = ["ffmpeg", "-nostdin", "-v", "error", *map(str, arguments), path]
        subprocess.run(command, check=True, timeout=120, capture_output=True)
        return path.read_bytes()


def sweep(seconds, start=200):
    """The arguments for an input whose pitch rises by 40 Hz a second, and so tells the time."""
    tone = f"aevalsrc=0.5*sin(2*PI*({start}+20*t)*t):sample_rate=48000:duration={seconds}"
    return "-f", "lavfi", "-i", tone


def pitch(samples, at):
    """In Hz, of the quarter second around a time."""
    part = samples[round(at * 16000) - 2000 :][:4000]
    return int(np.abs(np.fft.rfft(part * np.hanning(len(part)), 16000)).argmax())


def decoded(data, *part, max_seconds=86400, **options):
    blocks = decode(EmbeddedMedia(data), Slice(*part, **options), max_seconds)
    return np.concatenate([np.empty(0, np.float32), *blocks])


def id3v2(size=3000):
    return b"ID3\x03\0\0" + bytes(size >> shift & 127 for shift in (21, 14, 7, 0)) + bytes(size)


def id3v1():
    return b"TAG" + b"A call".ljust(125, b"\0")


def ape_tag(size=40_000):
    """With a picture, whose bytes are random."""
    item = (
        struct.pack("<II", size, 2) + b"Cover Art (Front)\0" + np.random.default_rng(0).bytes(size)
    )

    def frame(flags):
        return b"APETAGEX" + struct.pack("<IIII", 2000, len(item) + 32, 1, flags) + bytes(8)

    return frame(0xA0000000) + item + frame(0x80000000)


def with_wav_length(data, length, *, riff=True):
    at = data.index(b"data") + 4
    whole = struct.pack("<I", min(length + at - 4, 2**32 - 1)) if riff else data[4:8]
    return data[:4] + whole + data[8:at] + struct.pack("<I", length) + data[at + 4 :]


def with_flac_length(data, factor):
    (field,) = struct.unpack(">Q", data[18:26])
    count = field & (2**36 - 1)
    return data[:18] + struct.pack(">Q", field - count + int(count * factor)) + data[26:]


def with_matroska_length(data, factor):
    at = data.index(b"\x44\x89\x88") + 3
    (length,) = struct.unpack(">d", data[at : at + 8])
    return data[:at] + struct.pack(">d", length * factor) + data[at + 8 :]
