"""A job's settings by their dotted names, and which of them may change between runs."""

from collections.abc import Iterator
from typing import Any

from pydantic import BaseModel

from shardwork.inference.settings import MayChange

# The keys of any other mapping, such as `backend.options`, are the user's and not settings.
_SECTIONS = ("input", "backend", "backend.request", "resources", "limits", "container")


def dotted(nested: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested settings as one mapping, with keys such as `backend.model`."""
    flat: dict[str, Any] = {}
    for name, value in nested.items():
        key = prefix + name
        if key in _SECTIONS:
            flat |= dotted(value, f"{key}.")
        else:
            flat[key] = value
    return flat


def changeable_settings(job: BaseModel) -> set[str]:
    """The dotted names of the settings that are marked `MayChange`."""
    return set(_marked(job, "", whole_section=False))


def _marked(section: BaseModel, prefix: str, *, whole_section: bool) -> Iterator[str]:
    for name, field in type(section).model_fields.items():
        key = prefix + (field.alias or name)
        is_marked = whole_section or MayChange in field.metadata
        if key in _SECTIONS:
            yield from _marked(getattr(section, name), f"{key}.", whole_section=is_marked)
        elif is_marked:
            yield key
