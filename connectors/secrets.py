"""Redaction of a job's secrets from run state, comparisons and messages."""

import re
from collections.abc import Iterable, Iterator
from typing import Any
from urllib.parse import quote, unquote

from shardwork.connectors import uris

HIDDEN = "<secret>"

_SECRET_NAME = re.compile(
    r"token|headers|credentials|(.*[_-])?"
    r"(password|secret|(api|access|secret)[_-]?key|(hf|api|auth|access|bearer|session)[_-]token)",
    re.IGNORECASE,
)
# Blanking a shorter value would mangle the rest of a message.
_MIN_SECRET_LENGTH = 4
_SECRET_FRAGMENT = re.compile(r"[ =]([^\s&;]{8,})")


def redact(value: Any) -> Any:
    """The settings without their secrets."""
    if isinstance(value, dict):
        return {
            key: HIDDEN if inner and _is_secret(key, inner) else redact(inner)
            for key, inner in value.items()
        }
    if isinstance(value, list):
        return [redact(inner) for inner in value]
    return uris.redact(value) if isinstance(value, str) else value


def find(value: Any, secret: bool = False) -> Iterator[str]:
    """The values that `redact` removes. With `secret`, every string in `value` is one."""
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from find(inner, secret=secret or _is_secret(key, inner))
    elif isinstance(value, list):
        for inner in value:
            yield from find(inner, secret=secret)
    elif isinstance(value, str):
        if secret:
            yield value
        else:
            yield from uris.secrets(value)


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


def _is_secret(name: object, value: Any) -> bool:
    """Whether a setting holds a secret. An entry of `response` only names a column."""
    is_column = isinstance(value, dict) and {"path", "optional"} <= value.keys()
    return bool(_SECRET_NAME.fullmatch(str(name))) and not is_column
