"""Compares Shardwork's audio with the ffmpeg program's, over codecs, containers, rates and faults.

It prints every disagreement: in length, in where a slice starts, or in whether a file is whole.
"""

import argparse
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from shardwork.connectors.errors import RowError
from tests.support import media
from tests.support.media import decoded, ffmpeg, pitch, sweep

_SECONDS = 6
_TOLERANCE = 0.1
_CODECS = {
    "wav": "pcm_s16le pcm_s24le pcm_f32le pcm_u8 pcm_mulaw adpcm_ms adpcm_ima_wav libmp3lame",
    "aiff": "pcm_s16be",
    "au": "pcm_s16be pcm_mulaw",
    "caf": "pcm_s16le alac",
    "w64": "pcm_s16le",
    "flac": "flac",
    "wv": "wavpack",
    "mp3": "libmp3lame",
    "mp2": "mp2",
    "aac": "aac",
    "ac3": "ac3",
    "eac3": "eac3",
    "ogg": "libvorbis libopus flac",
    "m4a": "aac alac",
    "mka": "aac flac libmp3lame",
    "webm": "libopus libvorbis",
    "wma": "wmav2",
}
_VIDEO_CODECS = {
    "mp4": "aac",
    "mov": "pcm_s16le",
    "mkv": "aac ac3",
    "avi": "libmp3lame pcm_s16le",
    "flv": "aac",
    "wmv": "wmav2",
    "mpg": "mp2",
    "ts": "aac mp2",
    "m2ts": "ac3",
}
_JOINABLE = ("mp3", "mp2", "aac", "ac3", "eac3", "ogg", "flac", "ts", "mpg")


def _encoded(extension: str, codec: str, rate: int, channels: int, start: int = 200) -> bytes:
    video = (*media.VIDEO, "-shortest") if extension in _VIDEO_CODECS else ()
    index = ("-movflags", "faststart") if extension in ("m4a", "mp4", "mov") else ()
    options = ("-c:a", codec, "-ar", rate, "-ac", channels, *index)
    return ffmpeg(extension, *sweep(_SECONDS, start), *video, *options)


def _faults(extension: str, codec: str, data: bytes) -> Iterator[tuple[str, bytes]]:
    yield "whole", data
    yield "cut short", data[: len(data) * 6 // 10]
    yield "ID3v1 after", data + media.id3v1()
    yield "APE tag after", data + media.ape_tag()
    yield "ID3v2 before", media.id3v2() + data
    if extension == "wav":
        for length in (0, len(data) // 2, 10**8, 1 << 30, 0x7FFFF000, 0xFFFFFFFF):
            yield f"length {length}", media.with_wav_length(data, length)
        yield "data length halved", media.with_wav_length(data, len(data) // 2, riff=False)
    for factor in (0, 0.5, 2):
        if extension == "flac":
            yield f"length x {factor}", media.with_flac_length(data, factor)
        elif extension in ("mka", "mkv", "webm"):
            yield f"length x {factor}", media.with_matroska_length(data, factor)
    if extension in _JOINABLE:
        for rate in (48000, 32000):
            try:
                yield f"joined to {rate} Hz", data + _encoded(extension, codec, rate, 2, 1000)
            except subprocess.CalledProcessError:
                continue


def _files(rates: list[int]) -> Iterator[tuple[str, str, str, bytes]]:
    for extension, codecs in (_CODECS | _VIDEO_CODECS).items():
        for codec in codecs.split():
            for number, rate in enumerate(rates):
                try:
                    data = _encoded(extension, codec, rate, 1 + number % 2)
                except subprocess.CalledProcessError:
                    continue
                for fault, changed in _faults(extension, codec, data):
                    yield extension, f"{codec}, {rate} Hz", fault, changed


def _by_ffmpeg(path: Path) -> np.ndarray:
    command = ["ffmpeg", "-nostdin", "-v", "quiet", "-i", str(path), "-ac", "1", "-ar", "16000"]
    ended = subprocess.run([*command, "-f", "f32le", "-"], capture_output=True, timeout=60)
    return np.frombuffer(ended.stdout, np.float32)


def _disagreement(fault: str, data: bytes, theirs: np.ndarray) -> str | None:
    expected = len(theirs) / 16000
    try:
        ours = decoded(data)
    except RowError as error:
        is_right = fault == "cut short" or not expected
        return None if is_right else f"ffmpeg has {expected:.2f} s, and we refuse it: {error}"
    seconds = len(ours) / 16000
    if fault == "cut short":
        return f"we take its {seconds:.2f} s for the whole"
    if abs(seconds - expected) > _TOLERANCE:
        return f"ffmpeg has {expected:.2f} s, and we have {seconds:.2f} s"
    offset = min(seconds, 2 * _SECONDS if "joined" in fault else _SECONDS) - 1.5
    try:
        drift = (pitch(decoded(data, offset, 1), 0.5) - pitch(ours, offset + 0.5)) / 40
    except (RowError, ValueError) as error:
        return f"a slice at {offset:.1f} s fails: {error}"
    return f"a slice starts {drift:+.2f} s off" if abs(drift) > _TOLERANCE else None


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.media_matrix", description=__doc__)
    parser.add_argument("--rates", type=int, nargs="+", default=[48000, 44100, 16000, 8000])
    options = parser.parse_args()
    count = disagreements = 0
    with tempfile.TemporaryDirectory() as folder:
        for extension, stream, fault, data in _files(options.rates):
            path = Path(folder, f"audio.{extension}")
            path.write_bytes(data)
            count += 1
            if what := _disagreement(fault, data, _by_ffmpeg(path)):
                disagreements += 1
                print(f"| {extension} | {stream} | {fault} | {what} |", flush=True)
    print(f"{disagreements} of {count} files disagree.")


if __name__ == "__main__":
    main()
