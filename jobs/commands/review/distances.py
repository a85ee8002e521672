"""How far apart two answers to the same rows are: 0 where they agree, and otherwise more."""

import json
import math
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from shardwork.jobs.commands.report.charts import floats
from shardwork.jobs.commands.scoring.wer import Words

Distances = npt.NDArray[np.float64]

_SAME_BOX_IOU = 0.5
_TOLERANCE = 1e-6


def of_words(old: pa.ChunkedArray, new: pa.ChunkedArray, words: Words) -> Distances:
    """Words changed, over the words there were. Five more keep one-word rows from leading."""
    distances = np.zeros(len(old))
    if len(rows := np.nonzero(~_equal(old, new))[0]):
        errors, count = words.errors(old.take(rows).to_pylist(), new.take(rows).to_pylist())
        distances[rows] = errors / (count + 5)
    return distances


def of_boxes(old: pa.ChunkedArray, new: pa.ChunkedArray) -> Distances:
    """Boxes with no partner of the same label."""
    return np.array(list(map(_unmatched, old.to_pylist(), new.to_pylist())), np.float64)


def of_values(old: pa.ChunkedArray, new: pa.ChunkedArray) -> Distances:
    """Numbers by their relative difference, and all else by 1."""
    if all(pa.types.is_floating(x.type) or pa.types.is_integer(x.type) for x in (old, new)):
        before, after = floats(old), floats(new)
        with np.errstate(invalid="ignore"):
            apart = np.abs(after - before) / np.maximum(np.abs(before), np.abs(after))
        if pa.types.is_integer(old.type) and old.type == new.type:
            return np.where(_equal(old, new), 0, np.nan_to_num(apart, nan=1).clip(_TOLERANCE))
        same = np.isclose(before, after, _TOLERANCE, 0, equal_nan=True)
        return np.where(same, 0, np.nan_to_num(apart, nan=1))
    if old.type == new.type and not (pa.types.is_nested(old.type) or pa.types.is_null(old.type)):
        return (~_equal(old, new)).astype(np.float64)
    return 1 - np.array(list(map(_close, old.to_pylist(), new.to_pylist())), np.float64)


def of_json(old: pa.ChunkedArray, new: pa.ChunkedArray) -> Distances:
    distances = np.zeros(len(old))
    if len(rows := np.nonzero(~_equal(old, new))[0]):
        parsed = ([_parsed(text) for text in side.take(rows).to_pylist()] for side in (old, new))
        distances[rows] = 1 - np.array(list(map(_close, *parsed)), np.float64)
    return distances


def _parsed(text: str | None) -> Any:
    try:
        return json.loads(text or "null")
    except (ValueError, RecursionError):
        return text


def _equal(old: pa.ChunkedArray, new: pa.ChunkedArray) -> npt.NDArray[np.bool]:
    both_null = pc.and_(pc.is_null(old), pc.is_null(new))
    equal: npt.NDArray[np.bool] = pc.coalesce(pc.equal(old, new), both_null).to_numpy()
    return equal


def _close(old: Any, new: Any) -> bool:
    if old == new:
        return True
    if isinstance(old, float) and isinstance(new, float):
        return math.isclose(old, new, rel_tol=_TOLERANCE) or (math.isnan(old) and math.isnan(new))
    if isinstance(old, dict) and isinstance(new, dict) and old.keys() == new.keys():
        return all(_close(old[key], new[key]) for key in old)
    is_list = isinstance(old, list) and isinstance(new, list) and len(old) == len(new)
    return is_list and all(map(_close, old, new))


def _unmatched(old: list[dict[str, Any]] | None, new: list[dict[str, Any]] | None) -> int:
    if old == new:
        return 0
    left, lost = list(new or ()), 0
    for one in old or ():
        alike = [other for other in left if other["label"] == one["label"]]
        overlaps = [_iou(one["box"], other["box"]) for other in alike]
        if max(overlaps, default=0) >= _SAME_BOX_IOU:
            left.remove(alike[overlaps.index(max(overlaps))])
        else:
            lost += 1
    return lost + len(left)


def _iou(a: list[float], b: list[float]) -> float:
    shared = max(min(a[2], b[2]) - max(a[0], b[0]), 0) * max(min(a[3], b[3]) - max(a[1], b[1]), 0)
    union = (a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - shared
    return shared / union if union > 0 else float(a == b)
