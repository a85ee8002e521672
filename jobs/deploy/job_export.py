"""A job file as it travels to a cluster, where it means what it means here."""

import os
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from shardwork.connectors import secrets, uris
from shardwork.jobs.config.job import Job, with_absolute_paths
from shardwork.jobs.config.load import (
    VARIABLE,
    build_job,
    expand,
    overridden,
    read_settings,
    with_setting,
)

_STAND_IN = "unset"
_SECRET_VARIABLE = re.compile(r"(?i)key|token|secret|pass|auth|credential|dsn|cookie")


class Portable(NamedTuple):
    settings: dict[str, Any]
    job: Job
    """With stand-ins for the secrets that are not set here."""

    @property
    def variables(self) -> list[str]:
        """Those that the cluster has to set."""
        return variables_in(self.settings)


def portable(location: str, overrides: Sequence[str], with_secrets: bool) -> Portable:
    """Variables are filled in and paths made absolute. A secret that is not set here is left."""
    name = uris.redact(location)
    given = overridden(read_settings(location), overrides)
    secret = set(variables_in(list(secrets.find(given))))
    secret |= {one for one in variables_in(given) if uris.secrets(os.environ.get(one, ""))}
    secret |= set(filter(_SECRET_VARIABLE.search, variables_in(given.get("backend"))))
    job = build_job(expand(given, name, dict.fromkeys(secret, _STAND_IN) | os.environ), (), name)
    left = secret - os.environ.keys() if with_secrets else secret

    def filled(match: re.Match[str]) -> str:
        return match[0] if match[1] or match[2] in left else _escaped(os.environ[match[2]])

    settings = _each_text(given, lambda text: VARIABLE.sub(filled, text))
    settings = _with_full_paths(settings, job)
    return Portable(settings if with_secrets else by_reference(settings), with_absolute_paths(job))


def by_reference(settings: dict[str, Any]) -> dict[str, Any]:
    """With a variable in place of each secret that is spelled out."""

    def replaced(value: Any, hidden: Any, name: str) -> Any:
        if isinstance(value, dict):
            inner = hidden if isinstance(hidden, dict) else dict.fromkeys(value, hidden)
            return {key: replaced(value[key], inner[key], f"{name}_{key}") for key in value}
        if isinstance(value, list):
            each = hidden if isinstance(hidden, list) else [hidden] * len(value)
            return [replaced(value[n], each[n], f"{name}_{n}") for n in range(len(value))]
        if value == hidden or not isinstance(value, str):
            return value
        # Beside a variable there may be a scheme such as Bearer, but no other value.
        parts = [part for one in uris.secrets(value) or [value] for part in re.split("[&;]", one)]
        if all(map(variables_in, parts)):
            return value
        variable = "SHARDWORK" + name.removeprefix("_backend_options")
        return "${" + re.sub(r"\W", "_", variable, flags=re.ASCII).upper() + "}"

    return dict(replaced(settings, secrets.redact(settings), ""))


def variables_in(value: Any) -> list[str]:
    found: set[str] = set()
    _each_text(value, lambda text: found.update(n for off, n in VARIABLE.findall(text) if not off))
    return sorted(found)


def _with_full_paths(settings: dict[str, Any], job: Job) -> dict[str, Any]:
    def full(text: str) -> str:
        is_relative = "://" not in text and not variables_in(text)
        return uris.absolute(text).removeprefix(uris.LOCAL) if is_relative else text

    given = settings["input"] if isinstance(settings["input"], dict) else {"uri": settings["input"]}
    places = {key: _each_text(given[key], full) for key in ("uri", "root") if key in given}
    settings = {**settings, "input": given | places, "output": _each_text(settings["output"], full)}
    for name in job.backend.paths():
        settings = with_setting(settings, f"backend.{name}", full(settings["backend"][name]))
    return settings


def _each_text(value: Any, change: Callable[[str], Any]) -> Any:
    if isinstance(value, dict):
        return {key: _each_text(inner, change) for key, inner in value.items()}
    if isinstance(value, list):
        return [_each_text(inner, change) for inner in value]
    return change(value) if isinstance(value, str) else value


def _escaped(text: str) -> str:
    return re.sub(r"\$(?=\{\w+\})", "$$", text)
