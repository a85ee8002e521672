"""Resolves each entry of `input.uri` to a file, a folder, a glob or a list of files."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from shardwork.connectors import uris
from shardwork.connectors.errors import SetupError, StoreError
from shardwork.connectors.input_names import is_uri_list, read_uri_list
from shardwork.connectors.stores.client import Stores
from shardwork.connectors.stores.driver import Entry, ListingPage

_WILDCARD = re.compile(r"\*\*/|\*\*|\*|\?|\[!?\]?[^\]/]*\]")
_WILDCARD_REGEXES = {"**/": "(?:.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}


class InputPattern(NamedTuple):
    """One entry of `input.uri`, resolved to a file, a folder or a glob."""

    folder: str
    """The deepest folder that holds all it can match."""
    regex: re.Pattern[str]
    prefix: str
    """What to list in the store."""
    first_page: ListingPage
    names_file: bool = False
    names_extension: bool = False
    listed: Sequence[str] | None = None
    """For a list of URIs: the files that it names, in order."""


def find_overlaps(patterns: Sequence[InputPattern]) -> dict[int, list[re.Pattern[str]]]:
    """For each pattern's index, the regexes of the others that may match the same files."""
    overlaps: dict[int, list[re.Pattern[str]]] = defaultdict(list)
    # A stack of the patterns whose prefix the current one starts with.
    enclosing: list[int] = []
    walked = (index for index, each in enumerate(patterns) if each.listed is None)
    for index in sorted(walked, key=lambda index: patterns[index].prefix):
        while enclosing and not patterns[index].prefix.startswith(patterns[enclosing[-1]].prefix):
            enclosing.pop()
        for other in enclosing:
            overlaps[index].append(patterns[other].regex)
            overlaps[other].append(patterns[index].regex)
        enclosing.append(index)
    return overlaps


def resolve_pattern(stores: Stores, allow_empty: bool, name: str) -> InputPattern:
    """Resolve a name to a folder, a file or a glob. A name that exists is never read as a glob."""
    try:
        file = _stat_if_allowed(stores, name)
        # Some tools mark a folder with an empty object of the folder's own name.
        page = ListingPage([]) if file and file.size else stores.page(name + "/")
    except StoreError as error:
        if error.cause != "missing":
            raise
        raise SetupError(f"input.uri matches nothing. {error}") from error
    if page.entries or page.token or (allow_empty and not (file or _WILDCARD.search(name))):
        regex = re.compile(re.escape(name) + "/.*", re.DOTALL)
        return InputPattern(name, regex, name + "/", page)
    if file:
        regex = re.compile(re.escape(name))
        listed = read_uri_list(stores, file) if is_uri_list(file) else None
        page = ListingPage([file])
        return InputPattern(uris.parent(name), regex, name, page, names_file=True, listed=listed)
    return _resolve_glob(stores, name)


def _resolve_glob(stores: Stores, glob: str) -> InputPattern:
    for wildcard in _WILDCARD.finditer(glob):
        prefix = glob[: wildcard.start()]
        # A folder in the path that exists, such as `calls [2026]`, is taken literally.
        folder, slash, _ = glob[wildcard.start() :].partition("/")
        if slash and "*" not in folder and stores.has_any(f"{prefix}{folder}/"):
            continue
        return InputPattern(
            folder=uris.parent(prefix),
            regex=_compile_glob(glob, len(prefix)),
            prefix=prefix,
            first_page=stores.page(prefix),
            names_extension=re.search(r"\.\w+$", glob) is not None,
        )
    raise SetupError(f"input.uri: {uris.display(glob)} does not exist, or is an empty folder.")


def _stat_if_allowed(stores: Stores, name: str) -> Entry | None:
    """`stat`, but None where it fails for a name that is a folder or a glob.

    Permission to read `calls/*` does not cover `calls` itself.
    """
    try:
        return stores.stat(name)
    except StoreError:
        if stores.has_any(name + "/") or _WILDCARD.search(name):
            return None
        raise


def _compile_glob(glob: str, start: int) -> re.Pattern[str]:
    """A regex for the files that a glob matches, and for all inside the folders that it matches.

    The text before `start` is literal.
    """
    regex = ""
    position = 0
    for wildcard in _WILDCARD.finditer(glob, start):
        regex += re.escape(glob[position : wildcard.start()]) + _wildcard_regex(wildcard[0])
        position = wildcard.end()
    try:
        return re.compile(regex + re.escape(glob[position:]) + "(?P<inside>/.*)?", re.DOTALL)
    except re.error as error:
        raise SetupError(
            f"input.uri: {uris.display(glob)} is neither a file nor a valid glob: {error}"
        ) from None


def _wildcard_regex(wildcard: str) -> str:
    if wildcard in _WILDCARD_REGEXES:
        return _WILDCARD_REGEXES[wildcard]
    members = re.escape(wildcard[1:-1].removeprefix("!")).replace(r"\-", "-")
    return f"[^{members}]" if wildcard.startswith("[!") else f"[{members}]"
