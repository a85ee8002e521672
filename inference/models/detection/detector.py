"""Finds the objects in pictures. Only views of one size share a batch, so none is padded."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from itertools import islice
from typing import Any

import torch

from shardwork.inference.media.images.picture import Picture, View
from shardwork.inference.models.detection.network import DetectionNetwork, Scaling
from shardwork.inference.models.detection.tiles import Found, merged
from shardwork.inference.models.devices import Batches


class Detector:
    def __init__(self, model: Any, processor: Any, threshold: float, batch_size: int) -> None:
        self.batch_size = batch_size
        self._network = DetectionNetwork(model, _scaling(processor))
        self._processor, self._threshold = processor, threshold
        self._labels = model.config.id2label
        # On a CPU one picture fills the core, and fits the caches better.
        self._batches = Batches(1 if model.device.type == "cpu" else batch_size)

    def __call__(self, items: Sequence[Picture]) -> list[dict[str, Any]]:
        found: list[list[Found]] = [[] for _ in items]
        least = [self._threshold if item.threshold is None else item.threshold for item in items]
        look = partial(self._look, min(least, default=0))
        views = ((row, view) for row, item in enumerate(items) for view in item.views())
        while some := list(islice(views, self.batch_size)):
            by_size: dict[tuple[int, ...], list[tuple[int, View]]] = defaultdict(list)
            for row, view in some:
                by_size[view.pixels.shape].append((row, view))
            for alike in by_size.values():
                answers = self._batches.map(look, [view for _, view in alike])
                for (row, _), answer in zip(alike, answers, strict=True):
                    found[row] += [one for one in answer if one.score > least[row]]
        return [{"detections": _detections(*pair)} for pair in zip(found, items, strict=True)]

    def _look(self, threshold: float, views: Sequence[View]) -> list[list[Found]]:
        output = self._network([view.pixels for view in views])
        regions = torch.tensor([view.region for view in views], dtype=torch.float32)
        sizes = (regions[:, 2:] - regions[:, :2]).flip(1)
        results = self._processor.post_process_object_detection(output, threshold, sizes)
        answers = []
        for view, region, result in zip(views, regions, results, strict=True):
            first, last = region[:2].repeat(2), region[2:].repeat(2)
            boxes = (result["boxes"] + first).clamp(first, last).tolist()
            labels = [self._labels[label] for label in result["labels"].tolist()]
            every = zip(labels, result["scores"].tolist(), map(tuple, boxes), strict=True)
            answers.append([Found(*one, view.region) for one in every])
        return answers


def _detections(found: Sequence[Found], picture: Picture) -> list[dict[str, Any]]:
    """The surest first, and all inside the picture."""
    limits = (picture.width, picture.height) * 2
    detections = []
    for one in sorted(merged(found, picture.width, picture.height), key=lambda one: -one.score):
        box = [round(min(at, most), 2) for at, most in zip(one.box, limits, strict=True)]
        if box[0] < box[2] and box[1] < box[3]:
            detections.append({"label": one.label, "score": one.score, "box": box})
    return detections


def _scaling(processor: Any) -> Scaling:
    size = getattr(processor, "pad_size", None) if processor.do_pad else None
    return Scaling(
        processor.rescale_factor if processor.do_rescale else 1.0,
        processor.image_mean if processor.do_normalize else 0.0,
        processor.image_std if processor.do_normalize else 1.0,
        (size["height"], size["width"]) if size else None,
    )
