"""The reviewer for object detections."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardwork.jobs.commands.review.cards import Card, clipped, excerpts
from shardwork.jobs.commands.review.distances import Floats, floats
from shardwork.jobs.commands.review.reviewer import Measure, Reviewer
from shardwork.jobs.commands.scoring.accuracy import PairScorer, Scorer
from shardwork.jobs.commands.scoring.coco import CocoAnnotations
from shardwork.jobs.commands.scoring.mean_ap import Detections, MapPairScorer, MapScorer
from shardwork.jobs.commands.scoring.top_rows import Row
from shardwork.jobs.commands.scoring.wer import WordAligner
from shardwork.jobs.output.reader import OutputReader

_OWN_COLUMNS = ("width", "height", "detections")
_MATCH_IOU = 0.5


class DetectionReviewer(Reviewer):
    """Compares boxes by overlap, scores them by mAP, and allows exporting them as COCO results."""

    main_columns = ("detections",)
    card_columns = ("width", "height")
    export_formats = (*Reviewer.export_formats, "coco")

    worst_caption = "Dashed boxes are the annotated objects."
    confidence_caption = "By their boxes' mean score."
    differences_caption = "Dashed boxes are A's, and solid ones B's."

    def preview(self, row: Row, answer_columns: Sequence[str]) -> dict[str, str]:
        labels = _label_summary(row["detections"])
        return super().preview(row | {"detections": labels}, answer_columns)

    def report_columns(self, reader: OutputReader) -> list[str]:
        return reader.answer_columns

    def measures(self, rows: pa.Table, answer_columns: Sequence[str]) -> list[Measure]:
        boxes = pc.list_flatten(rows["detections"])
        measures = [
            Measure("Labels", pc.struct_field(boxes, "label"), is_label=True),
            Measure("Scores", pc.struct_field(boxes, "score"), bounds=(0, 1)),
            Measure("Boxes in an image", pc.list_value_length(rows["detections"])),
        ]
        if "width" in answer_columns and "height" in answer_columns:
            megapixels = floats(rows["width"]) * floats(rows["height"]) / 1e6
            measures.append(Measure("Megapixels", pa.array(megapixels)))
        others = [name for name in answer_columns if name not in _OWN_COLUMNS]
        return measures + super().measures(rows, others)

    def confidence(self, rows: pa.Table, answer_columns: Sequence[str]) -> Floats:
        """The mean score of each image's boxes, or NaN where it has none."""
        scores = floats(pc.struct_field(pc.list_flatten(rows["detections"]), "score"))
        images = pc.list_parent_indices(rows["detections"].combine_chunks()).to_numpy()
        with np.errstate(invalid="ignore"):
            return np.bincount(images, scores, len(rows)) / np.bincount(images, minlength=len(rows))

    def scorer(self, reader: OutputReader, reference: str, by: str | None, *, raw: bool) -> Scorer:
        return MapScorer(CocoAnnotations(reference), by)

    def card(self, reader: OutputReader, row: Row) -> Card:
        card = Card(row, text=_label_summary(row["detections"]) or "Nothing was found.")
        card.set_predicted_boxes(row["detections"] or ())
        return card

    def distances(
        self, name: str, old: pa.ChunkedArray, new: pa.ChunkedArray, aligner: WordAligner | None
    ) -> Floats:
        return np.array(list(map(_count_unmatched, old.to_pylist(), new.to_pylist())), np.float64)

    def pair_scorer(
        self, a: OutputReader, b: OutputReader, reference: str, *, raw: bool
    ) -> PairScorer:
        return MapPairScorer(CocoAnnotations(reference))

    def difference(self, old: Row, new: Row, columns: Sequence[str]) -> tuple[str, str]:
        before, after = _rounded_boxes(old["detections"]), _rounded_boxes(new["detections"])
        removed = [box for box in before if box not in after]
        added = [box for box in after if box not in before]
        return excerpts(removed, added)

    def difference_card(
        self, b: OutputReader, old: Row, new: Row, columns: Sequence[str], *, raw: bool
    ) -> Card:
        card = self.card(b, new)
        card.set_reference_boxes(old["detections"] or ())
        return card


def _label_summary(detections: Detections) -> str:
    """The labels with their counts, as in `cat (2), dog`."""
    counts = Counter(detection["label"] or "(none)" for detection in detections or ())
    labels = (f"{name} ({count})" if count > 1 else name for name, count in counts.most_common())
    return clipped(", ".join(labels), 300)


def _rounded_boxes(detections: Detections) -> list[tuple[Any, ...]]:
    boxes = []
    for detection in detections or ():
        corners = (round(x) if math.isfinite(x) else x for x in detection["box"])
        boxes.append((detection["label"], *corners))
    return boxes


def _count_unmatched(old: Detections, new: Detections) -> int:
    """The number of boxes, on either side, with no overlapping box of the same label."""
    if old == new:
        return 0
    unmatched_new = list(new or ())
    unmatched_old = 0
    for detection in old or ():
        candidates = [other for other in unmatched_new if other["label"] == detection["label"]]
        overlaps = [_iou(detection["box"], other["box"]) for other in candidates]
        if max(overlaps, default=0) >= _MATCH_IOU:
            unmatched_new.remove(candidates[overlaps.index(max(overlaps))])
        else:
            unmatched_old += 1
    return unmatched_old + len(unmatched_new)


def _iou(a: list[float], b: list[float]) -> float:
    """The intersection over union of two boxes."""
    width = max(min(a[2], b[2]) - max(a[0], b[0]), 0)
    height = max(min(a[3], b[3]) - max(a[1], b[1]), 0)
    intersection = width * height
    union = (a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - intersection
    return intersection / union if union > 0 else float(a == b)
