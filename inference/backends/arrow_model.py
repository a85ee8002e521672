"""Calls a user's class with Arrow record batches, and checks what it returns."""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from shardwork.connectors import tables
from shardwork.connectors.errors import RowError
from shardwork.inference.columns import answer_array, check_declared, input_batch
from shardwork.inference.media.plain import MAX_BATCH_BYTES, in_bounded_batches
from shardwork.inference.media.records import RecordItem

_CALL_SECONDS = 0.5
_MAX_BATCH_ROWS = 8192


class ArrowModel:
    """An instance of a class with `batch_format = "arrow"`."""

    def __init__(self, instance: Any, batch_size: int, *, grows: bool) -> None:
        """With `grows`, a batch grows from `batch_size` for as long as calls stay quick."""
        self.batch_size = batch_size
        self._min_batch_size = batch_size
        self._grows = grows
        self._call: Callable[[pa.RecordBatch], Any] = instance
        self._input_schema: pa.Schema = type(instance).input_schema
        self._columns = pa.schema([(field.name, field.type) for field in type(instance).columns])

    def __call__(self, items: pa.RecordBatch | Sequence[RecordItem]) -> pa.RecordBatch:
        if not isinstance(items, pa.RecordBatch):
            return _joined(list(map(self._call_on_records, in_bounded_batches(items))))
        began = time.monotonic()
        slices = tables.bounded_slices(items, MAX_BATCH_BYTES)
        answers = _joined(list(map(self._call_checked, slices)))
        if self._grows:
            self._resize(len(items), time.monotonic() - began)
        return answers

    def _resize(self, rows: int, seconds: float) -> None:
        fit = int(rows * _CALL_SECONDS / max(seconds, 1e-9))
        # The time of a short batch is mostly the call's own, and is no reason to shrink.
        if fit > self.batch_size or seconds > _CALL_SECONDS:
            self.batch_size = min(max(fit, self._min_batch_size), _MAX_BATCH_ROWS)

    def _call_on_records(self, items: Sequence[RecordItem]) -> pa.RecordBatch:
        """For rows with media, prepared rows and a server's, which come one by one."""
        records = [item.read() for item in items]
        batch, errors = input_batch(self._input_schema, lambda: records)
        if errors:
            raise next(iter(errors.values()))
        return self._call_checked(batch)

    def _call_checked(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        given = self._call(batch)
        if isinstance(given, pa.RecordBatch | pa.Table):
            if len(set(given.schema.names)) < given.num_columns:
                raise ValueError(f"the answer names a column twice: {given.schema.names}")
            given = dict(zip(given.schema.names, given.columns, strict=True))
        if not isinstance(given, Mapping):
            raise TypeError(
                "__call__ must return a RecordBatch, a Table or a dict of arrays, and gave a "
                f"{type(given).__name__}"
            )
        check_declared(given.keys(), self._columns)
        columns = []
        for field in self._columns:
            values = given.get(field.name, pa.nulls(len(batch)))
            column = answer_array(_as_column(field.name, values), field)
            if len(column) != len(batch):
                raise RowError(
                    "model_error",
                    f"The answer's {field.name!r} has {len(column)} values for {len(batch)} rows.",
                )
            columns.append(column)
        return pa.RecordBatch.from_arrays(columns, schema=self._columns)


def _joined(answers: list[pa.RecordBatch]) -> pa.RecordBatch:
    return answers[0] if len(answers) == 1 else pa.concat_batches(answers)


def _as_column(name: str, values: Any) -> pa.Array | Sequence[Any]:
    """A list as it is, and any array as a copy, since a model may use its buffer again."""
    if isinstance(values, list | tuple):
        return values
    if hasattr(values, "isna") and getattr(values, "dtype", None) == np.dtype(object):
        # Arrow would infer one type for these objects, and force them all into it.
        pairs = zip(values, values.isna(), strict=True)
        return [None if is_missing else value for value, is_missing in pairs]
    # NumPy would make the nulls of a pandas or Polars column into NaN.
    if hasattr(values, "isna"):
        values = pa.array(values)
    elif hasattr(values, "__arrow_c_stream__"):
        values = values if isinstance(values, pa.ChunkedArray) else pa.chunked_array(values)
    if isinstance(values, pa.Array | pa.ChunkedArray):
        chunks = values.chunks if isinstance(values, pa.ChunkedArray) else [values]
        try:
            return pa.concat_arrays(chunks)
        except pa.ArrowInvalid:
            # Over 2 GiB, or dictionaries that cannot be joined.
            return list(values.to_pylist())
    array = np.array(values, order="C", subok=True)
    if not array.ndim:
        raise TypeError(f"{name!r} must be an array or a list, and is a {type(values).__name__}")
    # Arrow would end NumPy's text and bytes at their first zero byte.
    if array.dtype.kind in "OSU":
        return list(array.tolist())
    column = pa.array(array.ravel())
    for width in reversed(array.shape[1:]):
        column = pa.FixedSizeListArray.from_arrays(column, width)
    return column
