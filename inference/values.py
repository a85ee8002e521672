"""Which Python values an Arrow type holds unchanged.

`pa.array` forces a value into its type: 4.9 becomes 4, a datetime loses its microseconds, and a
dict the keys that its struct lacks. So each value is first made into a plain one that Arrow is
known to store as it is, or is refused. Rounding to a float type is no change, and nor is a
conversion that loses nothing, such as 4.0 to 4 or text to its UTF-8 bytes.

Each function takes a whole column, and returns that very sequence if it is plain already.
"""

import builtins
import struct
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from functools import partial
from itertools import chain, islice
from numbers import Real
from types import NoneType
from typing import Any, NoReturn
from uuid import UUID

import numpy as np
import pyarrow as pa

Values = Sequence[Any]

LIST_TYPES = (
    pa.ListType,
    pa.LargeListType,
    pa.FixedSizeListType,
    pa.ListViewType,
    pa.LargeListViewType,
)
_NANOSECONDS = {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}
_PACKED_FLOATS = {16: "e", 32: "f"}


def plain_values(values: Values, type: pa.DataType) -> Values:
    """The values as Arrow stores them exactly. Raises ValueError if `type` would change one."""
    if pa.types.is_integer(type):
        return _each(_integer, {int}, values)
    if pa.types.is_floating(type):
        return _floats(type, values)
    if pa.types.is_temporal(type):
        return _each(partial(_temporal, type), set(), values)
    if isinstance(type, LIST_TYPES):
        return _lists(type.value_type, values)
    if pa.types.is_struct(type):
        return _structs(type, values)
    if pa.types.is_map(type):
        return _maps(type, values)
    if pa.types.is_dictionary(type):
        return _dictionary_values(type, values)
    if isinstance(type, pa.BaseExtensionType):
        return _extension_values(type, values)
    # Arrow itself refuses what is not a boolean, text, bytes or a decimal that fits.
    return values


def is_utc(zone: str | None) -> bool:
    """Whether a timestamp type's clock shows UTC, which is what Arrow takes no zone to mean."""
    return zone in (None, "UTC", "Etc/UTC", "+00:00")


def without_extra_keys(value: Any, type: pa.DataType, dropped: set[str]) -> Any:
    """A value without the keys that the structs in `type` lack, which are added to `dropped`."""
    if isinstance(value, dict) and pa.types.is_struct(type):
        types = {field.name: field.type for field in type}
        dropped.update(map(str, value.keys() - types.keys()))
        known = value.keys() & types.keys()
        return {key: without_extra_keys(value[key], types[key], dropped) for key in known}
    if not isinstance(value, list | tuple | np.ndarray) or not has_struct(type):
        return value
    if isinstance(type, LIST_TYPES):
        return [without_extra_keys(item, type.value_type, dropped) for item in value]
    if pa.types.is_map(type) and set(map(builtins.type, value)) <= {tuple}:
        return [(key, without_extra_keys(item, type.item_type, dropped)) for key, item in value]
    return value


def has_struct(type: pa.DataType) -> bool:
    children = (type.field(number).type for number in range(type.num_fields))
    return pa.types.is_struct(type) or any(map(has_struct, children))


def _each(convert: Callable[[Any], Any], plain: set[type], values: Values) -> Values:
    """Convert the values, unless all are None or of the `plain` classes."""
    classes = set(map(type, values))
    classes.discard(NoneType)
    if classes <= plain:
        return values
    unwrapped = (value.as_py() if isinstance(value, pa.Scalar) else value for value in values)
    return [
        value if value is None or type(value) in plain else convert(value) for value in unwrapped
    ]


def _refuse(value: Any) -> NoReturn:
    raise ValueError(f"got {value!r:.60}")


def _number(value: Any) -> Any:
    """A Python number, also from a scalar of NumPy or of a tensor library."""
    if isinstance(value, np.datetime64 | np.timedelta64) or value is np.ma.masked:
        _refuse(value)
    number = value.item() if hasattr(value, "item") else value
    return number if isinstance(number, Real | Decimal) else _refuse(value)


def _integer(value: Any) -> int:
    number = _number(value)
    return int(number) if not isinstance(value, bool) and int(number) == number else _refuse(value)


def _float(value: Any) -> float:
    number = _number(value)
    rounded = float(number)
    return _refuse(value) if abs(rounded) == np.inf and rounded != number else rounded


def _floats(type: pa.DataType, values: Values) -> Values:
    floats = _each(_float, {float}, values)
    if code := _PACKED_FLOATS.get(type.bit_width):
        # Where Arrow would store an infinity, `struct` raises OverflowError.
        present = tuple(filter(None, floats))
        struct.pack(f"={len(present)}{code}", *present)
    return floats


def _temporal(type: pa.DataType, value: Any) -> Any:
    if isinstance(value, np.datetime64 | np.timedelta64):
        return _numpy_temporal(type, value)
    if pa.types.is_date(type):
        if isinstance(value, datetime):
            fits = not (value.utcoffset() or _nanoseconds(value)) and value.time() == time()
        else:
            fits = isinstance(value, date)
    elif pa.types.is_timestamp(type):
        # With a zone on one side only, the time on the clock must stay what it was.
        fits = isinstance(value, datetime) and (
            is_utc(type.tz) if value.utcoffset() is None else bool(type.tz or not value.utcoffset())
        )
    elif pa.types.is_time(type):
        fits = isinstance(value, time) and not value.utcoffset()
    else:
        fits = isinstance(value, timedelta)
    if fits and not pa.types.is_date(type):
        fits = _nanoseconds(value) % _NANOSECONDS[type.unit] == 0
    return value if fits else _refuse(value)


