"""A model's file or folder in any store: what it holds, and a local path to exactly that.

The driver pins the files, and each worker checks them against the pin. Local files are used in
place. Those of another store are copied once per machine.
"""

import fcntl
import hashlib
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from shardwork.connectors import uris
from shardwork.connectors.errors import FatalError, SetupError, StoreError
from shardwork.connectors.stores.client import Stores
from shardwork.connectors.stores.driver import Entry
from shardwork.connectors.threads import thread_map

# The driver, which may have a small disk, fetches no more than this in order to read it.
_MAX_FETCHED_TO_PIN = 1 << 30
_COPY_BYTES = 32 << 20
_FILES_AT_ONCE = 4


class FilesPin(NamedTuple):
    """What a file or folder held at one moment."""

    stamp: str
    """A digest of its listing. While this stays the same, nothing needs to be read."""
    content: str
    """A digest of its bytes, which a move or a copy leaves as it is."""


def is_visible(name: str) -> bool:
    """Whether a file in a folder is not one of those that tools keep there, such as `.git/`."""
    return not any(part.startswith(".") or part == "__pycache__" for part in name.split("/"))


def cache_folder(digest: str) -> Path:
    """Where this machine keeps its copy of a model."""
    home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(home, "shardwork", "models", digest)


@dataclass(frozen=True)
class PinnedFiles:
    """The file or folder that a setting names. It is listed once, when first needed."""

    stores: Stores
    setting: str
    location: str
    pinned: FilesPin | None = None
    """What it must hold. With none, it may hold anything."""
    belongs: Callable[[str], bool] = is_visible
    """Which files of a folder count, by their paths below it."""
    main_file: str = "file"
    """What to say is missing if it holds nothing."""

    def pin(self, earlier: FilesPin | None = None) -> FilesPin:
        """What it holds now. Nothing is read if it is listed as it was at the `earlier` pin."""
        if earlier and earlier.stamp == self.stamp:
            return earlier
        return FilesPin(self.stamp, self._content())

    @property
    def names(self) -> list[str]:
        """The paths of a folder's files, below it."""
        return list(self._checked)

    def path(self, names: Iterable[str] | None = None) -> Path:
        """The file or folder on this machine, with all of a folder's files or only these."""
        entries = self._checked
        if not self._is_local:
            self._fetch(entries if names is None else names)
        return self._local("")

    def check_unchanged(self) -> None:
        """Raise FatalError if local files have changed since they were listed, as during a load."""
        if self._is_local and _stamp_of(self._uri, self._list()) != self.stamp:
            raise self._changed()

    @property
    def _uri(self) -> str:
        return uris.redact(uris.absolute(self.location))

    @property
    def _is_local(self) -> bool:
        return uris.scheme(self._uri) == "file"

    @cached_property
    def _entries(self) -> dict[str, Entry]:
        """By path below the folder. A single file has the empty path."""
        return self._list()

    @cached_property
    def stamp(self) -> str:
        return _stamp_of(self._uri, self._entries)

    @cached_property
    def _checked(self) -> dict[str, Entry]:
        if self.pinned and self.pin(self.pinned).content != self.pinned.content:
            raise self._changed()
        return self._entries

    def _list(self) -> dict[str, Entry]:
        uri = self._uri
        with self._translate_errors():
            file = self._stat_file()
            # Some tools mark a folder with an empty object of its name.
            listed = () if file and file.size else self.stores.list(uri + "/")
            below = {uris.below(uri, entry.uri): entry for entry in listed}
            entries = {name: entry for name, entry in below.items() if self.belongs(name)}
            if file and not entries:
                entries = {"": file}
            if self._is_local:
                entries = {name: _with_change_time(entry) for name, entry in entries.items()}
        if not entries:
            missing = f"there is no {self.main_file} in or at {uris.display(uri)}"
            raise SetupError(f"{self.setting}: {missing}.")
        for name in entries:
            if name.startswith("/") or ".." in PurePosixPath(name).parts:
                raise SetupError(f"{self.setting}: {name!r} cannot be the name of a local file.")
        return entries

    def _stat_file(self) -> Entry | None:
        is_bucket = not uris.split(self._uri)[1]
        return None if is_bucket else self.stores.stat(self._uri)

    def _content(self) -> str:
        entries = self._entries
        if not self._is_local:
            if sum(entry.size for entry in entries.values()) > _MAX_FETCHED_TO_PIN:
                # Of the stores' versions, only an ETag of S3 follows from the bytes.
                return _stamp_of("" if uris.scheme(self._uri) == "s3" else self._uri, entries)
            self._fetch(entries)

        def digest(name: str) -> tuple[str, str]:
            with self._translate_errors(), open(self._local(name), "rb") as file:
                return name, hashlib.file_digest(file, "sha256").hexdigest()

        content = _digest(sorted(thread_map(digest, entries, _FILES_AT_ONCE)))
        self.check_unchanged()
        return content

    def _local(self, name: str) -> Path:
        if self._is_local:
            return Path(self._uri.removeprefix(uris.LOCAL), name)
        # A class may go by the name or the extension.
        return self._cache / "files" / uris.name(self._uri) / name

    @property
    def _cache(self) -> Path:
        return cache_folder(self.stamp)

    def _fetch(self, names: Iterable[str]) -> None:
        def is_missing(name: str) -> bool:
            path = self._local(name)
            return not path.is_file() or path.stat().st_size != self._entries[name].size

        with self._translate_errors():
            if not (missing := list(filter(is_missing, names))):
                return
            self._cache.mkdir(parents=True, exist_ok=True)
            with open(self._cache / "lock", "w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                list(thread_map(self._download, filter(is_missing, missing), _FILES_AT_ONCE))

    def _download(self, name: str) -> None:
        entry, path = self._entries[name], self._local(name)
        partial = self._cache / f"{_digest(name)}.tmp"
        try:
            with self.stores.open(entry.uri, entry.size) as source, open(partial, "wb") as copy:
                shutil.copyfileobj(source, copy, _COPY_BYTES)
            # It comes in ranges, which may be of two versions.
            now = self.stores.stat(entry.uri)
            if not now or now.version != entry.version or partial.stat().st_size != entry.size:
                raise self._changed()
            path.parent.mkdir(parents=True, exist_ok=True)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)

    def _changed(self) -> FatalError:
        return FatalError(
            f"{self.setting}: {uris.display(self._uri)} has changed since the run began, so it "
            "was not used. Put the earlier files back, or run again with --allow-change."
        )

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except StoreError as error:
            kind = FatalError if error.cause == "unavailable" else SetupError
            raise kind(f"{self.setting}: {error}") from error
        except OSError as error:
            if self._is_local:
                raise SetupError(f"{self.setting}: {error.filename}: {error.strerror}.") from error
            raise FatalError(
                f"{self.setting} cannot be copied to {self._cache.parent}: {error.strerror}. "
                "Set XDG_CACHE_HOME to a folder that can hold it."
            ) from error


def _with_change_time(entry: Entry) -> Entry:
    """A copy can keep a file's size and modification time, but not this."""
    changed = os.stat(entry.uri.removeprefix(uris.LOCAL)).st_ctime_ns
    return entry._replace(version=f"{entry.version}:{changed}")


def _stamp_of(uri: str, entries: dict[str, Entry]) -> str:
    return _digest([uri, sorted((name, entry.version) for name, entry in entries.items())])


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:32]
