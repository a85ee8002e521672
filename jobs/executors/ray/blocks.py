"""A task as a block of Ray Data: one row, whose large arrays are read in place, with no copy."""

import pickle
from typing import Any

import pyarrow as pa

_MIN_SHARED_BYTES = 64 << 10
_ALIGNMENT = 64


def as_block(pickled: bytes, buffers: list[pickle.PickleBuffer] | None = None) -> pa.Table:
    """The block of a pickle, and of the buffers that were left out of it."""
    views = [buffer.raw() for buffer in buffers or ()]
    padded = [part for view in views for part in (view, bytes(-len(view) % _ALIGNMENT))]
    return pa.table(
        {
            "task": _one_value(pickled),
            "buffers": _one_value(b"".join(padded)),
            "sizes": pa.array([list(map(len, views))], pa.list_(pa.int64())),
        }
    )


def pack(number: int, units: list[Any]) -> pa.Table:
    buffers: list[pickle.PickleBuffer] = []

    def stays_inside(buffer: pickle.PickleBuffer) -> bool:
        if is_large := len(buffer.raw()) >= _MIN_SHARED_BYTES:
            buffers.append(buffer)
        return not is_large

    return as_block(pickle.dumps((number, units), 5, buffer_callback=stays_inside), buffers)


def unpack(table: pa.Table) -> list[Any]:
    """The number and the units of each task in a block. Their large arrays are read-only."""
    tasks = []
    for row in range(len(table)):
        shared = _bytes_of(table["buffers"], row)
        buffers, start = [], 0
        for size in table["sizes"][row].as_py():
            buffers.append(shared[start : start + size])
            start += size + -size % _ALIGNMENT
        tasks.append(pickle.loads(_bytes_of(table["task"], row), buffers=buffers))
    return tasks


def _one_value(data: bytes) -> pa.Array:
    offsets = pa.array([0, len(data)], pa.int64()).buffers()[1]
    return pa.Array.from_buffers(pa.large_binary(), 1, [None, offsets, pa.py_buffer(data)])


def _bytes_of(column: pa.ChunkedArray, row: int) -> memoryview:
    """One value in place. As a scalar, it would be copied."""
    value = next(chunk for chunk in column.slice(row, 1).chunks if len(chunk))
    _, offsets, data = value.buffers()
    start, end = memoryview(offsets).cast("B").cast("q")[value.offset : value.offset + 2]
    return memoryview(data or b"").cast("B")[start:end].toreadonly()
