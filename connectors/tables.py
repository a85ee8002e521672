"""Selects rows of Arrow tables, whatever their columns' types."""

from typing import Any, TypeVar

import numpy as np
import pyarrow as pa

T = TypeVar("T", pa.Table, pa.RecordBatch)


def take(table: T, indices: Any) -> T:
    """`table.take`, which Arrow lacks for `string_view` and `binary_view` columns."""
    try:
        return table.take(indices)
    except pa.ArrowNotImplementedError:
        runs = np.split(indices, np.flatnonzero(np.diff(indices) != 1) + 1)
        slices = [table.slice(run[0] if len(run) else 0, len(run)) for run in runs]
        if isinstance(table, pa.Table):
            return pa.concat_tables(slices).combine_chunks()
        return pa.concat_batches(slices)


def where(table: T, mask: Any) -> T:
    """`table.filter`, likewise."""
    return take(table, np.flatnonzero(np.asarray(mask, bool)))
