"""Cuts a picture into overlapping tiles, and merges the boxes that are found in them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardwork.connectors.errors import RowError
from shardwork.inference.media.images.picture import Box

MOST_TILES = 1024

_OVERLAP = 0.25
_SLACK = 0.1
_SAME = 0.5
# A model draws the box of an object that the tile cuts only roughly up to the edge.
_NEAR_EDGE = 0.01

Boxes = NDArray[np.float64]


class Found(NamedTuple):
    label: str
    score: float
    box: Box
    region: Box
    """Of the view that it was found in."""


def tiles(width: int, height: int, side: int) -> list[tuple[int, int, int, int]]:
    """Tiles of one size, evenly spread. A picture that nearly fits in one has none."""

    def spans(length: int) -> list[tuple[int, int]]:
        if length <= side * (1 + _SLACK):
            return [(0, length)]
        spare = length - side
        steps = math.ceil(spare / (side * (1 - _OVERLAP)))
        starts = [round(spare * step / steps) for step in range(steps + 1)]
        return [(start, start + side) for start in starts]

    across, down = spans(width), spans(height)
    if (count := len(across) * len(down)) > MOST_TILES:
        message = (
            f"The image makes {count} tiles, and {MOST_TILES} is the most. Raise backend.tile."
        )
        raise RowError("too_large", message)
    return [(x0, y0, x1, y1) for y0, y1 in down for x0, x1 in across] if count > 1 else []


def merged(found: Sequence[Found], width: int, height: int) -> list[Found]:
    """One box for each object. A whole one stands for its pieces, and pieces alone are joined."""
    if len({one.region for one in found}) < 2:
        return list(found)
    boxes = np.array([one.box for one in found], float)
    regions = np.array([one.region for one in found], float)
    labels = np.array([one.label for one in found])
    inner = regions * [1, 1, -1, -1] > [0, 0, -width, -height]
    reach = _NEAR_EDGE * np.tile(regions[:, 2:] - regions[:, :2], 2)
    cut = (inner & (np.abs(boxes - regions) <= reach)).any(axis=1)
    free, kept = np.ones(len(found), bool), []
    for best in sorted(range(len(found)), key=lambda index: (cut[index], -found[index].score)):
        if not free[best]:
            continue
        free[best], members, seen_in = False, [best], {found[best].region}
        # An object that no view holds whole is followed from tile to tile.
        for member in members if cut[best] else [best]:
            rivals = np.flatnonzero(free & (labels == labels[best]))
            likeness = _likeness(boxes[member], regions[member], boxes[rivals], regions[rivals])
            for rival in rivals[np.argsort(-likeness)[: (likeness > _SAME).sum()]].tolist():
                if found[rival].region not in seen_in:
                    seen_in.add(found[rival].region)
                    members.append(rival)
                    free[rival] = False
        parts = boxes[members if cut[best] else [best]]
        (left, top), (right, bottom) = parts[:, :2].min(0).tolist(), parts[:, 2:].max(0).tolist()
        score = max(found[member].score for member in members)
        kept.append(found[best]._replace(score=score, box=(left, top, right, bottom)))
    return kept


def _likeness(box: Boxes, region: Boxes, boxes: Boxes, regions: Boxes) -> Boxes:
    """Intersection over union, within the part of the picture that both views show."""
    shared = _intersection(region, regions)
    ours, theirs = _intersection(box, shared), _intersection(boxes, shared)
    both = _area(_intersection(ours, theirs))
    likeness: Boxes = both / np.maximum(_area(ours) + _area(theirs) - both, 1e-9)
    return likeness


def _intersection(a: Boxes, b: Boxes) -> Boxes:
    return np.concatenate([np.maximum(a, b)[..., :2], np.minimum(a, b)[..., 2:]], axis=-1)


def _area(boxes: Boxes) -> Boxes:
    area: Boxes = (boxes[..., 2:] - boxes[..., :2]).clip(0).prod(axis=-1)
    return area
