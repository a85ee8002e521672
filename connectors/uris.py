"""URIs as plain text. Keys are never percent-decoded, so `why?.wav` and `00%3A00.wav` are exact."""

import os
import posixpath
import re
from collections.abc import Iterable
from itertools import takewhile
from urllib.parse import unquote

from shardwork.connectors.errors import SetupError
from shardwork.connectors.text import storable

LOCAL = "file://"

_SCHEME = re.compile(r"([A-Za-z][\w+.-]*)://")
_ALIASES = {"s3a": "s3", "gcs": "gs"}
_PASSWORD = re.compile(r"(://[^/:@\s]*):([^/\s]*)@")
# In other schemes a question mark is part of the key.
_QUERY = re.compile(r"(https?://[^?\s]*)\?(\S*)")


def scheme(uri: str) -> str:
    """The scheme in lower case, which is `file` for a plain path."""
    match = _SCHEME.match(uri)
    return match[1].lower() if match else "file"


def absolute(name: str) -> str:
    """The full URI of a path or URI, with no slash at its end."""
    match = _SCHEME.match(name)
    rest = name[match.end() :] if match else name
    kind = _ALIASES.get(scheme(name), scheme(name))
    if re.search(r"::\w+://", name):
        raise SetupError(f"{redact(name)}: chained URLs (::) are not supported. Name one store.")
    if kind == "file":
        return LOCAL + os.path.abspath(os.path.expanduser(rest)).rstrip("/")
    if not _QUERY.match(name):
        rest = rest.rstrip("/")
    return f"{kind}://{rest}"


def prefix(text: str) -> str:
    """The start of some URIs, spelled as `absolute` spells them. A bucket or host ends there."""
    rest = text.partition("://")[2]
    slash = "/" if rest and "/" not in rest else ""
    return f"{_ALIASES.get(scheme(text), scheme(text))}://{rest}{slash}"


def resolve(reference: str, beside: str) -> str:
    """The full URI of a path or URI that is written in the manifest at `beside`."""
    if _SCHEME.match(reference):
        return absolute(reference)
    if reference.startswith("/"):
        return LOCAL + posixpath.normpath(reference)
    host, path = split(beside)
    query = ""
    if scheme(beside) in ("http", "https"):
        # A signature may hold `//` or `/.`, and must stay as it is.
        reference, mark, query = reference.partition("?")
        query = mark + query
    joined = posixpath.normpath(posixpath.join("/", posixpath.dirname(path), reference))
    return f"{scheme(beside)}://{host}{joined}{query}"


def split(uri: str) -> tuple[str, str]:
    """The bucket or host, and the key."""
    host, _, key = uri.partition("://")[2].partition("/")
    return host, key


def parent(uri: str) -> str:
    """The folder that holds a URI. A bucket is its own parent."""
    return uri.rpartition("/")[0] if "/" in uri.partition("://")[2] else uri


def name(uri: str) -> str:
    """The last component of a URI."""
    return uri.rpartition("/")[2]


def holds(folder: str, uri: str) -> bool:
    """Whether `uri` is the folder or lies below it. The empty folder holds everything."""
    return not folder or uri == folder or uri.startswith(folder + "/")


def below(folder: str, uri: str) -> str:
    """The path of a URI relative to a folder."""
    return uri.removeprefix(folder + "/") if folder else uri


def deepest_folder(folders: Iterable[str]) -> str:
    """The deepest folder that holds all the others; empty where they are in different stores."""
    levels = zip(*(folder.split("/") for folder in folders), strict=False)
    shared = [names[0] for names in takewhile(lambda names: len(set(names)) == 1, levels)]
    return "/".join(shared) if len(shared) > 2 else ""


def partitions(uri: str) -> dict[str, str]:
    """The `key=value` folders of a path, with the escapes of Hive and Spark undone."""
    pairs = (folder.partition("=") for folder in split(uri)[1].split("/")[:-1])
    return {key: unquote(value) for key, equals, value in pairs if equals}


def above_partitions(uri: str) -> str:
    """The nearest folder around a file that is not a `key=value` one."""
    folder = parent(uri)
    while "=" in name(folder) and parent(folder) != folder:
        folder = parent(folder)
    return folder


def display(uri: str) -> str:
    """The URI as a user would type it."""
    return storable(redact(uri).removeprefix(LOCAL))


def redact(text: str) -> str:
    """The text without the password and query of any URL in it."""
    if not _may_hold_secrets(text):
        return text
    return _QUERY.sub(r"\1", _PASSWORD.sub(r"\1@", text))


def secrets(text: str) -> list[str]:
    """What `redact` removes."""
    if not _may_hold_secrets(text):
        return []
    return [match[2] for pattern in (_PASSWORD, _QUERY) for match in pattern.finditer(text)]


def _may_hold_secrets(text: str) -> bool:
    return "@" in text or "?" in text


def with_secrets(uri: str, given: Iterable[str]) -> str:
    """Undo `redact`, from the URLs as given.

    A password applies to its whole host, and a query only to its own URL.
    """
    for full in given:
        redacted = redact(full)
        if uri == redacted:
            return full
        host = split(redacted)[0]
        if scheme(uri) == scheme(redacted) and split(uri)[0] == host:
            host_with_password = split(full)[0].partition("?")[0]
            uri = uri.replace(host, host_with_password, 1)
    return uri
