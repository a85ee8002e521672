"""Parakeet's races, on the LibriSpeech clips as they are and through a telephone line."""

import subprocess
import sys
from collections.abc import Iterator, Sequence
from functools import cache, partial
from pathlib import Path

import numpy as np
import soundfile

from benchmarks import contenders, corpora
from benchmarks.corpora import Clip
from benchmarks.model_time import converted
from benchmarks.parakeet import onnx_peer, transformers_script
from benchmarks.race import CORES, Model, race
from benchmarks.scores import Result, identical, wer_beside
from benchmarks.whole_process import race_processes
from tests.support.loopback import ROOT

MODEL = "nvidia/parakeet-tdt-0.6b-v3"

_BATCH_SIZES = (1, 4, 8)
_UNIT = 32


@cache
def _clips(data: Path) -> list[Clip]:
    clean = corpora.clips(data / "speech")
    calls = [corpora.by_telephone(clip)._replace(name=f"8k-{clip.name}") for clip in clean]
    return [*clean, *calls]


def _stock(batch_size: int) -> Model:
    transcribe = transformers_script.load(MODEL)

    def in_sorted_batches(clips: Sequence[Clip]) -> list[str]:
        order = np.argsort([len(clip.samples) for clip in clips])
        batches = [order[start : start + batch_size] for start in range(0, len(order), batch_size)]
        answers = [one for rows in batches for one in transcribe([clips[r].samples for r in rows])]
        return [answers[place]["text"] for place in np.argsort(order)]

    return in_sorted_batches


@cache
def _best_batch_size(data: Path) -> int:
    """That of transformers, on clips of about the median length."""
    by_length = sorted(_clips(data), key=lambda clip: len(clip.samples))
    sample = by_length[len(by_length) // 2 :][: 8 * CORES]
    seconds = {
        size: race({"": partial(_stock, size)}, sample, 8)[""].seconds for size in _BATCH_SIZES
    }
    print(f"transformers' seconds by batch size: {seconds}", file=sys.stderr)
    return min(seconds, key=seconds.__getitem__)


def beside_transformers(data: Path) -> Iterator[Result]:
    clips, size = _clips(data), _best_batch_size(data)
    entrants = {mode: partial(contenders.our_speech, MODEL, mode) for mode in ("exact", "fast")}
    laps = race({"peer": partial(_stock, size), **entrants}, clips, _UNIT)
    peer = laps.pop("peer")
    for mode, lap in laps.items():
        accuracy = wer_beside(clips, peer.answers, lap.answers)
        accuracy += f"; {identical(lap.answers, peer.answers)}"
        beside = f"transformers, batches of {size}"
        yield Result(f"Parakeet {mode}, model time", beside, lap.seconds, peer.seconds, accuracy)


def beside_int8(data: Path, scratch: Path) -> Iterator[Result]:
    clips, folder = _clips(data), scratch / "onnx"
    export = [sys.executable, "-m", onnx_peer.__name__, MODEL, folder]
    if not folder.exists():
        subprocess.run(export, check=True, timeout=3600, cwd=ROOT, stdout=sys.stderr)
    whisper = converted("openai/whisper-small", scratch)
    entrants = {
        "ours": partial(contenders.our_speech, MODEL, "fast"),
        "Parakeet in ONNX Runtime, int8": partial(onnx_peer.load, MODEL, folder),
        "faster-whisper int8, whisper-small": partial(contenders.faster_whisper, whisper),
    }
    laps = race(entrants, clips, _UNIT)
    ours = laps.pop("ours")
    for name, peer in laps.items():
        accuracy = wer_beside(clips, peer.answers, ours.answers)
        yield Result("Parakeet fast, model time", name, ours.seconds, peer.seconds, accuracy)


def whole_process(data: Path, scratch: Path, rounds: int) -> Iterator[Result]:
    clips, corpus, output = _clips(data), scratch / "clips", scratch / "output"
    corpus.mkdir()
    for clip in clips:
        soundfile.write(corpus / clip.name, clip.samples.clip(-1, 1), 16000)
    flags = ["--model", MODEL, "--mode", "fast", "--set=backend.timestamps=words"]
    commands = {
        "peer": [
            transformers_script.__name__,
            corpus,
            output,
            MODEL,
            _best_batch_size(data),
            CORES,
        ],
        "ours": ["shardwork", "transcribe", corpus, output, *flags],
    }
    seconds, said = race_processes(commands, output, "text", rounds)
    theirs, ours = ([by_id[clip.name] for clip in clips] for by_id in said.values())
    yield Result(
        "Parakeet fast with word times, whole process",
        "a transformers process on each core",
        seconds["ours"],
        seconds["peer"],
        wer_beside(clips, theirs, ours),
    )
