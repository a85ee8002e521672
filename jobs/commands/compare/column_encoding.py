"""Passes Arrow columns of any type through DuckDB without changing their values.

DuckDB rejects or rounds some types (256-bit decimals, half floats, nanosecond times) and renames
struct fields that differ only in case. A join only copies values, so such columns travel as raw
bytes, and all fields under numbered names.
"""

from collections.abc import Callable

import pyarrow as pa

_LIST_VIEWS = (pa.ListViewType, pa.LargeListViewType)


def encode(column: pa.ChunkedArray) -> pa.Array:
    """The column in a type that DuckDB returns unchanged."""
    decoded = _decoded_type(column.type)
    if _has_list_view(column.type):
        # Arrow's own cast from a list view gives invalid offsets.
        values = pa.array(column.to_pylist(), decoded)
    else:
        values = column.combine_chunks().cast(decoded)
    return values.view(_transport_type(decoded))


def decode(column: pa.ChunkedArray, original: pa.DataType) -> pa.Array:
    """The inverse of `encode`, except that dictionaries and views stay expanded."""
    decoded = _decoded_type(original)
    return column.combine_chunks().cast(_transport_type(decoded)).view(decoded)


def _decoded_type(type: pa.DataType) -> pa.DataType:
    """The type that holds the same values with no dictionary or view, and allows nulls."""
    if pa.types.is_dictionary(type):
        return _decoded_type(type.value_type)
    if pa.types.is_string_view(type):
        return pa.string()
    if pa.types.is_binary_view(type):
        return pa.binary()
    if pa.types.is_null(type):
        return pa.bool_()
    if pa.types.is_struct(type):
        return pa.struct([(field.name, _decoded_type(field.type)) for field in type])
    if pa.types.is_map(type):
        return pa.map_(_decoded_type(type.key_type), _decoded_type(type.item_type))
    if isinstance(type, _LIST_VIEWS):
        return pa.large_list(_decoded_type(type.value_type))
    return _with_list_items(type, _decoded_type)


def _transport_type(type: pa.DataType) -> pa.DataType:
    """A type with the same memory layout that DuckDB does not interpret."""
    if isinstance(type, pa.BaseExtensionType):
        return _transport_type(type.storage_type)
    if pa.types.is_temporal(type) or pa.types.is_decimal(type) or pa.types.is_float16(type):
        return pa.binary(type.byte_width)
    if pa.types.is_struct(type):
        return pa.struct([(f"f{n}", _transport_type(field.type)) for n, field in enumerate(type)])
    if pa.types.is_map(type):
        entry = pa.struct([("key", type.key_type), ("item", type.item_type)])
        return pa.list_(_transport_type(entry))
    return _with_list_items(type, _transport_type)


def _has_list_view(type: pa.DataType) -> bool:
    children = (type.field(number).type for number in range(type.num_fields))
    return isinstance(type, _LIST_VIEWS) or any(map(_has_list_view, children))


def _with_list_items(
    type: pa.DataType, convert: Callable[[pa.DataType], pa.DataType]
) -> pa.DataType:
    """A list type with its item type converted. Any other type is returned as it is."""
    if pa.types.is_list(type):
        return pa.list_(convert(type.value_type))
    if pa.types.is_large_list(type):
        return pa.large_list(convert(type.value_type))
    if pa.types.is_fixed_size_list(type):
        return pa.list_(convert(type.value_type), type.list_size)
    return type
