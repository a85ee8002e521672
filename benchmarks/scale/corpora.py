"""Seeded corpora of short records and short clips."""

import io
import json
import os
import random
from pathlib import Path

import numpy as np
import soundfile

RECORD_FILES = 10
_FILES_IN_A_FOLDER = 1000


def records(folder: Path, count: int) -> Path:
    """About 100 bytes a line."""
    folder.mkdir(parents=True)
    draw = random.Random(0)
    lexicon = ["".join(draw.choices("etaoinshrdlu", k=draw.randint(2, 8))) for _ in range(5000)]
    texts = [
        json.dumps(" ".join(draw.choices(lexicon, k=draw.randint(4, 17)))) for _ in range(99_991)
    ]
    for file in range(RECORD_FILES):
        rows = range(file, count, RECORD_FILES)
        lines = (
            f'{{"id": "row-{n}", "text": {texts[n % len(texts)]}, "n": {n % 97}}}\n' for n in rows
        )
        (folder / f"{file}.jsonl").write_text("".join(lines))
    return folder


def clip(seed: int) -> bytes:
    """20 KB of WAV."""
    noise, file = np.random.default_rng(seed), io.BytesIO()
    soundfile.write(file, noise.uniform(-1, 1, 10_000) * noise.random(), 16_000, format="WAV")
    return file.getvalue()


def clips(folder: Path, count: int) -> Path:
    kinds = [clip(seed) for seed in range(251)]
    for number in range(count):
        path = folder / f"{number // _FILES_IN_A_FOLDER:04}/{number:07}.wav"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(kinds[number % len(kinds)])
    return folder


def linked(source: Path, folder: Path, times: int) -> Path:
    """The corpus so many times over, as hard links."""
    for file in source.rglob("*.*"):
        for copy in range(times):
            path = folder / str(copy) / file.relative_to(source)
            path.parent.mkdir(parents=True, exist_ok=True)
            os.link(file, path)
    return folder
