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
from shardwork.connectors.stores.driver import Entry, Page
from shardwork.connectors.uris import LOCAL

_ABSENT = (errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG, errno.ELOOP)
_PAGE_FILES = 1000


class _Walk:
    """A listing under way. It serves as its own token."""

    def __init__(self, prefix: str) -> None:
        self._prefix, self._last = prefix, ""
        self._rest: Iterator[Entry] | None = None

    def page(self) -> Page:
        if not self._rest:
            folder, _, start = _path(self._prefix).rpartition("/")
            listed = os.path.join(os.path.realpath(folder or "/"), start)
            found = _walk(folder or "/", start, listed, frozenset())
            self._rest = dropwhile(lambda entry: entry.uri <= self._last, found)
        # An error ends a generator, so the next try walks again, up to where this one began.
        rest, self._rest = self._rest, None
        entries = list(islice(rest, _PAGE_FILES))
        if len(entries) < _PAGE_FILES:
            return Page(entries)
        self._rest, self._last = rest, entries[-1].uri
        return Page(entries, self)


class LocalDriver:
    def page(self, prefix: str, token: _Walk | None, shallow: bool) -> Page:
        with _translate_errors():
            return (token or _Walk(prefix)).page()

    def stat(self, uri: str) -> Entry | None:
        with _translate_errors():
            return _entry(_path(uri))

    def read(self, uri: str, start: int, length: int | None) -> bytes:
        with _translate_errors():
            found = os.stat(_path(uri))
            if not stat.S_ISREG(found.st_mode):
                raise StoreError("missing", "not a regular file")
            with open(_path(uri), "rb") as file:
                file.seek(start)
                left = max(found.st_size - start, 0)
                return file.read(left if length is None else min(length, left))

    def write(self, uri: str, data: bytes) -> None:
        with _replacing(uri) as file:
            file.write(data)

    def upload(self, path: str, uri: str) -> None:
        with _replacing(uri) as file, open(path, "rb") as source:
            shutil.copyfileobj(source, file)

    def promote(self, source: str, target: str) -> None:
        with _translate_errors():
            os.replace(_path(source), _path(target))

    def delete(self, uri: str) -> None:
        path = _path(uri)
        with _translate_errors(), suppress(FileNotFoundError):
            if not os.path.isdir(path):
                os.unlink(path)
            else:
                with suppress(OSError):
                    os.rmdir(path)


@contextmanager
def _replacing(uri: str) -> Iterator[BinaryIO]:
    folder = os.path.dirname(_path(uri))
    draft = os.path.join(folder, f".{uuid.uuid4().hex}.tmp")
    with _translate_errors():
        os.makedirs(folder, exist_ok=True)
        try:
            with open(draft, "wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            os.replace(draft, _path(uri))
        except BaseException:
            with suppress(OSError):
                os.unlink(draft)
            raise


def _path(uri: str) -> str:
    return uri.removeprefix(LOCAL)


def _entry(path: str) -> Entry | None:
    try:
        found = os.stat(path)
    except OSError as error:
        if error.errno not in _ABSENT:
            raise
        # A dangling link is listed, so that it lands as a `missing` row.
        return Entry(LOCAL + path, 0, "dangling") if os.path.islink(path) else None
    if not stat.S_ISREG(found.st_mode):
        return None
    return Entry(LOCAL + path, found.st_size, f"{found.st_size}:{found.st_mtime_ns}")


def _walk(folder: str, start: str, listed: str, above: frozenset[str]) -> Iterator[Entry]:
    """Files in key order. A link is followed, unless its folder is part of this listing anyway."""
    real = os.path.realpath(folder)
    if real in above or (above and os.path.islink(folder) and real.startswith(listed)):
        return
    try:
        with os.scandir(folder) as found:
            names = [
                one.name + "/" * _is_folder(one) for one in found if one.name.startswith(start)
            ]
    except (FileNotFoundError, NotADirectoryError):
        return
    except PermissionError:
        # A mounted disk has such folders, which only their owners may list.
        if above and os.path.basename(folder).startswith((".", "lost+found")):
            return
        raise
    names.sort()
    inside = folder.rstrip("/") + "/"
    for name in names:
        if name.endswith("/"):
            yield from _walk(inside + name[:-1], "", listed, above | {real})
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
        if error.errno in (
            errno.ENOSPC,
            errno.EDQUOT,
            errno.EROFS,
            errno.EFBIG,
            errno.EEXIST,
            errno.EISDIR,
        ):
            raise FatalError(error.strerror) from error
        raise StoreError("unavailable", str(error)) from error
