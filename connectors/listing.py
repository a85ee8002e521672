"""The listing that expands folders, globs and file names into the files of a corpus."""

import re
import time
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial
from itertools import compress, repeat
from typing import NamedTuple

from shardwork.connectors import uris
from shardwork.connectors.errors import SetupError, StoreError
from shardwork.connectors.input_names import expand_braces, look_up
from shardwork.connectors.input_patterns import find_overlaps, resolve_pattern
from shardwork.connectors.parts import JOB, STATE_FOLDER, SUCCESS, is_output_file
from shardwork.connectors.stores.client import Stores
from shardwork.connectors.stores.driver import Entry
from shardwork.connectors.stores.walk import walk
from shardwork.connectors.text import counted
from shardwork.connectors.threads import thread_map

_BATCH_SECONDS = 5

# Spark and Delta leave copies of rows in these. Other names with an underscore are ordinary.
_HIDDEN = re.compile(r"/(\.|_temporary/|_delta_log/)")

# The status of a listed file is this, or one of the reasons to skip it.
_INCLUDED = "included"
_SKIP_REASONS = {
    "hidden": "in a hidden path",
    "other_kind": "with an unsupported extension",
    "output": "of a Shardwork output",
}

FileFilter = Callable[[str, bool], bool]
"""Whether to read a file, given its URI and whether the user named it or its extension."""


class ContentCheck(NamedTuple):
    """For extensions that do not tell whether a file is wanted: the test of its first kilobyte."""

    extensions: tuple[str, ...]
    is_wanted: Callable[[bytes], bool]


