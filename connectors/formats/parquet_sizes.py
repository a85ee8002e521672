"""How large a Parquet row group is once it has been decoded.

The footer gives only its encoded size, in which a value that is repeated a million times counts
once. For numbers the count of values tells the rest. Text and bytes have to be measured, which is
cheap where it matters, since a dictionary's indices can be read without expanding them.
"""

from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import accumulate, islice
from typing import BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray

DAMAGE = (pa.ArrowException, OSError, ValueError)
"""The errors of a corrupt or truncated Parquet file."""

_WIDTHS = {"INT32": 4, "FLOAT": 4, "INT64": 8, "DOUBLE": 8, "INT96": 8, "BYTE_ARRAY": 4}
_DICTIONARY = {"PLAIN_DICTIONARY", "RLE_DICTIONARY"}
_SHARED_PREFIXES = "DELTA_BYTE_ARRAY"

# No split has enough rows for values this short to matter.
_SHORT_VALUE_BYTES = 256
# Values this large, such as media, make small splits anyway, and would be costly to read twice.
_LARGE_VALUE_BYTES = 64 << 10
_READ_BYTES = 8 << 20
_SAMPLED_BATCHES = 64
# A column over this size counts as if all of it were like its heaviest run of so many values.
_HEAVY_BYTES = 32 << 20
_RUN_VALUES = 256


def group_bytes(
    file: BinaryIO, metadata: pq.FileMetaData, index: int, columns: Collection[str]
) -> int:
    """The size of some columns of one row group."""
    group = metadata.row_group(index)
    size = 0
    for number in range(group.num_columns):
        chunk = group.column(number)
        path = chunk.path_in_schema
        # A name may have dots of its own.
        if any(prefix in columns for prefix in accumulate(path.split("."), "{}.{}".format)):
            measured = _measure(file, metadata, index, number) if _may_expand(chunk) else 0
            size += max(_footer_bytes(metadata, chunk, number), measured)
    return size


def all_group_bytes(file: BinaryIO, metadata: pq.FileMetaData) -> list[int]:
    """The size of each row group. Measuring ends once a few MiB of reading have found nothing."""
    sizes = [0] * metadata.num_row_groups
    suspects = []
    for index in range(len(sizes)):
        group = metadata.row_group(index)
        for number in range(group.num_columns):
            chunk = group.column(number)
            known = _footer_bytes(metadata, chunk, number)
            sizes[index] += known
            if _may_expand(chunk):
                suspects.append((chunk.total_compressed_size, index, number, known))
    wasted = 0
    # What expands most is small on disk.
    for stored, index, number, known in sorted(suspects):
        hidden = max(_measure(file, metadata, index, number) - known, 0)
        sizes[index] += hidden
        wasted += 0 if hidden > max(known, 1 << 20) else max(stored, _READ_BYTES // 64)
        if wasted >= _READ_BYTES:
            break
    return sizes


def _footer_bytes(metadata: pq.FileMetaData, chunk: pq.ColumnChunkMetaData, number: int) -> int:
    width = _WIDTHS.get(chunk.physical_type) or metadata.schema.column(number).length or 1
    return int(max(chunk.total_uncompressed_size, chunk.num_values * width))


def _may_expand(chunk: pq.ColumnChunkMetaData) -> bool:
    """Whether it could hold a long value that is stored once for many rows."""
    if chunk.physical_type != "BYTE_ARRAY":
        return False
    longest = encoded = chunk.total_uncompressed_size
    if _SHARED_PREFIXES not in chunk.encodings:
        if _DICTIONARY.isdisjoint(chunk.encodings):
            return False
        if chunk.has_dictionary_page:
            # The dictionary's page, if all that compression has saved was saved on it.
            saved = max(encoded - chunk.total_compressed_size, 0)
            longest = chunk.data_page_offset - chunk.dictionary_page_offset + saved
    return bool(longest > _SHORT_VALUE_BYTES and encoded < _LARGE_VALUE_BYTES * chunk.num_values)


def _measure(file: BinaryIO, metadata: pq.FileMetaData, index: int, number: int) -> int:
    """The decoded size of one column of text or bytes."""
    count = metadata.row_group(index).column(number).num_values
    total = values = heaviest = 0
    # Whoever reads the rows meets the damage again, after those that come before it.
    with suppress(*DAMAGE):
        for lengths in filter(len, _value_lengths(file, metadata, index, number)):
            runs = np.add.reduceat(lengths, np.arange(0, len(lengths), _RUN_VALUES))
            heaviest = max(heaviest, int(runs.max()) // min(len(lengths), _RUN_VALUES))
            total += int(runs.sum())
            values += len(lengths)
    return int(heaviest * count if total > _HEAVY_BYTES else total * count // max(values, 1))


def _value_lengths(
    file: BinaryIO, metadata: pq.FileMetaData, index: int, number: int
) -> Iterator[NDArray[np.int64]]:
    """Yield the lengths of a column's values, for as long as long ones may be repeated."""
    group = metadata.row_group(index)
    chunk = group.column(number)
    path, encoded = chunk.path_in_schema, chunk.total_uncompressed_size

    def leaves(rows: int, read_dictionary: list[str]) -> Iterator[pa.Array]:
        reader = pq.ParquetFile(
            file,
            metadata=metadata,
            read_dictionary=read_dictionary,
            buffer_size=1 << 20,
            pre_buffer=False,
        )
        for batch in reader.iter_batches(rows, [index], [path], use_threads=False):
            yield _leaf(batch.column(0))

    is_json = metadata.schema.column(number).logical_type.type == "JSON"
    if is_json or _SHARED_PREFIXES in chunk.encodings:
        # Arrow always expands these, so only their start is read, a few rows at a time.
        few = min(max(_HEAVY_BYTES // encoded, 16), _RUN_VALUES)
        yield from map(_lengths, islice(leaves(few, []), _SAMPLED_BATCHES))
        return
    entries = None
    for leaf in leaves(min(max(_READ_BYTES * group.num_rows // encoded, 1), 65_536), [path]):
        if not pa.types.is_dictionary(leaf.type):
            yield _lengths(leaf)
            return
        lengths = _lengths(leaf.dictionary)
        yield np.append(lengths, 0)[leaf.indices.fill_null(len(lengths)).to_numpy()]
        # A writer whose dictionary is full goes on without it, which shows here as a new one.
        is_short = len(lengths) and lengths.max() <= _SHORT_VALUE_BYTES
        if is_short or entries not in (None, len(lengths)):
            return
        entries = len(lengths) or None


def _leaf(array: pa.Array) -> pa.Array:
    """The values of a nested column of which a single leaf has been read."""
    if isinstance(array, pa.ExtensionArray):
        return _leaf(array.storage)
    if pa.types.is_struct(array.type):
        return _leaf(array.field(0))
    return _leaf(array.values) if pa.types.is_nested(array.type) else array


def _lengths(array: pa.Array) -> NDArray[np.int64]:
    lengths: NDArray[np.int64] = (
        pc.binary_length(array.cast(pa.large_binary())).fill_null(0).to_numpy()
    )
    return lengths
