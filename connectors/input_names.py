"""The entries of `input.uri` that stand for several names: brace ranges, and lists of URIs."""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import product

from shardwork.connectors import uris
from shardwork.connectors.errors import SetupError, StoreError
from shardwork.connectors.stores.client import Stores
from shardwork.connectors.stores.driver import Entry
from shardwork.connectors.threads import thread_map

_BRACES = re.compile(r"\{(\d{1,18}\.\.\d{1,18}|[^{},]*(?:,[^{},]*)+)\}")
_MAX_NAMES = 100_000
_MAX_LIST_BYTES = 256 << 20
_FILES_IN_A_PAGE = 1000


def expand_braces(stores: Stores, name: str) -> list[str]:
    """The names that `shard-{000..099}.tar` or `{a,b}` stand for. One that exists is itself."""
    pieces = _BRACES.split(name)
    if len(pieces) == 1:
        return [name]
    with suppress(StoreError):
        # The part that has the braces may be a folder in a glob.
        braced = name[: list(_BRACES.finditer(name))[-1].end()]
        if stores.stat(name) or stores.has_any(braced):
            return [name]
    choices = [_choices(piece) if index % 2 else [piece] for index, piece in enumerate(pieces)]
    if math.prod(map(len, choices)) > _MAX_NAMES:
        raise _too_many(name)
    return list(map("".join, product(*choices)))


def _choices(inside: str) -> list[str]:
    if "," in inside:
        return inside.split(",")
    first, last = inside.split("..")
    low, high = sorted((int(first), int(last)))
    if high - low >= _MAX_NAMES:
        raise _too_many(f"{{{inside}}}")
    width = max(
        (len(end) for end in (first, last) if end.startswith("0") and end != "0"), default=0
    )
    return [str(number).zfill(width) for number in range(low, high + 1)]


def _too_many(name: str) -> SetupError:
    return SetupError(f"input.uri: {uris.display(name)} is over {_MAX_NAMES:,} names. Use a glob.")


def is_uri_list(file: Entry) -> bool:
    return file.uri.lower().endswith(".txt")


def read_uri_list(stores: Stores, file: Entry) -> list[str]:
    """The URIs of a text file's lines, each once. A relative path starts from its folder."""
    name = uris.display(file.uri)
    if file.size > _MAX_LIST_BYTES:
        raise SetupError(f"input.uri: {name} is over {_MAX_LIST_BYTES >> 20} MiB. Use a manifest.")
    try:
        lines = re.split(r"[\r\n]+", stores.read(file.uri).decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise SetupError(f"input.uri: {name} is not UTF-8 text. Save it as UTF-8.") from None
    if any(map(uris.secrets, lines)):
        raise SetupError(
            f"input.uri: {name} has a URL with a query or a password, which a plan cannot store. "
            "Use a manifest, with input.media."
        )
    return sorted({uris.resolve(line, file.uri) for line in map(str.strip, lines) if line})


def look_up(stores: Stores, files: Sequence[str]) -> Iterator[list[Entry]]:
    """Pages of named files. One that cannot be seen has no version, and its reader says why."""

    def entry(uri: str) -> Entry:
        try:
            return stores.stat(uri) or Entry(uri, 0, "")
        except StoreError as error:
            if error.cause == "unavailable":
                raise
            return Entry(uri, 0, "")

    for start in range(0, len(files), _FILES_IN_A_PAGE):
        yield list(thread_map(entry, files[start : start + _FILES_IN_A_PAGE]))
