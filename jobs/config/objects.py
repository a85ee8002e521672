"""Puts names in place of the classes and functions that a job's settings hold."""

import inspect
from collections.abc import Callable
from typing import Any

from shardwork.inference.user_objects import Objects, reference_to


def with_references(settings: dict[str, Any], objects: Objects) -> dict[str, Any]:
    """The settings as a job file would have them. `objects` gets those that need a pickle."""

    def section(given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        code = [key for key in ("class", "function") if key in given]
        return given | {key: reference_to(given[key], objects) for key in code}

    def step(given: Any) -> Any:
        if callable(given):
            given = {"class" if inspect.isclass(given) else "function": given}
        return section(given)

    def each(given: Any, convert: Any) -> Any:
        given = [given] if callable(given) else given
        return list(map(convert, given)) if isinstance(given, list | tuple) else given

    converters: dict[str, Callable[[Any], Any]] = {
        "backend": section,
        "steps": lambda given: each(given, step),
        "clean": lambda given: each(given, lambda one: reference_to(one, objects)),
    }
    return settings | {
        key: one(settings[key]) for key, one in converters.items() if key in settings
    }
