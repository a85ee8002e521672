"""Mean average precision (mAP) against COCO annotations, by pycocotools."""

import copy
import io
from collections import defaultdict
from collections.abc import Collection, Sequence
from contextlib import redirect_stdout
from typing import Any

import numpy as np
import pyarrow as pa
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from shardwork.connectors.text import counted
from shardwork.jobs.commands.scoring.accuracy import (
    Accuracy,
    AccuracyChange,
    GroupAccuracy,
    NoMatchingRows,
    WorstRow,
    group_name,
    value_label,
)
from shardwork.jobs.commands.scoring.coco import CocoAnnotations, CocoId, result_entry
from shardwork.jobs.commands.scoring.top_rows import SHOWN_ROWS, Row

Detections = Sequence[dict[str, Any]] | None

_JACKKNIFE_GROUPS = 20
_MIN_JACKKNIFE_GROUPS = 5


class CocoEvaluation:
    """Detections matched to annotated objects. A failed image has None, and counts as no boxes."""

    def __init__(self, annotations: CocoAnnotations, detections: dict[CocoId, Detections]) -> None:
        self.images = list(detections)
        results = []
        unknown_labels = set()
        for image, boxes in detections.items():
            for detection in boxes or ():
                category = annotations.category(detection["label"])
                if category is None:
                    unknown_labels.add(detection["label"])
                else:
                    results.append(result_entry(image, category, detection))
        self.unknown_labels = sorted(label or "(none)" for label in unknown_labels)
        self._truth = COCO()
        self._truth.dataset = annotations.dataset
        with redirect_stdout(io.StringIO()):
            self._truth.createIndex()
            predicted = self._truth.loadRes(results) if results else COCO()
            self._evaluator = COCOeval(self._truth, predicted, "bbox")
            params = self._evaluator.params
            params.imgIds = list(detections)
            params.maxDets = [100]
            # The first range covers objects of all sizes.
            params.areaRng = params.areaRng[:1]
            params.areaRngLbl = params.areaRngLbl[:1]
            self._evaluator.evaluate()

    def mean_ap(self, images: Collection[CocoId] | None = None) -> float | None:
        """The mAP at IoU 0.5 to 0.95, or None if these images have no annotated object."""
        chosen = set(self.images if images is None else images)
        evaluator = copy.copy(self._evaluator)
        evaluator.evalImgs = [
            entry if entry and entry["image_id"] in chosen else None for entry in evaluator.evalImgs
        ]
        with redirect_stdout(io.StringIO()):
            evaluator.accumulate()
        precision = evaluator.eval["precision"]
        defined = precision[precision > -1]
        return float(defined.mean()) if defined.size else None

    def mistakes(self) -> dict[CocoId, tuple[int, int]]:
        """For each image, its missed objects and its false positives, at IoU 0.5."""
        counts: dict[CocoId, tuple[int, int]] = defaultdict(lambda: (0, 0))
        for entry in filter(None, self._evaluator.evalImgs):
            missed = ((entry["gtMatches"][0] == 0) & (entry["gtIgnore"] == 0)).sum()
            extra = ((entry["dtMatches"][0] == 0) & ~entry["dtIgnore"][0].astype(bool)).sum()
            before = counts[entry["image_id"]]
            counts[entry["image_id"]] = before[0] + int(missed), before[1] + int(extra)
        return counts

    def true_boxes(self, image: CocoId) -> list[dict[str, Any]]:
        """An image's annotated objects, in the form of detections."""
        boxes = (entry["bbox"] for entry in self._truth.imgToAnns[image] if not entry["iscrowd"])
        return [{"box": [x, y, x + width, y + height]} for x, y, width, height in boxes]


