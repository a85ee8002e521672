"""Row-wise distances between two columns: 0 where the values agree, and positive otherwise."""

import json
import math
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from shardwork.jobs.commands.scoring.wer import WordAligner, smoothed_rate

Floats = npt.NDArray[np.float64]

_TOLERANCE = 1e-6


def floats(column: pa.Array | pa.ChunkedArray) -> Floats:
    """A numeric column as an array of floats, with NaN for null."""
    values: Floats = column.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    return values


def is_numeric(type: pa.DataType) -> bool:
    return bool(pa.types.is_floating(type) or pa.types.is_integer(type))


def of_words(old: pa.ChunkedArray, new: pa.ChunkedArray, aligner: WordAligner) -> Floats:
    """The smoothed share of words that changed."""
    distances = np.zeros(len(old))
    (rows,) = np.nonzero(~_equal(old, new))
    if len(rows):
        errors, words = aligner.errors(old.take(rows).to_pylist(), new.take(rows).to_pylist())
        distances[rows] = smoothed_rate(errors, words)
    return distances


def of_values(old: pa.ChunkedArray, new: pa.ChunkedArray) -> Floats:
    """The relative difference of numbers, and 1 for any other values that differ."""
    if is_numeric(old.type) and is_numeric(new.type):
        return _of_numbers(old, new)
    if old.type == new.type and not (pa.types.is_nested(old.type) or pa.types.is_null(old.type)):
        return (~_equal(old, new)).astype(np.float64)
    return _of_objects(old.to_pylist(), new.to_pylist())


def of_json(old: pa.ChunkedArray, new: pa.ChunkedArray) -> Floats:
    """1 where two JSON texts hold different values."""
    distances = np.zeros(len(old))
    (rows,) = np.nonzero(~_equal(old, new))
    if len(rows):
        distances[rows] = _of_objects(
            list(map(_parse_json, old.take(rows).to_pylist())),
            list(map(_parse_json, new.take(rows).to_pylist())),
        )
    return distances


def _of_numbers(old: pa.ChunkedArray, new: pa.ChunkedArray) -> Floats:
    before, after = floats(old), floats(new)
    with np.errstate(invalid="ignore"):
        relative = np.abs(after - before) / np.maximum(np.abs(before), np.abs(after))
    relative = np.nan_to_num(relative, nan=1)
    if pa.types.is_integer(old.type) and old.type == new.type:
        # Integers must be equal, also where they are too large for floats to tell apart.
        return np.where(_equal(old, new), 0, relative.clip(_TOLERANCE))
    return np.where(np.isclose(before, after, _TOLERANCE, 0, equal_nan=True), 0, relative)


def _of_objects(old: list[Any], new: list[Any]) -> Floats:
    return 1 - np.array(list(map(_is_close, old, new)), np.float64)


def _parse_json(text: str | None) -> Any:
    try:
        return json.loads(text or "null")
    except (ValueError, RecursionError):
        return text


def _equal(old: pa.ChunkedArray, new: pa.ChunkedArray) -> npt.NDArray[np.bool]:
    both_null = pc.and_(pc.is_null(old), pc.is_null(new))
    equal: npt.NDArray[np.bool] = pc.coalesce(pc.equal(old, new), both_null).to_numpy()
    return equal


def _is_close(old: Any, new: Any) -> bool:
    """Deep equality, with a tolerance for floats."""
    if old == new:
        return True
    if isinstance(old, float) and isinstance(new, float):
        return math.isclose(old, new, rel_tol=_TOLERANCE) or (math.isnan(old) and math.isnan(new))
    if isinstance(old, dict) and isinstance(new, dict):
        return old.keys() == new.keys() and all(_is_close(old[key], new[key]) for key in old)
    if isinstance(old, list) and isinstance(new, list):
        return len(old) == len(new) and all(map(_is_close, old, new))
    return False
