"""The benchmarks' recordings and photos, with their reference answers."""

import io
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import soundfile
import soxr

from shardwork.connectors.media import EmbeddedMedia
from shardwork.inference.media.audio.decoding import Slice, decode
from shardwork.inference.media.audio.recording import RATE, Samples


class Clip(NamedTuple):
    name: str
    samples: Samples
    text: str
    language: str = "en"


def _listed(folder: Path) -> Iterator[tuple[Clip, list[dict[str, float | str]]]]:
    for line in (folder / "manifest.jsonl").read_text("utf-8").splitlines():
        row = json.loads(line)
        media = EmbeddedMedia((folder / row["audio"]).read_bytes())
        samples = np.concatenate(list(decode(media, Slice(), 1e6)))
        clip = Clip(row["audio"], samples, row["text"], row.get("language", "en"))
        yield clip, row.get("segments", [])


def clips(folder: Path) -> list[Clip]:
    return [clip for clip, _ in _listed(folder)]


def long_recordings(data: Path) -> list[Clip]:
    """Whole chapters, and short clips joined with or without gaps."""
    found = [clip for clip, segments in _listed(data / "speech-extra") if segments]
    short = clips(data / "speech")
    for start in range(0, len(short), 32):
        some = short[start : start + 32]
        gap = 5 * RATE * (start // 32 % 2)
        samples = np.concatenate([np.pad(clip.samples, (0, gap)) for clip in some])
        found.append(Clip("joined", samples, " ".join(clip.text for clip in some)))
    return found


class Conversation(NamedTuple):
    whole: Clip
    turns: list[tuple[float, float, Clip]]
    """Each with its start and end, and its clip at its level."""


def conversation(turns: Sequence[Clip], decibels: float, pause: float = 0.5) -> Conversation:
    """Clips one after another, of which every second is so much quieter."""
    timed, parts, start = [], [], 0.0
    for number, clip in enumerate(turns):
        gain = 0.7 * 10 ** (-decibels * (number % 2) / 20) / np.abs(clip.samples).max()
        samples = (clip.samples * gain).astype(np.float32)
        timed.append((start, start + len(samples) / RATE, clip._replace(samples=samples)))
        parts.append(np.pad(samples, (0, round(pause * RATE))))
        start += len(parts[-1]) / RATE
    text = " ".join(clip.text for clip in turns)
    return Conversation(Clip(turns[0].name, np.concatenate(parts), text), timed)


def conversations(data: Path, decibels: float = 18, seed: int = 0) -> list[Conversation]:
    """Of eight short clips each, in a random order."""
    short = clips(data / "speech")
    order = np.random.default_rng(seed).permutation(len(short))
    groups = [order[start : start + 8] for start in range(0, len(order), 8)]
    return [conversation([short[index] for index in group], decibels) for group in groups]


def in_noise(clip: Clip, decibels: float = 10) -> Clip:
    """With white noise so far below the clip's own level."""
    level = clip.samples.std() / 10 ** (decibels / 20)
    noise = np.random.default_rng(len(clip.samples)).normal(0, level, len(clip.samples))
    return clip._replace(samples=(clip.samples + noise).astype(np.float32))


def by_telephone(clip: Clip) -> Clip:
    """Through 8 kHz mu-law."""
    file = io.BytesIO()
    soundfile.write(file, soxr.resample(clip.samples, RATE, 8000), 8000, "ULAW", format="WAV")
    samples = np.concatenate(list(decode(EmbeddedMedia(file.getvalue()), Slice(), 1e6)))
    return clip._replace(samples=samples)