class MapScorer:
    """The mAP of an output. It holds only annotated rows, so the annotations bound its memory."""

    def __init__(self, annotations: CocoAnnotations, by: str | None = None) -> None:
        self._annotations = annotations
        self._by = by
        self.columns = [by] if by else []
        self.rows: dict[CocoId, Row] = {}
        self._unscored = 0
        self._is_ambiguous = False

    def add(self, table: pa.Table) -> None:
        positions: dict[CocoId, int] = {}
        ids, sources = table["id"].to_pylist(), table["source"].to_pylist()
        for position, image in enumerate(map(self._annotations.image_of, ids, sources)):
            if image is None:
                continue
            if image in self.rows or image in positions:
                self._is_ambiguous = True
            else:
                positions[image] = position
        self._unscored += len(table) - len(positions)
        if positions:
            rows = table.take(list(positions.values())).to_pylist()
            self.rows.update(zip(positions, rows, strict=True))

    def evaluate(self, images: list[CocoId]) -> CocoEvaluation:
        if not images:
            raise NoMatchingRows(
                f"--reference: no image in {self._annotations.name} is a row of the output. Rows "
                "are matched by the end of their path, or by input.id."
            )
        detections = {image: self.rows[image]["detections"] for image in images}
        return CocoEvaluation(self._annotations, detections)

    def method(self, evaluation: CocoEvaluation) -> str:
        """A description of how the score was computed, and of what it omits."""
        text = (
            "At IoU 0.5 to 0.95, of the boxes above the job's threshold. A failed row counts as an "
            "image with no box."
        )
        if absent := len(self._annotations.dataset["images"]) - len(evaluation.images):
            text += f" Left out, with no row: {counted(absent, 'annotated image')}."
        if unknown := ", ".join(evaluation.unknown_labels[:8]):
            text += f" Labels that the annotations lack are left out: {unknown}."
        if self._is_ambiguous:
            text += " Several rows match one image, and only the first counts."
        return text

    def finish(self) -> tuple[Accuracy, list[WorstRow]]:
        evaluation = self.evaluate(list(self.rows))
        succeeded = [image for image, row in self.rows.items() if not row["error"]]
        accuracy = Accuracy(
            metric="mAP",
            value=evaluation.mean_ap(),
            without_failed=evaluation.mean_ap(succeeded),
            rows=len(self.rows),
            failed=len(self.rows) - len(succeeded),
            unscored=self._unscored,
            method=self.method(evaluation),
            by=self._by,
            groups=self._groups(evaluation),
        )
        return accuracy, self._worst_rows(evaluation, succeeded)

    def _groups(self, evaluation: CocoEvaluation) -> list[GroupAccuracy]:
        if not self._by:
            return []
        members: dict[str, list[CocoId]] = defaultdict(list)
        for image, row in self.rows.items():
            members[group_name(value_label(row[self._by]), members)].append(image)
        groups = [
            GroupAccuracy(name=name, rows=len(images), value=evaluation.mean_ap(images))
            for name, images in members.items()
        ]
        return sorted(groups, key=lambda group: group.value or 0)

    def _worst_rows(self, evaluation: CocoEvaluation, images: list[CocoId]) -> list[WorstRow]:
        mistakes = evaluation.mistakes()
        worst = []
        for image in sorted(images, key=lambda image: -sum(mistakes[image]))[:SHOWN_ROWS]:
            missed, extra = mistakes[image]
            if missed or extra:
                note = f"{missed} missed, {extra} not annotated"
                true_boxes = evaluation.true_boxes(image)
                worst.append(WorstRow(self.rows[image], note, true_boxes=true_boxes))
        return worst


class MapPairScorer:
    """The change in mAP between two outputs."""

    def __init__(self, annotations: CocoAnnotations) -> None:
        self.columns: tuple[list[str], list[str]] = ([], [])
        self._a = MapScorer(annotations)
        self._b = MapScorer(annotations)

    def add(self, a: pa.Table, b: pa.Table) -> None:
        columns = ["id", "source", "error", "detections"]
        self._a.add(a.select(columns))
        self._b.add(b.select(columns))

    def finish(self) -> AccuracyChange:
        images = [image for image in self._a.rows if image in self._b.rows]
        before, after = self._a.evaluate(images), self._b.evaluate(images)
        old, new = before.mean_ap(), after.mean_ap()
        change = interval = None
        if old is not None and new is not None:
            change = new - old
            margin = _margin_of_change(before, after)
            if margin is not None:
                interval = change - margin, change + margin
        failed_in_a = sum(1 for image in images if self._a.rows[image]["error"])
        failed_in_b = sum(1 for image in images if self._b.rows[image]["error"])
        return AccuracyChange(
            metric="mAP",
            a=old,
            b=new,
            change=change,
            interval=interval,
            rows=len(images),
            failed=(failed_in_a, failed_in_b),
            method=self._b.method(after),
        )


def _margin_of_change(before: CocoEvaluation, after: CocoEvaluation) -> float | None:
    """Half of a 95% interval, by a jackknife that leaves out one group of images at a time."""
    images = sorted(before.images, key=str)
    groups = min(_JACKKNIFE_GROUPS, len(images))
    if groups < _MIN_JACKKNIFE_GROUPS:
        return None
    changes = []
    for group in range(groups):
        rest = [image for number, image in enumerate(images) if number % groups != group]
        old, new = before.mean_ap(rest), after.mean_ap(rest)
        if old is None or new is None:
            return None
        changes.append(new - old)
    # Student's t, to within 2% from 4 degrees of freedom on.
    t_value = 1.96 + 2.4 / (groups - 2)
    return float(t_value * np.sqrt((groups - 1) * np.var(changes)))
