"""Tiled detection: splits a picture into overlapping tiles, and merges their detections."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardwork.connectors.errors import RowError
from shardwork.inference.media.images.picture import Box

MAX_TILES = 1024

_OVERLAP = 0.25
# A side that exceeds the tile by no more than this fraction is not split.
_SLACK = 0.1
_SAME_OBJECT_IOU = 0.5
# When a tile truncates an object, the model's box ends only roughly at the tile's edge.
_NEAR_EDGE = 0.01

Boxes = NDArray[np.float64]


class ViewDetection(NamedTuple):
    """An object that was detected in one view, in the coordinates of the whole picture."""

    label: str
    score: float
    box: Box
    region: Box
    """The region of that view."""


def tiles(width: int, height: int, side: int) -> list[tuple[int, int, int, int]]:
    """Return evenly spaced tiles of one size, or none if the picture nearly fits in one."""

    def spans(length: int) -> list[tuple[int, int]]:
        if length <= side * (1 + _SLACK):
            return [(0, length)]
        excess = length - side
        steps = math.ceil(excess / (side * (1 - _OVERLAP)))
        starts = [round(excess * step / steps) for step in range(steps + 1)]
        return [(start, start + side) for start in starts]

    columns, rows = spans(width), spans(height)
    count = len(columns) * len(rows)
    if count > MAX_TILES:
        message = (
            f"The image needs {count} tiles, and the limit is {MAX_TILES}. Raise backend.tile."
        )
        raise RowError("too_large", message)
    if count == 1:
        return []
    return [(left, top, right, bottom) for top, bottom in rows for left, right in columns]


def merge_detections(
    detections: Sequence[ViewDetection], width: int, height: int
) -> list[ViewDetection]:
    """Reduce the detections of overlapping views to one per object.

    A complete box suppresses the object's other boxes. If every view truncates the object, its
    boxes are joined.
    """
    if len({detection.region for detection in detections}) < 2:
        return list(detections)
    boxes = np.array([detection.box for detection in detections], float)
    regions = np.array([detection.region for detection in detections], float)
    labels = np.array([detection.label for detection in detections])
    truncated = _is_truncated(boxes, regions, width, height)
    unmatched = np.ones(len(detections), bool)

    def matches(index: int) -> list[int]:
        """Return the unmatched boxes that show the same object, highest overlap first."""
        others = np.flatnonzero(unmatched & (labels == labels[index]))
        iou = _shared_iou(boxes[index], regions[index], boxes[others], regions[others])
        indices: list[int] = others[np.argsort(-iou)[: (iou > _SAME_OBJECT_IOU).sum()]].tolist()
        return indices

    merged = []
    order = sorted(range(len(detections)), key=lambda i: (truncated[i], -detections[i].score))
    for best in order:
        if not unmatched[best]:
            continue
        unmatched[best] = False
        members = [best]
        seen_regions = {detections[best].region}
        # `members` grows during the loop, which follows a truncated object from tile to tile.
        sources = members if truncated[best] else [best]
        for source in sources:
            for match in matches(source):
                if detections[match].region not in seen_regions:
                    seen_regions.add(detections[match].region)
                    members.append(match)
                    unmatched[match] = False
        source_boxes = boxes[sources]
        left, top = source_boxes[:, :2].min(0).tolist()
        right, bottom = source_boxes[:, 2:].max(0).tolist()
        score = max(detections[member].score for member in members)
        merged.append(detections[best]._replace(score=score, box=(left, top, right, bottom)))
    return merged


def _is_truncated(boxes: Boxes, regions: Boxes, width: int, height: int) -> NDArray[np.bool_]:
    """Return whether each box touches an edge of its view that lies inside the picture."""
    is_inner_edge = regions * [1, 1, -1, -1] > [0, 0, -width, -height]
    tolerance = _NEAR_EDGE * np.tile(regions[:, 2:] - regions[:, :2], 2)
    return np.asarray((is_inner_edge & (np.abs(boxes - regions) <= tolerance)).any(axis=1))


def _shared_iou(box: Boxes, region: Boxes, boxes: Boxes, regions: Boxes) -> Boxes:
    """Return the intersection over union, within the area that both views show."""
    shared = _intersection(region, regions)
    clipped = _intersection(box, shared)
    others = _intersection(boxes, shared)
    overlap = _area(_intersection(clipped, others))
    iou: Boxes = overlap / np.maximum(_area(clipped) + _area(others) - overlap, 1e-9)
    return iou


def _intersection(a: Boxes, b: Boxes) -> Boxes:
    return np.concatenate([np.maximum(a, b)[..., :2], np.minimum(a, b)[..., 2:]], axis=-1)


def _area(boxes: Boxes) -> Boxes:
    area: Boxes = (boxes[..., 2:] - boxes[..., :2]).clip(0).prod(axis=-1)
    return area
