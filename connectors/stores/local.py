"""Local and network-mounted folders."""

import errno
import os
import shutil
import stat
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import dropwhile, islice
from typing import BinaryIO

from shardwork.connectors.errors import FatalError, StoreError
from shardwork.connectors.stores.driver import Entry, ListingPage
from shardwork.connectors.uris import LOCAL

_ABSENT = (errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG, errno.ELOOP)
# No later write can succeed after one of these.
_FATAL = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EFBIG, errno.EEXIST, errno.EISDIR)


class _FolderWalk:
    """A listing in progress, which is also its own continuation token."""

    def __init__(self, prefix: str, page_size: int) -> None:
        self._prefix = prefix
        self._page_size = page_size
        self._last_uri = ""
        self._remaining: Iterator[Entry] | None = None

    def page(self) -> ListingPage:
        remaining = self._remaining or self._restart()
        # An error ends a generator, so the next attempt must restart it.
        self._remaining = None
        entries = list(islice(remaining, self._page_size))
        if len(entries) < self._page_size:
            return ListingPage(entries)
        self._remaining = remaining
        self._last_uri = entries[-1].uri
        return ListingPage(entries, self)

    def _restart(self) -> Iterator[Entry]:
        """Walk from the start, and skip the files of the pages already returned."""
        folder, _, name_prefix = _path(self._prefix).rpartition("/")
        real_prefix = os.path.join(os.path.realpath(folder or "/"), name_prefix)
        entries = _walk(folder or "/", name_prefix, real_prefix, frozenset())
        return dropwhile(lambda entry: entry.uri <= self._last_uri, entries)


class LocalDriver:
    """The driver for `file://` URLs. A page of a listing has up to `page_size` files."""

    def __init__(self, page_size: int = 1000) -> None:
        self._page_size = page_size

    def page(self, prefix: str, token: _FolderWalk | None, shallow: bool) -> ListingPage:
        with _translate_errors():
            return (token or _FolderWalk(prefix, self._page_size)).page()

    def stat(self, uri: str) -> Entry | None:
        with _translate_errors():
            return _entry(_path(uri))

    def read(self, uri: str, start: int, length: int | None) -> bytes:
        with _translate_errors():
            info = os.stat(_path(uri))
            if not stat.S_ISREG(info.st_mode):
                raise StoreError("missing", "not a regular file")
            with open(_path(uri), "rb") as file:
                file.seek(start)
                remaining = max(info.st_size - start, 0)
                return file.read(remaining if length is None else min(length, remaining))

    def write(self, uri: str, data: bytes) -> None:
        with _replacing(uri) as file:
            file.write(data)

    def upload(self, path: str, uri: str) -> None:
        with _replacing(uri) as file, open(path, "rb") as source:
            shutil.copyfileobj(source, file)

    def promote(self, source: str, target: str) -> None:
        with _translate_errors():
            if os.path.lexists(_path(source)):
                os.makedirs(os.path.dirname(_path(target)), exist_ok=True)
            os.replace(_path(source), _path(target))

    def delete(self, uri: str, version: str | None = None) -> None:
        path = _path(uri)
        if version and (entry := self.stat(uri)) and entry.version != version:
            return
        with _translate_errors(), suppress(FileNotFoundError):
            if not os.path.isdir(path):
                os.unlink(path)
            else:
                with suppress(OSError):
                    os.rmdir(path)


@contextmanager
def _replacing(uri: str) -> Iterator[BinaryIO]:
    """Yield a temporary file, which then replaces the file at `uri` atomically."""
    folder = os.path.dirname(_path(uri))
    temporary = os.path.join(folder, f".{uuid.uuid4().hex}.tmp")
    with _translate_errors():
        os.makedirs(folder, exist_ok=True)
        try:
            with open(temporary, "wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            os.replace(temporary, _path(uri))
        except BaseException:
            with suppress(OSError):
                os.unlink(temporary)
            raise


def _path(uri: str) -> str:
    return uri.removeprefix(LOCAL)


def _entry(path: str) -> Entry | None:
    try:
        info = os.stat(path)
    except OSError as error:
        if error.errno not in _ABSENT:
            raise
        # A dangling link is listed, so that it becomes a `missing` row.
        return Entry(LOCAL + path, 0, "dangling") if os.path.islink(path) else None
    if not stat.S_ISREG(info.st_mode):
        return None
    return Entry(LOCAL + path, info.st_size, f"{info.st_size}:{info.st_mtime_ns}")


def _walk(
    folder: str, name_prefix: str, real_prefix: str, ancestors: frozenset[str]
) -> Iterator[Entry]:
    """Yield the files below a folder in key order, from its children that have `name_prefix`.

    A link is followed, unless it leads to an ancestor or into `real_prefix`, which is being listed.
    """
    real = os.path.realpath(folder)
    if real in ancestors:
        return
    if ancestors and os.path.islink(folder) and real.startswith(real_prefix):
        return
    try:
        with os.scandir(folder) as children:
            names = [
                child.name + "/" if _is_folder(child) else child.name
                for child in children
                if child.name.startswith(name_prefix)
            ]
    except (FileNotFoundError, NotADirectoryError):
        return
    except PermissionError:
        # A mounted disk has such folders, which only their owners may list.
        if ancestors and os.path.basename(folder).startswith((".", "lost+found")):
            return
        raise
    names.sort()
    inside = folder.rstrip("/") + "/"
    for name in names:
        if name.endswith("/"):
            yield from _walk(inside + name[:-1], "", real_prefix, ancestors | {real})
        elif entry := _entry(inside + name):
            yield entry


def _is_folder(child: os.DirEntry[str]) -> bool:
    return os.path.isdir(child) if child.is_symlink() else child.is_dir()


@contextmanager
def _translate_errors() -> Iterator[None]:
    try:
        yield
    except ValueError as error:  # a NUL in the path
        raise StoreError("missing", str(error)) from error
    except OSError as error:
        if error.errno in _ABSENT:
            raise StoreError("missing", error.strerror or "") from error
        if error.errno in (errno.EACCES, errno.EPERM):
            raise StoreError("denied", f"{error.strerror} ({error.filename})") from error
        if error.errno in _FATAL:
            raise FatalError(error.strerror) from error
        raise StoreError("unavailable", str(error)) from error
