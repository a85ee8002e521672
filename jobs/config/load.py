"""Reads a job from YAML or a mapping, and says in plain words what is wrong with it."""

import difflib
import os
import re
import sys
from collections.abc import Mapping, Sequence
from typing import Any, get_args

import yaml
from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from shardwork.connectors import uris
from shardwork.connectors.errors import SetupError, StoreError
from shardwork.connectors.stores.client import Stores
from shardwork.inference.backends.remote import Rate
from shardwork.inference.endpoints.config import Column, RequestSettings
from shardwork.jobs.config.job import AnyBackend, Container, Input, Job, Limits, Resources

_MAX_BYTES = 16 << 20
VARIABLE = re.compile(r"\$(\$?)\{(\w+)\}")
_SECTIONS: dict[str, type[BaseModel]] = {
    "": Job,
    "input": Input,
    "resources": Resources,
    "limits": Limits,
    "container": Container,
}
_REMOTE_SECTIONS: dict[str, type[BaseModel]] = {
    "backend.request": RequestSettings,
    "backend.rate": Rate,
}
_BACKENDS = {model.model_fields["type"].default: model for model in get_args(AnyBackend)}


class _Loader(yaml.SafeLoader):
    """PyYAML lets the last of two equal keys win, which would hide half a section."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(None, None, f"{key.value} is set twice", key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


def read_job(
    location: str, overrides: Sequence[str] = (), for_serving: bool = False, portable: bool = False
) -> Job:
    """A job that is read `for_serving` needs no corpus, and no variable that only that names.

    In a `portable` one, `backend.options` keep their `${NAME}`, to be read where it runs.
    """
    settings, name = read_settings(location), uris.redact(location)
    if for_serving:
        given = settings.get("input")
        media = given.get("media") if isinstance(given, dict) else None
        settings |= {"input": {"uri": "unused", "media": media}, "output": "unused"}
    backend = settings.get("backend")
    if not (portable and isinstance(backend, dict) and "options" in backend):
        return build_job(expand(settings, name), overrides, name)
    options = backend.pop("options")
    return build_job(
        with_setting(expand(settings, name), "backend.options", options), overrides, name
    )


def read_settings(location: str) -> dict[str, Any]:
    return read_mapping(location, "job file", " It needs the keys task, input and output.")


def read_mapping(location: str, kind: str, advice: str = "") -> dict[str, Any]:
    """A YAML file at a path or URL, or standard input for `-`."""
    full, name = uris.absolute(location), uris.redact(location)
    try:
        if location == "-":
            data = sys.stdin.buffer.read(_MAX_BYTES + 1)
        else:
            data = Stores().with_credentials(full).read(uris.redact(full), 0, _MAX_BYTES + 1)
    except StoreError as error:
        raise SetupError(f"The {kind} cannot be read. {error}") from error
    if len(data) > _MAX_BYTES:
        raise SetupError(f"{name} is over {_MAX_BYTES >> 20} MiB, too large for a {kind}.")
    if not isinstance(settings := _parse(data, name), dict):
        raise SetupError(f"{name} is not a {kind}.{advice}")
    return settings


def overridden(
    settings: Mapping[str, Any], overrides: Sequence[str], expanded: bool = False
) -> dict[str, Any]:
    merged = dict(settings)
    for override in overrides:
        key, equals, text = override.partition("=")
        if not (key and equals):
            raise SetupError("--set takes key=value, such as --set backend.language=de")
        value = _parse(text, origin := f"--set {key}")
        merged = with_setting(merged, key, expand(value, origin) if expanded else value)
    return merged


def build_job(settings: Mapping[str, Any], overrides: Sequence[str] = (), name: str = "") -> Job:
    """`overrides` are the values of `--set`. `name` says where the settings came from."""
    try:
        return Job.model_validate(overridden(settings, overrides, expanded=True))
    except ValidationError as error:
        # One line for each setting: a union of types reports once per type.
        problems = dict(reversed([_explain(detail) for detail in error.errors()]))
        lines = [f"{name}: {line}" if name else line for line in reversed(problems.values())]
        raise SetupError("\n".join(lines)) from None


def with_setting(settings: Mapping[str, Any], key: str, value: Any) -> dict[str, Any]:
    """A copy of the settings with one dotted key set."""
    head, dot, rest = key.partition(".")
    if not dot:
        return {**settings, head: value}
    section = settings.get(head)
    if not isinstance(section, Mapping):
        section = {"uri": section} if head == "input" and section else {}
    return {**settings, head: with_setting(section, rest, value)}


def expand(value: Any, name: str, values: Mapping[str, str] = os.environ) -> Any:
    """Replace `${NAME}` in every string, after parsing, so that a variable cannot add settings."""

    def variable(match: re.Match[str]) -> str:
        if match[1]:
            return match[0][1:]
        if match[2] not in values:
            raise SetupError(f"{name}: {match[0]} is not set in the environment.")
        return values[match[2]]

    if isinstance(value, Mapping):
        return {key: expand(inner, name, values) for key, inner in value.items()}
    if isinstance(value, list):
        return [expand(inner, name, values) for inner in value]
    return VARIABLE.sub(variable, value) if isinstance(value, str) else value


def _parse(text: bytes | str, name: str) -> Any:
    # PyYAML's own message quotes the line, which may hold a secret.
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = " Inside braces, put a path such as a[0] in quotes." * (
            "got '['" in str(error.problem)
        )
        raise SetupError(f"{name}{line}: not valid YAML: {error.problem}.{hint}") from None
    except yaml.YAMLError:
        raise SetupError(f"{name} is not YAML text. Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise SetupError(f"{name}: not valid YAML: {error}.") from None


def _explain(detail: ErrorDetails) -> tuple[str, str]:
    """The setting at fault, and a sentence about it."""
    path = [str(step) for step in detail["loc"]]
    backend = path.pop(1) if len(path) > 1 and path[0] == "backend" else ""
    # After `rate` comes the name of the alternative that was tried.
    if path[:2] == ["backend", "rate"]:
        del path[2:3]
    depth = {"request": 3, "rate": 3, "response": 4}.get("".join(path[1:2]), 2) if backend else 2
    key = ".".join(path[:depth])
    if detail["type"] == "extra_forbidden":
        return key, f"{key} is not a setting. {_suggestion(path, backend)}"
    if detail["type"] == "missing" and len(path) <= 2:
        return key, f"{key} is missing."
    if detail["type"] == "string_pattern_mismatch":
        return (
            key,
            f"{key} is not a name that can be used there: it must match {detail['ctx']['pattern']}",
        )
    if key == "backend.rate":
        return key, f"{key} must be auto, or a mapping such as {{requests_per_second: 100}}."
    if detail["type"] == "union_tag_invalid":
        return key, f"backend.type must be one of {detail['ctx']['expected_tags']}."
    if detail["type"] in ("model_type", "model_attributes_type"):
        return key, f"{key} must be a mapping of settings."
    if key == "resources.workers" and detail["type"] != "value_error":
        return key, f"{key} must be a number above 0, or [min, max]."
    reason = detail["msg"].removeprefix("Value error, ").replace("Input should", "should")
    return key, f"{key}: {reason}." if key else f"{reason}."


def _suggestion(path: list[str], backend: str) -> str:
    def names(model: type[BaseModel]) -> list[str]:
        return [field.alias or name for name, field in model.model_fields.items()]

    sections, here = dict(_SECTIONS), ".".join(path[:-1])
    sections["backend"] = _BACKENDS[backend or "torch"]
    sections |= {
        name: model
        for name, model in _REMOTE_SECTIONS.items()
        if name.removeprefix("backend.") in sections["backend"].model_fields
    }
    for home, model in [*sections.items(), *(("backend", other) for other in _BACKENDS.values())]:
        if (
            path[-1] in names(model)
            and home != here
            and (model in sections.values() or not backend)
        ):
            return f"Did you mean {'.'.join(filter(None, [home, path[-1]]))}?"
    beside = names(sections.get(here, Column))
    swapped = [name for name in beside if sorted(name) == sorted(path[-1])]
    if close := swapped or difflib.get_close_matches(path[-1], beside, 1):
        return f"Did you mean {'.'.join([*path[:-1], close[0]])}?"
    return f"The settings here are {', '.join(beside)}."
