"""Turns folders, globs and file names into the files of a corpus."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import NamedTuple

from shardwork.connectors import uris
from shardwork.connectors.errors import SetupError, StoreError
from shardwork.connectors.parts import STATE_FOLDER, is_output_file
from shardwork.connectors.stores import Entry, Stores
from shardwork.connectors.text import counted
from shardwork.connectors.threads import overlapped

_WILDCARD = re.compile(r"\*\*/|\*\*|\*|\?|\[!?\]?[^\]/]*\]")
# Spark and Delta leave copies of rows in these. Other names with an underscore are ordinary.
_HIDDEN = re.compile(r"/(\.|_temporary/|_delta_log/)")

Wanted = Callable[[str, bool], bool]
"""Whether to read a file, given its URI and whether the user named it or its extension."""


class _Match(NamedTuple):
    """What one name turned out to be."""

    folder: str
    pattern: re.Pattern[str]
    entries: Iterable[Entry]
    names_file: bool = False
    names_extension: bool = False


@dataclass
class Listing:
    files: dict[str, Entry] = field(default_factory=dict)
    passed_over: Counter[str] = field(default_factory=Counter)
    folders: list[str] = field(default_factory=list)
    """For each name given, the deepest folder that holds all it can match."""
    patterns: list[re.Pattern[str]] = field(default_factory=list)

    def covers(self, uri: str) -> bool:
        """Whether the listing looked where this file would be."""
        return any(pattern.fullmatch(uri) for pattern in self.patterns)


def list_corpus(stores: Stores, names: Sequence[str], wanted: Wanted, kind: str) -> Listing:
    """List the files that `names` match. `kind` says what is wanted, for the error."""
    listing = Listing()
    passed_over: dict[str, str] = {}
    for name, match in zip(names, overlapped(partial(_look_up, stores), names), strict=True):
        screened = list(_screen(match, wanted))
        if all(reason for _, reason in screened):
            others = describe_passed_over(Counter(reason for _, reason in screened))
            aside = f" Passed over: {others}." if others else ""
            raise SetupError(f"input.uri: {uris.shown(name)} matches no {kind}.{aside}")
        listing.files.update((entry.uri, entry) for entry, reason in screened if not reason)
        passed_over.update((entry.uri, reason) for entry, reason in screened if reason)
        listing.folders.append(match.folder)
        listing.patterns.append(match.pattern)
    listing.passed_over.update(why for uri, why in passed_over.items() if uri not in listing.files)
    return listing


def describe_passed_over(counts: dict[str, int]) -> str:
    words = {"hidden": "hidden", "other_kind": "of another kind", "output": "of a Shardwork output"}
    return ", ".join(
        f"{counted(count, 'file')} {words[reason]}" for reason, count in counts.items()
    )


def _look_up(stores: Stores, name: str) -> _Match:
    """A name that exists, as a file or a folder, is never read as a glob."""
    try:
        file = _stat_if_allowed(stores, name)
        # Some tools mark a folder with an empty object of the folder's own name.
        inside = stores.list(name + "/")
        first = None if file and file.size else next(inside, None)
    except StoreError as error:
        if error.cause != "missing":
            raise
        raise SetupError(f"input.uri matches nothing. {error}") from error
    if first:
        return _Match(name, re.compile(re.escape(name) + "/.*", re.DOTALL), chain([first], inside))
    if file:
        return _Match(uris.parent(name), re.compile(re.escape(name)), [file], names_file=True)
    for wildcard in _WILDCARD.finditer(name):
        # Nor is a folder on the way that exists, such as `calls [2026]`.
        folder, slash, _ = name[wildcard.start() :].partition("/")
        prefix = name[: wildcard.start()]
        if slash and "*" not in folder and next(stores.list(f"{prefix}{folder}/"), None):
            continue
        extension = re.search(r"\.\w+$", name) is not None
        return _Match(
            uris.parent(prefix), _compile(name, len(prefix)), stores.list(prefix), False, extension
        )
    raise SetupError(f"input.uri: {uris.shown(name)} does not exist, or is an empty folder.")


def _stat_if_allowed(stores: Stores, name: str) -> Entry | None:
    """Rights to `calls/*` do not cover `calls` itself, so a refusal may still be a folder."""
    try:
        return stores.stat(name)
    except StoreError:
        if next(stores.list(name + "/"), None) or _WILDCARD.search(name):
            return None
        raise


def _compile(glob: str, start: int) -> re.Pattern[str]:
    """A glob matches files, and all that is inside the folders it matches."""
    fixed = {"**/": "(?:.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}
    pattern, position = "", 0
    for wildcard in _WILDCARD.finditer(glob, start):
        members = re.escape(wildcard[0][1:-1].removeprefix("!")).replace(r"\-", "-")
        choice = f"[{'^' * wildcard[0].startswith('[!')}{members}]"
        pattern += re.escape(glob[position : wildcard.start()]) + fixed.get(wildcard[0], choice)
        position = wildcard.end()
    try:
        return re.compile(pattern + re.escape(glob[position:]) + "(?P<inside>/.*)?", re.DOTALL)
    except re.error as error:
        raise SetupError(f"input.uri: {uris.shown(glob)} is no file and no glob: {error}") from None


def _screen(match: _Match, wanted: Wanted) -> Iterator[tuple[Entry, str]]:
    """Each matching file with the reason to pass it over, if there is one."""
    outputs: set[str] = set()
    for entry in match.entries:
        holder, in_state, _ = entry.uri.partition(f"/{STATE_FOLDER}/")
        # An output's state sorts before its parts. The folder that was named is read even if it is
        # an output, so that one job can feed another.
        if in_state and holder != match.folder:
            outputs.add(holder)
        if not (found := match.pattern.fullmatch(entry.uri)):
            continue
        named = match.names_file or (match.names_extension and not found["inside"])
        if in_state or (uris.parent(entry.uri) in outputs and is_output_file(uris.name(entry.uri))):
            yield entry, "output"
        elif _HIDDEN.search(entry.uri, len(match.folder)) and not match.names_file:
            yield entry, "hidden"
        else:
            yield entry, "" if wanted(entry.uri, named) else "other_kind"
