"""The models alone beside their peers: no Ray, and the media already decoded."""

import subprocess
import sys
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import contenders, corpora
from benchmarks.race import CORES, race
from benchmarks.scores import Result, identical, mean_ap, wer, wer_beside
from shardwork.connectors.media import EmbeddedMedia
from shardwork.inference.media.images.decoding import decode
from shardwork.inference.tasks.detect import DEFAULT_DETECTOR

WAV2VEC2 = "facebook/wav2vec2-base-960h"

# Low, as mean average precision needs the unsure boxes too.
_THRESHOLD = 0.05


def converted(model: str, scratch: Path) -> str:
    """The model in faster-whisper's format."""
    folder = scratch / f"ctranslate2-{Path(model).name}"
    if not folder.exists():
        command = [Path(sys.executable).with_name("ct2-transformers-converter"), "--model", model]
        command += ["--output_dir", folder, "--copy_files", "tokenizer.json"]
        subprocess.run(command, check=True, capture_output=True, timeout=1800)
    return str(folder)


def short_clips(data: Path, model: str, scratch: Path) -> Iterator[Result]:
    clips = corpora.clips(data / "speech")
    entrants = {
        "peer": partial(contenders.faster_whisper, converted(model, scratch)),
        "generate": partial(contenders.stock_whisper, model),
        "exact": partial(contenders.our_speech, model),
        "fast": partial(contenders.our_speech, model, "fast"),
    }
    laps = race(entrants, clips, chunk=16)
    accuracies = {
        "fast": wer_beside(clips, laps["peer"].answers, laps["fast"].answers),
        "exact": f"{identical(laps['exact'].answers, laps['generate'].answers)} to `generate`",
    }
    for mode, accuracy in accuracies.items():
        seconds = laps[mode].seconds, laps["peer"].seconds
        yield Result(f"Whisper {mode}, model time", "faster-whisper int8", *seconds, accuracy)


def long_recordings(data: Path, model: str, scratch: Path) -> Iterator[Result]:
    wholes = corpora.long_recordings(data)
    ours = partial(contenders.our_speech, model, detect_speech=True)
    peer = partial(contenders.faster_whisper, converted(model, scratch), batched=True)
    modes = {mode: partial(ours, mode) for mode in ("exact", "fast")}
    laps = race({"peer": peer, **modes}, wholes, chunk=1)
    theirs = laps.pop("peer")
    for mode, lap in laps.items():
        yield Result(
            f"Whisper {mode} on long recordings, model time",
            "faster-whisper int8, batched",
            lap.seconds,
            theirs.seconds,
            f"WER {wer(wholes, lap.answers):.2f} against {wer(wholes, theirs.answers):.2f}",
        )


def wav2vec2(data: Path) -> Iterator[Result]:
    clips = corpora.clips(data / "speech")[::4]
    entrants = {
        "peer": partial(contenders.stock_ctc, WAV2VEC2, 8),
        "alone": partial(contenders.stock_ctc, WAV2VEC2, 1),
        "ours": partial(contenders.our_speech, WAV2VEC2),
    }
    laps = race(entrants, clips, chunk=8)
    ours, alone, peer = laps["ours"], laps["alone"], laps["peer"]
    accuracy = (
        f"{identical(ours.answers, alone.answers)} to one clip at a time, which takes "
        f"{alone.seconds:.0f} s (the peer: {identical(peer.answers, alone.answers)})"
    )
    yield Result(
        "wav2vec2, model time", "padded batches of 8", ours.seconds, peer.seconds, accuracy
    )


def detection(data: Path) -> Iterator[Result]:
    paths = sorted((data / "detection/images").iterdir())
    photos = [decode(EmbeddedMedia(path.read_bytes()), 1 << 27) for path in paths]
    given = (DEFAULT_DETECTOR, _THRESHOLD)
    entrants = {
        "peer": partial(contenders.detection_pipeline, *given),
        "exact": partial(contenders.our_detector, *given),
        "fast": partial(contenders.our_detector, *given, "fast"),
    }
    laps = race(entrants, photos, chunk=max(8 // CORES, 1))
    names, truth = [path.name for path in paths], data / "detection/annotations.json"
    scores = {
        name: mean_ap(truth, dict(zip(names, lap.answers, strict=True)))
        for name, lap in laps.items()
    }
    for mode in ("exact", "fast"):
        accuracy = f"mAP {scores[mode]:.1f} against {scores['peer']:.1f}"
        if mode == "exact":
            accuracy += f"; {_same_boxes(laps[mode].answers, laps['peer'].answers)}"
        seconds = laps[mode].seconds, laps["peer"].seconds
        yield Result(f"DETR {mode}, model time", "transformers pipeline", *seconds, accuracy)


def _same_boxes(ours: Sequence[Any], theirs: Sequence[Any]) -> str:
    same = sum(
        any(
            one["label"] == other["label"]
            and abs(one["score"] - other["score"]) < 1e-3
            and np.allclose(one["box"], other["box"], 0, atol=0.1)
            for one in mine
        )
        for mine, others in zip(ours, theirs, strict=True)
        for other in others
    )
    count = max(sum(map(len, side)) for side in (ours, theirs))
    return f"{same} of {count} boxes within 0.1 px and 0.001 of score"
