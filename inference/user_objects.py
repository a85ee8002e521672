"""Classes and functions that a program gives as they are, such as those of a notebook."""

import hashlib
import inspect
import re
import sys
from collections.abc import Iterator
from types import CodeType
from typing import Any

Objects = dict[str, bytes]
"""The pickles of the objects that workers cannot import, by the `module:name` that a job has."""


def reference_to(given: Any, objects: Objects) -> Any:
    """The `module:name` of a class or function, which may be added to `objects`.

    Any other value is returned as it is.
    """
    if not callable(given):
        return given
    module = getattr(given, "__module__", None) or "__main__"
    name = re.sub(r"\W", "", getattr(given, "__name__", type(given).__name__))
    if module != "__main__" and getattr(sys.modules.get(module), name, None) is given:
        return f"{module}:{name}"
    import cloudpickle

    reference = f"{module}:{name}"
    while reference in objects:
        reference += "_"
    try:
        objects[reference] = cloudpickle.dumps(given)
    except Exception as error:
        raise ValueError(
            f"{name} cannot be sent to the workers, since it refers to something that cannot be "
            f"pickled ({error}). Make that in its __init__"
        ) from None
    return reference


def object_digest(given: Any) -> str:
    """A digest of an object's code and constants. A notebook keeps no source to compare."""
    module = getattr(given, "__module__", None)
    return hashlib.sha256(ascii(list(_parts(given, module, set()))).encode()).hexdigest()


def _parts(value: Any, module: str | None, seen: set[int]) -> Iterator[object]:
    """Of constants, and of the functions and classes of one module, with all that they use."""
    value = getattr(value, "__func__", value)
    if isinstance(value, str | int | float | bytes):
        yield value
    if id(value) in seen or isinstance(value, str | bytes):
        return
    used: list[Any] = []
    if isinstance(value, list | tuple):
        used = list(value)
    elif isinstance(value, dict):
        used = [*value, *value.values()]
    elif inspect.isclass(value) and value.__module__ == module:
        members = sorted(vars(value).items())
        own = (one for name, one in members if callable(one) or not name.startswith("__"))
        used = [*value.__bases__, *own]
    elif inspect.isfunction(value) and value.__module__ == module:
        yield from _code_parts(value.__code__)
        names = value.__code__.co_names
        used = [value.__defaults__, value.__kwdefaults__, *map(value.__globals__.get, names)]
    if used:
        seen.add(id(value))
    for one in used:
        yield from _parts(one, module, seen)


def _code_parts(code: CodeType) -> Iterator[object]:
    yield from (code.co_code, code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _code_parts(constant)
        else:
            yield sorted(map(ascii, constant)) if isinstance(constant, frozenset) else constant
