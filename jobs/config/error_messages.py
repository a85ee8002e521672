"""Turns pydantic's validation errors into plain lines that name the setting."""

import difflib
from typing import Any

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from shardwork.connectors import uris
from shardwork.inference.backends.endpoint import Price, Rate
from shardwork.inference.backends.registry import BACKENDS
from shardwork.inference.endpoints.config import Column, RequestSettings
from shardwork.inference.steps.registry import STEPS, step_type
from shardwork.jobs.config.input import Input
from shardwork.jobs.config.job import Job, backend_class
from shardwork.jobs.config.sections import Container, Limits, Resources
from shardwork.jobs.config.storage import Storage

_SECTIONS: dict[str, type[BaseModel]] = {
    "": Job,
    "input": Input,
    "resources": Resources,
    "limits": Limits,
    "container": Container,
}
_BACKEND_SECTIONS: dict[str, type[BaseModel]] = {
    "request": RequestSettings,
    "rate": Rate,
    "price": Price,
}
# How many steps of an error's path name the setting. The rest lead into its value.
_DEPTHS = {
    ("backend", "request"): 3,
    ("backend", "rate"): 3,
    ("backend", "price"): 3,
    ("backend", "response"): 4,
}


def explain(error: ValidationError, settings: dict[str, Any]) -> list[str]:
    """One line for each setting at fault, though a union of types reports once per type."""
    lines: dict[str, str] = {}
    for detail in error.errors():
        path = [str(step) for step in detail["loc"]]
        if path[:2] == ["backend", "rate"]:
            # After `rate` comes the name of the alternative that was tried.
            del path[2:3]
        depth = _DEPTHS.get((path[0], path[1]), 2) if len(path) > 1 else 2
        depth += path[0:1] == ["steps"]
        if path[0:1] == ["storage"]:
            # A prefix has dots of its own.
            path[:2] = ["storage" + "".join(f'["{uris.redact(step)}"]' for step in path[1:2])]
        key = ".".join(path[:depth])
        if key in lines:
            continue
        if detail["type"] == "extra_forbidden":
            lines[key] = f"{key} is not a setting. {_suggest(path, settings)}"
        else:
            lines[key] = _describe(detail, key, path)
    return list(lines.values())


def _describe(detail: ErrorDetails, key: str, path: list[str]) -> str:
    kind = detail["type"]
    if kind == "missing" and len(path) <= 2 + (path[0] == "steps"):
        return f"{key} is missing."
    if kind == "string_pattern_mismatch":
        pattern = detail["ctx"]["pattern"]
        return f"{key} is not a name that can be used there: it must match {pattern}"
    if key == "backend.rate" and kind != "value_error":
        return f"{key} must be auto, or a mapping such as {{requests_per_second: 100}}."
    if kind == "unknown_backend":
        return f"backend.type must be one of {', '.join(map(repr, BACKENDS))}."
    if kind in ("model_type", "dict_type") and path[0].startswith("storage") and len(path) == 1:
        return f'{key}: write each entry like "s3://bucket/": {{anonymous: true}}.'
    if kind in ("model_type", "model_attributes_type"):
        return f"{key} must be a mapping of settings."
    if key == "resources.workers" and kind != "value_error":
        return f"{key} must be a number above 0, or [min, max]."
    reason = detail["msg"].removeprefix("Value error, ").replace("Input should", "should")
    return f"{key}: {reason}." if key else f"{reason}."


def _suggest(path: list[str], settings: dict[str, Any]) -> str:
    """What the user may have meant by an unknown key."""
    *parents, name = path
    here = ".".join(parents)
    if here.startswith("storage["):
        return _closest(name, parents, _names(Storage))
    if parents[:1] == ["steps"]:
        return _closest(
            name, parents, _names(STEPS[str(step_type(settings["steps"][int(path[1])]))])
        )
    in_backend = parents[:1] == ["backend"]
    chosen = backend_class(settings["backend"] if in_backend else {})
    sections = {**_SECTIONS, "backend": chosen}
    for section, model in _BACKEND_SECTIONS.items():
        if section in chosen.model_fields:
            sections[f"backend.{section}"] = model

    homes = list(sections.items())
    if not in_backend:
        homes += [("backend", other) for other in BACKENDS.values()]
    for home, model in homes:
        if home != here and name in _names(model):
            return f"Did you mean {home}.{name}?" if home else f"Did you mean {name}?"

    return _closest(name, parents, _names(sections.get(here, Column)))


def _closest(name: str, parents: list[str], siblings: list[str]) -> str:
    anagrams = [other for other in siblings if sorted(other) == sorted(name)]
    if close := anagrams or difflib.get_close_matches(name, siblings, 1):
        return f"Did you mean {'.'.join([*parents, close[0]])}?"
    return f"The settings here are {', '.join(siblings)}."


def _names(model: type[BaseModel]) -> list[str]:
    return [field.alias or name for name, field in model.model_fields.items()]
