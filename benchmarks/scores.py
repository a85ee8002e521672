"""Accuracy: word error rates with their interval, and COCO's mean average precision."""

import io
from collections.abc import Callable, Mapping, Sequence
from contextlib import redirect_stdout
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import jiwer
import numpy as np

from benchmarks.corpora import Clip


class Result(NamedTuple):
    """One line of the benchmark's table."""

    work: str
    beside: str
    seconds: float
    peer_seconds: float
    accuracy: str

    @property
    def ratio(self) -> float:
        return self.peer_seconds / self.seconds


@cache
def _normaliser(english: bool) -> Callable[[str], str]:
    from transformers import WhisperTokenizer

    tokenizer = WhisperTokenizer.from_pretrained("openai/whisper-tiny")
    return tokenizer.normalize if english else tokenizer.basic_normalize


def _counts(clips: Sequence[Clip], texts: Sequence[str]) -> np.ndarray:
    """The errors and the reference's words, for each clip."""
    counts = []
    for clip, text in zip(clips, texts, strict=True):
        normalise = _normaliser(clip.language == "en")
        found = jiwer.process_words(normalise(clip.text), normalise(text))
        errors = found.substitutions + found.deletions + found.insertions
        counts.append((errors, len(found.references[0])))
    return np.array(counts)


def wer(clips: Sequence[Clip], texts: Sequence[str]) -> float:
    errors, words = _counts(clips, texts).sum(axis=0)
    return float(100 * errors / words)


def wer_change(clips: Sequence[Clip], before: Sequence[str], after: Sequence[str]) -> str:
    """In points, with a 95% interval from resampling the clips."""
    old, new = _counts(clips, before), _counts(clips, after)
    more, words = new[:, 0] - old[:, 0], old[:, 1]
    draws = np.random.default_rng(0).integers(len(clips), size=(10_000, len(clips)))
    low, high = np.percentile(100 * more[draws].sum(1) / words[draws].sum(1), [2.5, 97.5])
    return f"{100 * more.sum() / words.sum():+.2f} ({low:+.2f} to {high:+.2f})"


def wer_beside(clips: Sequence[Clip], theirs: Sequence[str], ours: Sequence[str]) -> str:
    change = wer_change(clips, theirs, ours)
    return f"WER {wer(clips, ours):.2f} against {wer(clips, theirs):.2f}: {change}"


def identical(ours: Sequence[str], theirs: Sequence[str]) -> str:
    return f"{sum(a == b for a, b in zip(ours, theirs, strict=True))} of {len(ours)} identical"


def mean_ap(annotations: Path, found: Mapping[str, Sequence[dict[str, Any]]]) -> float:
    """At IoU 0.5 to 0.95, over the images in `found`, which has each file name's detections."""
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    with redirect_stdout(io.StringIO()):
        truth = COCO(annotations)
        images = {Path(image["file_name"]).name: id for id, image in truth.imgs.items()}
        labels = {category["name"]: id for id, category in truth.cats.items()}
        results = [
            {
                "image_id": images[name],
                "category_id": labels[one["label"]],
                "score": one["score"],
                "bbox": [*one["box"][:2], *np.subtract(one["box"][2:], one["box"][:2])],
            }
            for name, detections in found.items()
            for one in detections
            if one["label"] in labels
        ]
        scoring = COCOeval(truth, truth.loadRes(results), "bbox")
        scoring.params.imgIds = [images[name] for name in found]
        scoring.evaluate()
        scoring.accumulate()
        scoring.summarize()
    return float(100 * scoring.stats[0])