class Listing:
    """A streaming listing of a corpus. It returns each file once, in batches, and keeps none."""

    def __init__(
        self,
        stores: Stores,
        names: Sequence[str],
        wanted: FileFilter,
        kind: str,
        output: str = "",
        content: ContentCheck | None = None,
        *,
        fallbacks: Sequence[FileFilter] = (),
        allow_empty: bool = False,
    ) -> None:
        """List the first batch. Raises SetupError if one of `names` matches no wanted file.

        `kind` describes the wanted files, for that error. `output` is the job's own output folder.
        For a name that has no wanted file, each of the `fallbacks` is tried in turn.
        """
        names = [one for name in names for one in expand_braces(stores, name)]
        self._names = names
        self._filters = [wanted, *fallbacks]
        self._wanted = [wanted] * len(names)
        self._allow_empty = allow_empty
        self._stores = stores
        self._content = content
        self._kind = kind
        self._batch_files = stores.tuning.listing_batch_files
        self._patterns = list(thread_map(partial(resolve_pattern, stores, allow_empty), names))
        self.folders = [pattern.folder for pattern in self._patterns]
        """For each name given, the deepest folder that holds all it can match."""
        self.skipped = Counter[str]()
        """How many files were skipped, by reason."""
        self.ended = False
        """Whether the last batch has been taken."""

        self._overlaps = find_overlaps(self._patterns)
        # The status so far of each file that more than one pattern matches.
        self._overlap_status: dict[str, str] = {}
        self._named_files = {each.prefix for each in self._patterns if each.names_file}
        self._lists = [each for each in self._patterns if each.listed is not None]
        self._regexes = [each.regex for each in self._patterns if not each.names_file]
        self._is_output = lru_cache(1024)(
            lambda folder: folder == output or bool(stores.stat(f"{folder}/{STATE_FOLDER}/{JOB}"))
        )
        # For each name that has no included file yet, the counts of its skipped files.
        self._unmatched = {index: Counter[str]() for index in range(len(names))}
        self._pages = self._all_pages()
        self._exhausted = False
        self._first_batch: list[Entry] | None = self._list_batch()

    def batch(self) -> list[Entry]:
        """The next files, in key order. A batch may be empty."""
        files = self._list_batch() if self._first_batch is None else self._first_batch
        self._first_batch = None
        self.ended = self._exhausted
        return files

    def remaining(self) -> Iterator[Entry]:
        """The files of all the batches that are left."""
        while not self.ended:
            yield from self.batch()

    @property
    def first_files(self) -> Sequence[Entry]:
        """The first batch, until it is taken."""
        return self._first_batch or ()

    @property
    def is_exhausted(self) -> bool:
        """Whether the store has been listed to its end, though a batch may be left to take."""
        return self._exhausted

    def includes(self, uri: str) -> bool:
        """Whether the listing would return this file, if it exists."""
        return any(self._status(index, uri) == _INCLUDED for index in range(len(self._patterns)))

    def covers(self, uri: str) -> bool:
        """Whether the listing looks where this file would be."""
        return (
            uri in self._named_files
            or any(regex.fullmatch(uri) for regex in self._regexes)
            or any(_is_in(each.listed or (), uri) for each in self._lists)
        )

    def _all_pages(self) -> Iterator[tuple[int, list[Entry]]]:
        patterns = self._patterns
        walked = [index for index, each in enumerate(patterns) if each.listed is None]
        left = walked
        for number, wanted in enumerate(self._filters):
            if number:
                left = [
                    index for index in left if self._unmatched.get(index, Counter())["other_kind"]
                ]
            for index in left:
                self._wanted[index] = wanted
                self.skipped -= self._unmatched[index]
                self._unmatched[index].clear()
            first_pages = [(patterns[index].prefix, patterns[index].first_page) for index in left]
            yield from ((left[at], entries) for at, entries in walk(self._stores, first_pages))
        for index, each in enumerate(patterns):
            if each.listed is None:
                continue
            # A file that another name has included counts once.
            files = [
                uri
                for uri in each.listed
                if not any(self._status(i, uri) == _INCLUDED for i in walked)
            ]
            if len(files) < len(each.listed):
                self._unmatched.pop(index, None)
            yield from zip(repeat(index), look_up(self._stores, files))
            walked = [*walked, index]

    def _list_batch(self) -> list[Entry]:
        """List until a batch is full or due.

        The first batch waits until every name has matched, so that a mistake shows before any work.
        """
        files: list[Entry] = []
        deadline = time.monotonic() + _BATCH_SECONDS
        for index, entries in self._pages:
            files += self._included(index, entries)
            if self._unmatched:
                continue
            if len(files) >= self._batch_files or time.monotonic() > deadline:
                return sorted(files)
        if self._unmatched and not self._allow_empty:
            raise self._no_match_error(min(self._unmatched))
        self._exhausted = True
        return sorted(files)

    def _no_match_error(self, index: int) -> SetupError:
        message = f"input.uri: {uris.display(self._names[index])} matches no {self._kind}."
        if skipped := self._unmatched[index]:
            message += f" Skipped: {describe_skipped(skipped)}."
        return SetupError(message)

    def _included(self, index: int, entries: Sequence[Entry]) -> Iterator[Entry]:
        """Yield the files to read from one page of a pattern, and count the skipped ones."""
        overlaps = self._overlaps.get(index, ())
        unwanted = self._of_other_content(index, entries)
        for entry in entries:
            status = "other_kind" if entry.uri in unwanted else self._status(index, entry.uri)
            if status is None:
                continue
            if status == _INCLUDED:
                self._unmatched.pop(index, None)
            elif index in self._unmatched:
                self._unmatched[index][status] += 1
            overlapping = overlaps and any(regex.fullmatch(entry.uri) for regex in overlaps)
            if overlapping and not self._update_overlap(entry.uri, status):
                continue
            if status == _INCLUDED:
                yield entry
            else:
                self.skipped[status] += 1

    def _of_other_content(self, index: int, entries: Sequence[Entry]) -> set[str]:
        """The files that only their extension would include. One that cannot be read stays."""
        content = self._content
        if not (content and content.extensions) or self._patterns[index].names_file:
            return set()

        def is_other(uri: str) -> bool:
            try:
                return not content.is_wanted(self._stores.with_attempts(3).read(uri, 0, 1024))
            except StoreError:
                return False

        named = (entry.uri for entry in entries if entry.uri.lower().endswith(content.extensions))
        doubtful = [uri for uri in named if self._status(index, uri) == _INCLUDED]
        return set(compress(doubtful, thread_map(is_other, doubtful))) if doubtful else set()

    def _update_overlap(self, uri: str, status: str) -> bool:
        """Record the status of a file that several patterns match. False if it changes nothing.

        Such a file counts once, and is included if any of the patterns includes it.
        """
        earlier = self._overlap_status.get(uri)
        if earlier is not None:
            if earlier == _INCLUDED or status != _INCLUDED:
                return False
            self.skipped -= Counter([earlier])
        self._overlap_status[uri] = status
        return True

    def _status(self, index: int, uri: str) -> str | None:
        """`_INCLUDED`, or the reason to skip a file. None if the pattern does not match it."""
        pattern = self._patterns[index]
        if pattern.listed is not None:
            if not _is_in(pattern.listed, uri):
                return None
            return _INCLUDED if self._wanted[index](uri, True) else "other_kind"
        match = pattern.regex.fullmatch(uri)
        if not match:
            return None
        if f"/{STATE_FOLDER}/" in uri:
            return "output"
        named = pattern.names_file
        if not named:
            # The named folder is read even if it is an output, so that one job can feed another.
            if uri.endswith((".parquet", SUCCESS)) and is_output_file(uris.name(uri)):
                around = {uris.parent(uri), *_partition_roots(uri, pattern.folder)} - {
                    pattern.folder
                }
                if any(map(self._is_output, around)):
                    return "output"
            if _HIDDEN.search(uri, len(pattern.folder)):
                return "hidden"
            named = pattern.names_extension and not match["inside"]
        return _INCLUDED if self._wanted[index](uri, named) else "other_kind"


def _is_in(in_order: Sequence[str], uri: str) -> bool:
    place = bisect_left(in_order, uri)
    return place < len(in_order) and in_order[place] == uri


def _partition_roots(part: str, listed: str) -> Iterator[str]:
    """The folders below the listed one that may be the partitioned output of a part."""
    folder = uris.parent(part)
    while "=" in uris.name(folder) and len(folder) > len(listed):
        folder = uris.parent(folder)
        yield folder


def describe_skipped(counts: dict[str, int]) -> str:
    """Counts of skipped files as text, such as `3 files with an unsupported extension`."""
    return ", ".join(
        f"{counted(count, 'file')} {_SKIP_REASONS[reason]}" for reason, count in counts.items()
    )
