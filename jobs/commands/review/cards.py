"""Cards: single rows as a page shows them."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

import numpy as np

from shardwork.inference.columns import as_text
from shardwork.jobs.commands.scoring.top_rows import Row

_MAX_CHARACTERS = 700
_MAX_DIFF_RUNS = 120
_MAX_BOXES = 100
# Only a few wide boxes show their label, or the labels would hide the photo.
_MAX_LABELLED_BOXES = 5
_MIN_LABELLED_WIDTH = 12
_EXCERPT_CONTEXT = 150


@dataclass
class BoxOverlay:
    """A box drawn over a photo, in percent of the upright photo's size."""

    left: float
    top: float
    width: float
    height: float
    label: str
    shows_label: bool = False


@dataclass
class Card:
    """One row on a page: its answer, beside its own clip or photo."""

    row: Row
    note: str = ""
    text: str | None = None
    fields: list[tuple[str, str]] = field(default_factory=list)
    word_diff: list[tuple[str, str]] = field(default_factory=list)
    predicted_boxes: list[BoxOverlay] = field(default_factory=list)
    reference_boxes: list[BoxOverlay] = field(default_factory=list)
    audio_url: str | None = None
    image_url: str | None = None
    media_note: str = ""

    @property
    def id(self) -> str:
        return clipped(self.row["id"], 200)

    def set_word_diff(self, runs: Sequence[tuple[str, str]]) -> None:
        self.word_diff = [(kind, clipped(words, 200)) for kind, words in runs[:_MAX_DIFF_RUNS]]

    def set_predicted_boxes(self, detections: Sequence[dict[str, Any]]) -> None:
        self.predicted_boxes = list(map(self._overlay, detections[:_MAX_BOXES]))
        wide = [box for box in self.predicted_boxes if box.width > _MIN_LABELLED_WIDTH]
        for box in wide[:_MAX_LABELLED_BOXES]:
            box.shows_label = True

    def set_reference_boxes(self, detections: Sequence[dict[str, Any]]) -> None:
        self.reference_boxes = list(map(self._overlay, detections[:_MAX_BOXES]))

    def _overlay(self, detection: dict[str, Any]) -> BoxOverlay:
        size = np.array([self.row.get("width") or 1, self.row.get("height") or 1] * 2)
        corners = np.nan_to_num(100 * np.array(detection["box"], np.float64) / size).clip(0, 100)
        left, top, right, bottom = corners.round(2).tolist()
        label = clipped(detection.get("label") or "", 40)
        if detection.get("score") is not None:
            label += f" {detection['score']:.2f}"
        return BoxOverlay(left, top, round(right - left, 2), round(bottom - top, 2), label)


def clipped(value: object, max_length: int = _MAX_CHARACTERS) -> str:
    """Any value as text, truncated with an ellipsis."""
    if isinstance(value, float):
        return f"{value:.4g}"
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
    return text if len(text) <= max_length else text[:max_length] + "…"


def excerpts(old: object, new: object) -> tuple[str, str]:
    """Two values as short texts that start a little before their first difference."""
    a, b = as_text(old) or "", as_text(new) or ""
    shared_prefix = sum(takewhile(bool, map(str.__eq__, a, b)))
    start = max(shared_prefix - _EXCERPT_CONTEXT, 0)
    ellipsis = "…" if start else ""
    return ellipsis + clipped(a[start:], 300), ellipsis + clipped(b[start:], 300)
