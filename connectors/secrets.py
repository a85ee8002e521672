"""Redaction of a job's secrets from run state, comparisons and messages."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any
from urllib.parse import quote, unquote

from shardwork.connectors import uris
from shardwork.connectors.secret_names import reads_as_secret

HIDDEN = "<secret>"

Place = tuple[str | int, ...]
"""The keys and list positions that lead to a value."""

# The keys of these settings name fields, columns and files.
_NAMING_SETTINGS = {
    ("input", "keep"),
    *(("backend", key) for key in ("response", "files", "schema")),
}
_BACKEND_NAMING_SETTINGS = {place[1:] for place in _NAMING_SETTINGS if place[0] == "backend"}
# Blanking a shorter value would mangle the rest of a message.
_MIN_SECRET_LENGTH = 4
_MIN_UNIQUE_LENGTH = 8
_SECRET_FRAGMENT = re.compile(r"[ =]([^\s&;]{8,})")


class Secret(str):
    """Text that is secret whatever its setting is called, since a secret's variable gave it."""

    parts: tuple[str, ...] = ()
    """The values of those variables, where there is other text around them."""


def redact(value: Any, place: Place = ()) -> Any:
    """The settings without their secrets. `place` is where in a job they are."""
    if _is_secret(place, value):
        return HIDDEN
    if isinstance(value, str):
        return uris.redact(value)
    return _map_children(value, lambda key, inner: redact(inner, (*place, key)))


def find(value: Any, place: Place = ()) -> Iterator[str]:
    """The values that `redact` removes."""
    if _is_secret(place, value):
        for _, leaf in _leaves(value):
            if isinstance(leaf, str | int) and not isinstance(leaf, bool):
                yield from (str(leaf), *getattr(leaf, "parts", ()))
    elif isinstance(value, str):
        yield from uris.secrets(value)
    else:
        for key, inner in _children(value):
            yield from find(inner, (*place, key))


def hide_like(value: Any, redacted: Any) -> Any:
    """The value with HIDDEN in each place where `redacted` has it."""
    if isinstance(redacted, str) and redacted == HIDDEN:
        return HIDDEN
    others = dict(_children(redacted))
    return _map_children(value, lambda key, inner: hide_like(inner, others.get(key)))


def marked_like(value: Any, redacted: Any) -> Any:
    """The value with a `Secret` for each text in a place where `redacted` has HIDDEN."""
    is_hidden = isinstance(redacted, str) and redacted == HIDDEN
    if isinstance(value, str):
        return Secret(value) if is_hidden and not isinstance(value, Secret) else value
    others = dict(_children(redacted))
    return _map_children(value, lambda key, inner: marked_like(inner, others.get(key)))


def marked_among(value: Any, secrets: Collection[str]) -> Any:
    """The value with a `Secret` for each text that is one of these, and too long to be chance."""
    if isinstance(value, str):
        return Secret(value) if len(value) >= _MIN_UNIQUE_LENGTH and value in secrets else value
    return _map_children(value, lambda _, inner: marked_among(inner, secrets))


def has_hidden(value: Any) -> bool:
    """Whether a secret has been removed from anywhere in a value."""
    return any(isinstance(leaf, str) and leaf == HIDDEN for _, leaf in _leaves(value))


def marks_in(value: Any) -> dict[Place, Secret]:
    """Where a value holds a `Secret`."""
    return {place: leaf for place, leaf in _leaves(value) if isinstance(leaf, Secret)}


def with_marks(value: Any, marks: Mapping[Place, str], place: Place = ()) -> Any:
    """The value with each of these texts in its place, if an equal text is there."""
    if isinstance(value, str):
        return marks[place] if marks.get(place) == value else value
    return _map_children(value, lambda key, inner: with_marks(inner, marks, (*place, key)))


def scrub(text: str, secrets: Iterable[str]) -> str:
    """Remove secrets from a message, which may come from a server or from the user's own code."""
    text = uris.redact(text)
    # A server may quote the token without its scheme, one value out of a query, or either escaped.
    forms = {form for secret in secrets for form in (secret, *re.findall(_SECRET_FRAGMENT, secret))}
    forms |= set(map(unquote, forms))
    forms |= {quote(form, "", errors="replace") for form in forms}
    forms |= {form.replace("/", "\\/") for form in forms}
    for secret in sorted(forms, key=len, reverse=True):
        if len(secret) >= _MIN_SECRET_LENGTH:
            text = text.replace(secret, HIDDEN)
    return text


def _is_secret(place: Place, value: Any) -> bool:
    if not place or not value or isinstance(value, bool):
        return False
    if isinstance(value, Secret) or (place[0] == "storage" and place[2:] == ("options",)):
        return True
    if place[:2] in _NAMING_SETTINGS or place[:1] in _BACKEND_NAMING_SETTINGS:
        return False
    name = place[-1]
    if not isinstance(name, str) or (place[0] == "storage" and len(place) == 2):
        return False
    return reads_as_secret(name) or (isinstance(value, dict) and name.lower().endswith("headers"))


def _children(value: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(value, dict):
        return value.items()
    return enumerate(value) if isinstance(value, list | tuple) else ()


def _map_children(value: Any, function: Callable[[Any, Any], Any]) -> Any:
    if isinstance(value, dict):
        return {key: function(key, inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        mapped = [function(key, inner) for key, inner in enumerate(value)]
        return mapped if isinstance(value, list) else tuple(mapped)
    return value


def _leaves(value: Any, place: Place = ()) -> Iterator[tuple[Place, Any]]:
    if not isinstance(value, dict | list | tuple):
        yield place, value
    for key, inner in _children(value):
        yield from _leaves(inner, (*place, key))
