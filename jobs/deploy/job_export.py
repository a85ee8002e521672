"""The export of a job file to a cluster, where it must mean the same as it does here."""

import os
import re
from collections.abc import Callable, Sequence
from functools import reduce
from operator import getitem
from typing import Any, NamedTuple

import yaml

from shardwork.connectors import secrets, uris
from shardwork.connectors.secret_names import reads_as_secret
from shardwork.jobs.config.job import Job, with_absolute_paths
from shardwork.jobs.config.load import (
    SECRET_TAG,
    VARIABLE,
    build_job,
    expand,
    is_secret_variable,
    overridden,
    read_settings,
    substituted,
    with_setting,
)

_PLACEHOLDER = "unset"
_PLACES = ("uri", "root", "output", "media_root")
# Wider than the names of secrets, since a needless reference in a manifest costs little.
_SECRET_VARIABLE = re.compile(r"(?i)key|token|secret|pass|auth|credential|dsn|cookie")


class _TaggingDumper(yaml.SafeDumper):
    """Writes a `Secret` so that it is read as one."""


_TaggingDumper.add_representer(
    secrets.Secret, lambda dumper, secret: dumper.represent_scalar(SECRET_TAG, str(secret))
)


class ExportedJob(NamedTuple):
    """A job file's settings, made independent of this machine."""

    settings: dict[str, Any]
    job: Job
    """The validated job, with placeholders for the secrets that are not set here."""

    @property
    def variables(self) -> list[str]:
        """The environment variables that the cluster has to set."""
        return variables_in(self.settings)

    @property
    def text(self) -> str:
        """The job file. A value that was a secret only by its variable's name is tagged as one."""
        return yaml.dump(self.settings, Dumper=_TaggingDumper, sort_keys=False)


def export_job(location: str, overrides: Sequence[str], *, with_secrets: bool) -> ExportedJob:
    """Read a job file, substitute its variables, and make its paths absolute.

    A secret stays a variable if it is not set here. Without `with_secrets`, all secrets do.
    """
    name = uris.redact(location)
    given = overridden(read_settings(location), overrides)
    secret_names = _secret_variables(given)
    environment = dict.fromkeys(secret_names, _PLACEHOLDER) | os.environ
    job = build_job(expand(given, name, environment), (), name)
    deferred = secret_names - os.environ.keys() if with_secrets else secret_names

    def substitute(match: re.Match[str]) -> str:
        is_escaped, variable = match.groups()
        if is_escaped or variable in deferred:
            return match[0]
        return _escaped(os.environ[variable])

    settings = _map_strings(given, lambda text: substituted(text, substitute))
    settings = _with_absolute_paths(settings, job)
    if not with_secrets:
        settings = secrets_as_variables(settings)
    return ExportedJob(settings, with_absolute_paths(job))


def secrets_as_variables(settings: dict[str, Any]) -> dict[str, Any]:
    """Return the settings with a variable in place of each literal secret."""

    def replace(value: Any, redacted: Any, path: str) -> Any:
        if isinstance(value, dict):
            if not isinstance(redacted, dict):
                redacted = dict.fromkeys(value, redacted)
            return {key: replace(value[key], redacted[key], f"{path}_{key}") for key in value}
        if isinstance(value, list):
            if not isinstance(redacted, list):
                redacted = [redacted] * len(value)
            return [replace(item, redacted[n], f"{path}_{n}") for n, item in enumerate(value)]
        if value != redacted and type(value) is int and reads_as_secret(path):
            value = str(value)
        if value == redacted or not isinstance(value, str):
            return value
        # Beside a variable there may be a scheme such as Bearer, but no other value.
        found = uris.secrets(value) or [value]
        if all(variables_in(part) for secret in found for part in re.split("[&;]", secret)):
            return value
        variable = "SHARDWORK" + path.removeprefix("_backend_options")
        return "${" + re.sub(r"\W", "_", variable, flags=re.ASCII).upper() + "}"

    return dict(replace(settings, secrets.redact(settings), ""))


def variables_in(value: Any) -> list[str]:
    """Return the name of every `${NAME}` in a value, at any depth."""
    names: set[str] = set()

    def collect(text: str) -> None:
        names.update(name for is_escaped, name in VARIABLE.findall(text) if not is_escaped)

    _map_strings(value, collect)
    return sorted(names)


def _secret_variables(settings: dict[str, Any]) -> set[str]:
    """Return the variables that are secret by their setting, their value or their name."""
    by_setting = variables_in(list(secrets.find(settings)))
    by_value = [name for name in variables_in(settings) if uris.secrets(os.environ.get(name, ""))]
    by_name = filter(is_secret_variable, variables_in(settings))
    by_likeness = filter(
        _SECRET_VARIABLE.search, variables_in([settings.get("backend"), settings.get("steps")])
    )
    return {*by_setting, *by_value, *by_name, *by_likeness}


def _with_absolute_paths(settings: dict[str, Any], job: Job) -> dict[str, Any]:
    def absolute(text: str) -> str:
        is_relative = "://" not in text and not variables_in(text)
        return uris.absolute(text).removeprefix(uris.LOCAL) if is_relative else text

    section = settings["input"]
    if not isinstance(section, dict):
        section = {"uri": section}
    paths = {key: _map_strings(section[key], absolute) for key in _PLACES if key in section}
    output = settings["output"]
    if isinstance(output, dict):
        output = output | {"uri": _map_strings(output["uri"], absolute)}
    else:
        output = _map_strings(output, absolute)
    settings = {**settings, "input": section | paths, "output": output}
    for name in job.backend.paths():
        given = reduce(getitem, name.split("."), settings["backend"])
        settings = with_setting(settings, f"backend.{name}", _map_strings(given, absolute))
    if any(step.model_path for step in job.steps):
        settings["steps"] = [
            {**given, "model": absolute(given["model"])} if step.model_path else given
            for given, step in zip(settings["steps"], job.steps, strict=True)
        ]
    return settings


def _map_strings(value: Any, function: Callable[[str], Any]) -> Any:
    if isinstance(value, dict):
        return {key: _map_strings(inner, function) for key, inner in value.items()}
    if isinstance(value, list):
        return [_map_strings(inner, function) for inner in value]
    return function(value) if isinstance(value, str) else value


def _escaped(text: str) -> str:
    return re.sub(r"\$(?=\{\w+\})", "$$", text)