def _nanoseconds(value: Any) -> int:
    """The part of a time or a duration that is under a second. Only pandas counts nanoseconds."""
    if isinstance(value, timedelta):
        return 1000 * value.microseconds + getattr(value, "nanoseconds", 0)
    return int(1000 * value.microsecond + getattr(value, "nanosecond", 0))


def _numpy_temporal(type: pa.DataType, value: np.datetime64 | np.timedelta64) -> Any:
    if np.isnat(value):
        return None
    if isinstance(value, np.datetime64):
        is_direct = pa.types.is_timestamp(type) and is_utc(type.tz)
    else:
        is_direct = pa.types.is_duration(type)
    if is_direct and np.datetime_data(value.dtype) == (type.unit, 1):
        return value
    # In nanoseconds its item is an integer, which is refused.
    return _temporal(type, value.item())


def _dictionary_values(type: pa.DataType, values: Values) -> Values:
    # Arrow crashes on some objects when it builds a dictionary, but not when it builds an array.
    plain: Values = pa.array(plain_values(values, type.value_type), type.value_type).to_pylist()
    return plain


def _extension_values(type: pa.DataType, values: Values) -> Values:
    def stored(value: Any) -> Any:
        if isinstance(value, UUID) and isinstance(type, pa.UuidType):
            return value.bytes
        if isinstance(value, bool) and isinstance(type, pa.Bool8Type):
            return int(value)
        if isinstance(type, pa.FixedShapeTensorType) and np.ndim(value) > 1:
            fits = list(np.shape(value)) == type.shape and not type.permutation
            return list(np.asanyarray(value, object).ravel()) if fits else _refuse(value)
        return value

    return plain_values(_each(stored, set(), values), type.storage_type)


def _lists(item_type: pa.DataType, values: Values) -> Values:
    if _are_vectors_of(item_type, values):
        return values
    lists = _each(partial(_list, item_type), {list}, values)
    items = list(chain.from_iterable(filter(None, lists)))
    plain = plain_values(items, item_type)
    if plain is items:
        return lists
    remaining = iter(plain)
    return [one and list(islice(remaining, len(one))) for one in lists]


def _are_vectors_of(item_type: pa.DataType, values: Values) -> bool:
    """Whether all are NumPy vectors of just that type, such as embeddings, which Arrow copies."""
    if not (pa.types.is_floating(item_type) or pa.types.is_integer(item_type)):
        return False
    dtype = item_type.to_pandas_dtype()
    return all(type(one) is np.ndarray and one.dtype == dtype and one.ndim == 1 for one in values)


def _list(item_type: pa.DataType, value: Any) -> list[Any]:
    if isinstance(value, np.ndarray) and value.ndim == 1 and value.dtype.kind in "fiuU":
        return list(value.tolist())
    is_text = isinstance(value, str | bytes | bytearray)
    if is_text and (isinstance(value, str) or item_type != pa.uint8()):
        _refuse(value)
    # An iterator would be empty when its row is tried again.
    if isinstance(value, Mapping) or not hasattr(value, "__len__"):
        _refuse(value)
    # A tensor gives all its numbers at once far quicker than one by one.
    is_tensor = hasattr(value, "tolist") and not isinstance(value, np.ndarray)
    return list(value.tolist() if is_tensor else value)


def _structs(type: pa.DataType, values: Values) -> Values:
    names = [field.name for field in type]
    dicts = _each(partial(_dict, names), {dict}, values)
    present = list(filter(None, dicts))
    if extra := set().union(*present).difference(names):
        raise ValueError(f"it has no field for the keys {sorted(map(str, extra))[:10]}")
    given = [[one.get(name) for one in present] for name in names]
    plain = [plain_values(column, field.type) for column, field in zip(given, type, strict=True)]
    if all(new is old for new, old in zip(plain, given, strict=True)):
        return dicts
    rows = zip(*plain, strict=True)
    return [one and dict(zip(names, next(rows), strict=True)) for one in dicts]


def _dict(names: list[str], value: Any) -> dict[Any, Any]:
    """A struct's fields from a mapping, a named tuple, a tuple in their order, or their pairs."""
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, tuple) and len(value) == len(names):
        own_names = getattr(value, "_fields", names)
        return dict(zip(own_names if set(own_names) & set(names) else names, value, strict=True))
    if isinstance(value, list) and set(map(type, value)) <= {tuple}:
        return dict(value) if len(dict(value)) == len(value) else _refuse(value)
    _refuse(value)


def _maps(type: pa.DataType, values: Values) -> Values:
    def entries(value: Any) -> Iterable[Any]:
        return list(value.items()) if isinstance(value, Mapping) else value

    entry = pa.struct([("key", type.key_type), ("value", type.item_type)])
    lists = _lists(entry, _each(entries, {list}, values))
    return [
        one and [(pair.get("key"), pair.get("value")) for pair in map(dict, one)] for one in lists
    ]
