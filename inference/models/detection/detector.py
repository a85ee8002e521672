"""The object detector: batches views, runs the network and builds the `detections` column."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from itertools import islice
from typing import Any

import torch

from shardwork.inference.media.images.picture import ImageItem, View
from shardwork.inference.models.detection.network import DetectionNetwork, PixelScaling
from shardwork.inference.models.detection.tiles import ViewDetection, merge_detections
from shardwork.inference.models.devices import AdaptiveBatcher


class Detector:
    """A loaded detection model. Only views of one size share a batch, so none is padded.

    `batched` says whether views go through the network together. By default they do only on a
    GPU: on a CPU, one picture saturates the core and fits the caches better.
    """

    def __init__(
        self,
        model: Any,
        processor: Any,
        threshold: float,
        batch_size: int,
        *,
        batched: bool | None = None,
    ) -> None:
        self.batch_size = batch_size
        self._network = DetectionNetwork(model, _pixel_scaling(processor))
        self._processor = processor
        self._threshold = threshold
        self._labels = model.config.id2label
        if batched is None:
            batched = model.device.type != "cpu"
        self._batcher = AdaptiveBatcher(batch_size if batched else 1)

    def __call__(self, items: Sequence[ImageItem]) -> list[dict[str, Any]]:
        """Return the output columns for each picture."""
        detections: list[list[ViewDetection]] = [[] for _ in items]
        thresholds = [
            self._threshold if item.threshold is None else item.threshold for item in items
        ]
        detect = partial(self._detect, min(thresholds, default=0))
        views = ((row, view) for row, item in enumerate(items) for view in item.views())
        while batch := list(islice(views, self.batch_size)):
            by_size: dict[tuple[int, ...], list[tuple[int, View]]] = defaultdict(list)
            for row, view in batch:
                by_size[view.pixels.shape].append((row, view))
            for same_size in by_size.values():
                results = self._batcher.map(detect, [view for _, view in same_size])
                for (row, _), result in zip(same_size, results, strict=True):
                    detections[row] += [found for found in result if found.score > thresholds[row]]
        return [
            {"detections": _to_column(found, picture)}
            for found, picture in zip(detections, items, strict=True)
        ]

    def _detect(self, threshold: float, views: Sequence[View]) -> list[list[ViewDetection]]:
        """Return each view's detections, with boxes in the coordinates of its picture."""
        output = self._network([view.pixels for view in views])
        regions = torch.tensor([view.region for view in views], dtype=torch.float32)
        sizes = (regions[:, 2:] - regions[:, :2]).flip(1)
        results = self._processor.post_process_object_detection(output, threshold, sizes)
        detections = []
        for view, region, result in zip(views, regions, results, strict=True):
            top_left = region[:2].repeat(2)
            bottom_right = region[2:].repeat(2)
            boxes = (result["boxes"] + top_left).clamp(top_left, bottom_right).tolist()
            labels = [self._labels[label] for label in result["labels"].tolist()]
            fields = zip(labels, result["scores"].tolist(), map(tuple, boxes), strict=True)
            detections.append(
                [ViewDetection(label, score, box, view.region) for label, score, box in fields]
            )
        return detections


def _to_column(detections: Sequence[ViewDetection], picture: ImageItem) -> list[dict[str, Any]]:
    """Merge the detections of a picture's views, clip them to it, and sort by descending score."""
    limits = (picture.width, picture.height) * 2
    merged = merge_detections(detections, picture.width, picture.height)
    column = []
    for detection in sorted(merged, key=lambda detection: -detection.score):
        box = [
            round(min(edge, limit), 2) for edge, limit in zip(detection.box, limits, strict=True)
        ]
        if box[0] < box[2] and box[1] < box[3]:
            column.append({"label": detection.label, "score": detection.score, "box": box})
    return column


def _pixel_scaling(processor: Any) -> PixelScaling:
    size = getattr(processor, "pad_size", None) if processor.do_pad else None
    return PixelScaling(
        factor=processor.rescale_factor if processor.do_rescale else 1.0,
        mean=processor.image_mean if processor.do_normalize else 0.0,
        std=processor.image_std if processor.do_normalize else 1.0,
        padded_size=(size["height"], size["width"]) if size else None,
    )
