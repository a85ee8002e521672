"""Turns folders, globs and file names into the files of a corpus."""

import re
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache, partial
from typing import NamedTuple

from shardwork.connectors import uris
from shardwork.connectors.errors import SetupError, StoreError
from shardwork.connectors.parts import JOB, STATE_FOLDER, SUCCESS, is_output_file
from shardwork.connectors.stores.client import Stores
from shardwork.connectors.stores.driver import Entry, Page
from shardwork.connectors.stores.walk import walk
from shardwork.connectors.text import counted
from shardwork.connectors.threads import thread_map

_BATCH_SECONDS = 5

_WILDCARD = re.compile(r"\*\*/|\*\*|\*|\?|\[!?\]?[^\]/]*\]")
# Spark and Delta leave copies of rows in these. Other names with an underscore are ordinary.
_HIDDEN = re.compile(r"/(\.|_temporary/|_delta_log/)")

Wanted = Callable[[str, bool], bool]
"""Whether to read a file, given its URI and whether the user named it or its extension."""


class _Match(NamedTuple):
    """What one name turned out to be."""

    folder: str
    pattern: re.Pattern[str]
    prefix: str
    first: Page
    names_file: bool = False
    names_extension: bool = False


class Listing:
    """Gives a corpus in batches, each file once, and remembers none of them."""

    def __init__(
        self, stores: Stores, names: Sequence[str], wanted: Wanted, kind: str, output: str = ""
    ) -> None:
        """`kind` says what is wanted, for the error. `output` is the job's own."""
        self._names, self._wanted, self._kind = names, wanted, kind
        self._batch_files = stores.tuning.listing_batch_files
        self._matches = list(thread_map(partial(_look_up, stores), names))
        self.folders = [match.folder for match in self._matches]
        """For each name given, the deepest folder that holds all it can match."""
        self.passed_over = Counter[str]()
        self.ended = False
        """Whether the last batch has been taken."""
        self._rivals = _rivals(self._matches)
        self._contested: dict[str, str] = {}
        self._named = {match.prefix for match in self._matches if match.names_file}
        self._patterns = [match.pattern for match in self._matches if not match.names_file]
        self._is_output = lru_cache(1024)(
            lambda folder: folder == output or bool(stores.stat(f"{folder}/{STATE_FOLDER}/{JOB}"))
        )
        self._pages = walk(stores, [(match.prefix, match.first) for match in self._matches])
        self._unmatched = {origin: Counter[str]() for origin in range(len(names))}
        self._first: list[Entry] | None = self._gather()
        self._first_is_last, self.ended = self.ended, False

    def batch(self) -> list[Entry]:
        """The next files, in key order. A batch may be empty."""
        if self._first is None:
            return self._gather()
        files, self._first, self.ended = self._first, None, self._first_is_last
        return files

    def covers(self, uri: str) -> bool:
        """Whether the listing looks where this file would be."""
        return uri in self._named or any(pattern.fullmatch(uri) for pattern in self._patterns)

    def _gather(self) -> list[Entry]:
        """The first batch waits until every name has matched, so a mistake comes before work."""
        files: list[Entry] = []
        due = time.monotonic() + _BATCH_SECONDS
        for origin, entries in self._pages:
            files += self._sifted(origin, entries)
            if not self._unmatched and (len(files) >= self._batch_files or time.monotonic() > due):
                return sorted(files)
        for origin, reasons in self._unmatched.items():
            aside = f" Passed over: {describe_skipped(reasons)}." if reasons else ""
            name = uris.display(self._names[origin])
            raise SetupError(f"input.uri: {name} matches no {self._kind}.{aside}")
        self.ended = True
        return sorted(files)

    def _sifted(self, origin: int, entries: Iterable[Entry]) -> Iterator[Entry]:
        match, rivals = self._matches[origin], self._rivals.get(origin, ())
        for entry in entries:
            if (reason := self._screen(match, entry.uri)) is None:
                continue
            if not reason:
                self._unmatched.pop(origin, None)
            elif origin in self._unmatched:
                self._unmatched[origin][reason] += 1
            if rivals and any(rival.fullmatch(entry.uri) for rival in rivals):
                earlier = self._contested.get(entry.uri)
                if earlier == "" or (earlier and reason):
                    continue
                self._contested[entry.uri] = reason
                self.passed_over -= Counter([earlier] if earlier else [])
            if reason:
                self.passed_over[reason] += 1
            else:
                yield entry

    def _screen(self, match: _Match, uri: str) -> str | None:
        """The reason to pass a file over, which may be empty. None if it does not match."""
        if not (found := match.pattern.fullmatch(uri)):
            return None
        if f"/{STATE_FOLDER}/" in uri:
            return "output"
        if match.names_file:
            return "" if self._wanted(uri, True) else "other_kind"
        # The folder that was named is read even if it is an output, so one job can feed another.
        if uri.endswith((".parquet", SUCCESS)) and is_output_file(uris.name(uri)):
            folder = uris.parent(uri)
            if folder != match.folder and self._is_output(folder):
                return "output"
        if _HIDDEN.search(uri, len(match.folder)):
            return "hidden"
        named = match.names_extension and not found["inside"]
        return "" if self._wanted(uri, named) else "other_kind"


def _rivals(matches: Sequence[_Match]) -> dict[int, list[re.Pattern[str]]]:
    """For each name, the patterns of the others that may match the same files."""
    rivals: dict[int, list[re.Pattern[str]]] = defaultdict(list)
    around: list[int] = []
    for origin in sorted(range(len(matches)), key=lambda origin: matches[origin].prefix):
        while around and not matches[origin].prefix.startswith(matches[around[-1]].prefix):
            around.pop()
        for other in around:
            rivals[origin].append(matches[other].pattern)
            rivals[other].append(matches[origin].pattern)
        around.append(origin)
    return rivals


def describe_skipped(counts: dict[str, int]) -> str:
    words = {"hidden": "hidden", "other_kind": "of another kind", "output": "of a Shardwork output"}
    return ", ".join(
        f"{counted(count, 'file')} {words[reason]}" for reason, count in counts.items()
    )


def _look_up(stores: Stores, name: str) -> _Match:
    """A name that exists, as a file or a folder, is never read as a glob."""
    try:
        file = _stat_if_allowed(stores, name)
        # Some tools mark a folder with an empty object of the folder's own name.
        first = Page([]) if file and file.size else stores.page(name + "/")
    except StoreError as error:
        if error.cause != "missing":
            raise
        raise SetupError(f"input.uri matches nothing. {error}") from error
    if first.entries or first.token:
        return _Match(name, re.compile(re.escape(name) + "/.*", re.DOTALL), name + "/", first)
    if file:
        return _Match(uris.parent(name), re.compile(re.escape(name)), name, Page([file]), True)
    for wildcard in _WILDCARD.finditer(name):
        # Nor is a folder on the way that exists, such as `calls [2026]`.
        folder, slash, _ = name[wildcard.start() :].partition("/")
        prefix = name[: wildcard.start()]
        if slash and "*" not in folder and next(stores.list(f"{prefix}{folder}/"), None):
            continue
        extension = re.search(r"\.\w+$", name) is not None
        pattern = _compile(name, len(prefix))
        return _Match(uris.parent(prefix), pattern, prefix, stores.page(prefix), False, extension)
    raise SetupError(f"input.uri: {uris.display(name)} does not exist, or is an empty folder.")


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
        raise SetupError(
            f"input.uri: {uris.display(glob)} is no file and no glob: {error}"
        ) from None
