"""The driver for every other URL scheme, through fsspec."""

import errno
import posixpath
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import fsspec
from aiohttp import ClientResponseError

from shardwork.connectors import secrets, uris
from shardwork.connectors.errors import SetupError, StoreError, describe
from shardwork.connectors.stores.access import DEFAULT_ACCESS, Access
from shardwork.connectors.stores.driver import Entry, ListingPage, status_error
from shardwork.connectors.stores.web import web_file_system

# Each fsspec implementation has its own name for what tells two versions apart.
_VERSION_KEYS = ("ETag", "etag", "generation", "mtime", "last_modified", "Last-Modified", "modify")
_PAGE_FILES = 1000
_ADVICE = "Credentials go in the `options` of its prefix, in the job's `storage`."


class _OpenFolder(NamedTuple):
    """A folder that a listing is inside. A continuation token is one of these for each level."""

    children: Sequence[Entry]
    """In key order. A folder's URI ends in a slash."""
    position: int = 0


class FsspecDriver:
    """A driver for any file system that fsspec knows, such as HTTP or SFTP."""

    def __init__(self, scheme: str, access: Access = DEFAULT_ACCESS) -> None:
        try:
            fsspec.get_filesystem_class(scheme)
        except (ImportError, ValueError) as error:
            raise SetupError(f"{scheme}:// URLs cannot be opened: {error}") from error
        self._is_web = scheme in ("http", "https")
        self._options = dict(access.options)
        self._secrets = list(secrets.find(self._options, ("storage", scheme, "options")))

    def page(self, prefix: str, token: Sequence[_OpenFolder] | None, shallow: bool) -> ListingPage:
        """List depth first, and hold only the folders above the current file.

        fsspec's own `find` holds the whole tree, and takes a folder that fails for an empty one.
        """
        folder, _, name_prefix = prefix.rpartition("/")
        stack = list(token or [_OpenFolder(self._children(folder, name_prefix))])
        entries: list[Entry] = []
        while stack:
            children, position = stack.pop()
            if position == len(children):
                continue
            if len(entries) == _PAGE_FILES:
                return ListingPage(entries, (*stack, _OpenFolder(children, position)))
            stack.append(_OpenFolder(children, position + 1))
            child = children[position]
            if child.uri.endswith("/"):
                stack.append(_OpenFolder(self._subfolder(uris.with_secrets(child.uri, [prefix]))))
            else:
                entries.append(child)
        return ListingPage(entries)

    def stat(self, uri: str) -> Entry | None:
        with self._filesystem(uri) as (system, path):
            info = system.info(path)
        return None if info["type"] == "directory" else _entry(uri, info)

    def read(self, uri: str, start: int, length: int | None) -> bytes:
        end = None if length is None else start + length
        with self._filesystem(uri) as (system, path):
            data: bytes = system.cat_file(path, start=start, end=end)
        # A store may ignore the range and send everything.
        return data[start:end] if length is not None and len(data) > length else data

    def write(self, uri: str, data: bytes) -> None:
        with self._replacing(uri) as (system, temporary):
            system.pipe_file(temporary, data)

    def upload(self, path: str, uri: str) -> None:
        with self._replacing(uri) as (system, temporary):
            system.put_file(path, temporary)

    def promote(self, source: str, target: str) -> None:
        with self._filesystem(source) as (system, path):
            destination = self._open(target)[1]
            system.makedirs(destination.rpartition("/")[0], exist_ok=True)
            system.mv(path, destination)

    def delete(self, uri: str, version: str | None = None) -> None:
        if version and (entry := self.stat(uri)) and entry.version != version:
            return
        with self._filesystem(uri) as (system, path):
            if not system.isdir(path):
                system.rm_file(path)
            elif not system.ls(path):
                system.rmdir(path)

    def _subfolder(self, uri: str) -> list[Entry]:
        folder = uri.removesuffix("/")
        try:
            return self._children(folder)
        except StoreError as error:
            # A disk has such folders, which only their owners may list.
            if error.cause == "denied" and uris.name(folder).startswith((".", "lost+found")):
                return []
            raise

    def _children(self, folder: str, name_prefix: str = "") -> list[Entry]:
        """The files and folders directly in a folder whose names have a prefix, in key order."""
        try:
            with self._filesystem(folder) as (system, path):
                found = system.ls(path, detail=True)
        except StoreError as error:
            if error.cause == "missing":
                return []
            raise
        children = []
        for info in found:
            child = info["name"].strip("/")
            name = uris.name(child)
            # A file lists as itself, and so does a folder's marker.
            if child == path.strip("/") or not name.startswith(name_prefix):
                continue
            if info["type"] == "directory":
                children.append(Entry(uris.redact(f"{folder}/{name}/"), 0, ""))
            else:
                children.append(_entry(f"{folder}/{name}", info))
        return sorted(set(children))

    def _open(self, uri: str) -> tuple[Any, str]:
        try:
            if self._is_web:
                return web_file_system(self._options), uri
            system, path = fsspec.url_to_fs(uri, **self._options)
        except (TypeError, ValueError) as error:
            # The options are wrong or lacking, which no wait mends.
            raise StoreError("denied", describe(error)) from error
        return system, path

    @contextmanager
    def _filesystem(self, uri: str) -> Iterator[tuple[Any, str]]:
        """Yield the file system and the path of a URI, and translate the errors of the block."""
        try:
            system, path = self._open(uri)
            system.invalidate_cache()
            yield system, path
        except NotImplementedError as error:
            raise StoreError("denied", "this kind of store is read-only") from error
        except Exception as error:
            # The HTTP implementation reports any failure as FileNotFoundError, from the real one.
            cause = (
                error.__cause__ if self._is_web and isinstance(error, FileNotFoundError) else None
            )
            failure = _to_store_error(cause or error)
            message = secrets.scrub(failure.message, self._secrets)
            if failure.cause == "denied":
                message = f"{message.rstrip('.')}. {_ADVICE}"
            raise StoreError(failure.cause, message) from None

    @contextmanager
    def _replacing(self, uri: str) -> Iterator[tuple[Any, str]]:
        """Yield the file system and a temporary path, which then replaces the object."""
        with self._filesystem(uri) as (system, path):
            folder = posixpath.dirname(path)
            temporary = f"{folder}/.{uuid.uuid4().hex}.tmp"
            system.makedirs(folder, exist_ok=True)
            yield system, temporary
            system.mv(temporary, path)


def _entry(uri: str, info: Mapping[str, Any]) -> Entry:
    if info["size"] is None:
        raise StoreError("denied", "the server does not report its size")
    stamp = next((info[key] for key in _VERSION_KEYS if key in info), "")
    return Entry(uris.redact(uri), info["size"], f"{info['size']}:{stamp}")


def _to_store_error(error: BaseException) -> StoreError:
    if isinstance(error, StoreError):
        return error
    if isinstance(error, ClientResponseError):
        return status_error(error.status, f"HTTP {error.status} {error.message}")
    is_link_loop = isinstance(error, OSError) and error.errno == errno.ELOOP
    if is_link_loop or isinstance(
        error, FileNotFoundError | NotADirectoryError | IsADirectoryError
    ):
        return StoreError("missing", "No such file")
    denied = isinstance(error, PermissionError)
    return StoreError("denied" if denied else "unavailable", describe(error))
