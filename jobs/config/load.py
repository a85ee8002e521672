"""Reads a job from YAML or a mapping, with its `${NAME}` variables and `--set` overrides."""

import os
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import yaml
from pydantic import ValidationError

from shardwork.connectors import uris
from shardwork.connectors.errors import SetupError, StoreError
from shardwork.connectors.secret_names import reads_as_secret
from shardwork.connectors.secrets import Secret
from shardwork.connectors.stores.client import Stores
from shardwork.jobs.config.error_messages import explain
from shardwork.jobs.config.input import ROW_SETTINGS
from shardwork.jobs.config.job import Job

_MAX_BYTES = 16 << 20
SECRET_TAG = "!secret"
VARIABLE = re.compile(r"\$(\$?)\{(\w+)\}")


class _StrictLoader(yaml.SafeLoader):
    """A YAML loader that refuses a repeated key, which would hide half a section."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(None, None, f"{key.value} is set twice", key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


def _construct_secret(loader: _StrictLoader, node: Any) -> Secret:
    return Secret(loader.construct_scalar(node))


_StrictLoader.add_constructor(SECRET_TAG, _construct_secret)


def read_job(
    location: str, overrides: Sequence[str] = (), for_serving: bool = False, portable: bool = False
) -> Job:
    """The job in a job file.

    One that is read `for_serving` needs no corpus, and no variable that only that names.
    In a `portable` one, the `options` of the backend and the steps keep their `${NAME}`, to be read
    where it runs.
    """
    settings, name = read_settings(location), uris.redact(location)
    if for_serving:
        given = settings.get("input")
        of_a_row = {
            key: given[key] for key in ROW_SETTINGS if isinstance(given, dict) and key in given
        }
        settings |= {"input": {"uri": "unused", **of_a_row}, "output": "unused"}
    if not portable:
        return build_job(expand(settings, name), overrides, name)
    settings = overridden(settings, overrides)

    def but_for_options(section: Any) -> Any:
        if not (isinstance(section, dict) and "options" in section):
            return expand(section, name)
        return expand(section | {"options": {}}, name) | {"options": section["options"]}

    for key, value in settings.items():
        is_list = isinstance(value, list)
        settings[key] = list(map(but_for_options, value)) if is_list else but_for_options(value)
    return build_job(settings, (), name)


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
    """The settings with the values of `--set`, whose variables are `expanded` if asked."""
    merged = dict(settings)
    for override in overrides:
        key, equals, text = override.partition("=")
        if not (key and equals):
            raise SetupError("--set takes key=value, such as --set backend.language=de")
        origin = f"--set {key}"
        value = _parse(text, origin)
        merged = with_setting(merged, key, expand(value, origin) if expanded else value)
    return merged


def build_job(settings: Mapping[str, Any], overrides: Sequence[str] = (), name: str = "") -> Job:
    """Validate settings. `overrides` are the values of `--set`, and `name` is the job file's."""
    settings = overridden(settings, overrides, expanded=True)
    try:
        return Job.model_validate(settings)
    except ValidationError as error:
        prefix = f"{name}: " if name else ""
        raise SetupError("\n".join(prefix + line for line in explain(error, settings))) from None


def with_setting(settings: Mapping[str, Any], key: str, value: Any) -> dict[str, Any]:
    """A copy of the settings with one dotted key set."""
    head, dot, rest = key.partition(".")
    if not dot:
        return {**settings, head: value}
    section = settings.get(head)
    if not isinstance(section, Mapping):
        section = {"uri": section} if head in ("input", "output") and section else {}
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
    return substituted(value, variable) if isinstance(value, str) else value


def is_secret_variable(name: str) -> bool:
    # The shell's PWD is no password.
    return name != "PWD" and reads_as_secret(name)


def substituted(text: str, variable: Callable[[re.Match[str]], str]) -> str:
    """The text with each `${NAME}` replaced. It is a `Secret` if a secret's variable went in."""
    parts = []

    def replace(match: re.Match[str]) -> str:
        value = variable(match)
        if not match[1] and value != match[0] and is_secret_variable(match[2]):
            parts.append(value)
        return value

    result = VARIABLE.sub(replace, text)
    # A URL loses only its password and query, so that the rest of it can be compared.
    exposed = [part for part in parts if part and part in uris.redact(result)]
    if not (exposed or isinstance(text, Secret)):
        return result
    secret = Secret(result)
    secret.parts = tuple(parts)
    return secret


def _parse(text: bytes | str, name: str) -> Any:
    # PyYAML's own message quotes the line, which may hold a secret.
    try:
        return yaml.load(text, _StrictLoader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = ""
        if "got '['" in str(error.problem):
            hint = " Inside braces, put a path such as a[0] in quotes."
        raise SetupError(f"{name}{line}: not valid YAML: {error.problem}.{hint}") from None
    except yaml.YAMLError:
        raise SetupError(f"{name} is not YAML text. Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise SetupError(f"{name}: not valid YAML: {error}.") from None
