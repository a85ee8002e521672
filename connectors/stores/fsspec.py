"""The driver for every other URL scheme, through fsspec."""

import posixpath
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import fsspec
from aiohttp import ClientResponseError

from shardwork.connectors import uris
from shardwork.connectors.errors import SetupError, StoreError, describe
from shardwork.connectors.stores.driver import Entry, ListingPage, status_error

# Each fsspec implementation has its own name for what tells two versions apart.
_VERSION_KEYS = ("ETag", "etag", "generation", "mtime", "last_modified", "Last-Modified", "modify")


class FsspecDriver:
    """A driver for any file system that fsspec knows, such as HTTP or SFTP."""

    def __init__(self, scheme: str) -> None:
        try:
            fsspec.get_filesystem_class(scheme)
        except (ImportError, ValueError) as error:
            raise SetupError(f"{scheme}:// URLs cannot be opened: {error}") from error

    def page(self, prefix: str, token: None, shallow: bool) -> ListingPage:
        folder = prefix.rpartition("/")[0]
        with _filesystem(folder) as (system, path):
            found = system.find(path, detail=True)
        inside = path.rstrip("/") + "/"
        entries = [
            _entry(f"{folder}/{name.removeprefix(inside)}", info)
            for name, info in sorted(found.items())
            if name.startswith(inside)
        ]
        return ListingPage(
            [entry for entry in entries if entry.uri.startswith(uris.redact(prefix))]
        )

    def stat(self, uri: str) -> Entry | None:
        with _filesystem(uri) as (system, path):
            info = system.info(path)
        return None if info["type"] == "directory" else _entry(uri, info)

    def read(self, uri: str, start: int, length: int | None) -> bytes:
        end = None if length is None else start + length
        with _filesystem(uri) as (system, path):
            try:
                data: bytes = system.cat_file(path, start=start, end=end)
            except ClientResponseError as error:
                if error.status == 416:
                    return b""
                raise
        # A web server may ignore the range and send everything.
        return data[start:end] if length is not None and len(data) > length else data

    def write(self, uri: str, data: bytes) -> None:
        with _replacing(uri) as (system, temporary):
            system.pipe_file(temporary, data)

    def upload(self, path: str, uri: str) -> None:
        with _replacing(uri) as (system, temporary):
            system.put_file(path, temporary)

    def promote(self, source: str, target: str) -> None:
        with _filesystem(source) as (system, path):
            system.mv(path, fsspec.url_to_fs(target)[1])

    def delete(self, uri: str) -> None:
        with _filesystem(uri) as (system, path):
            if not system.isdir(path):
                system.rm_file(path)
            elif not system.ls(path):
                system.rmdir(path)


def _entry(uri: str, info: Mapping[str, Any]) -> Entry:
    if info["size"] is None:
        raise StoreError("denied", "the server does not report its size")
    stamp = next((info[key] for key in _VERSION_KEYS if key in info), "")
    return Entry(uris.redact(uri), info["size"], f"{info['size']}:{stamp}")


@contextmanager
def _filesystem(uri: str) -> Iterator[tuple[Any, str]]:
    """Yield the file system and the path of a URI, and translate the errors of the block."""
    try:
        system, path = fsspec.url_to_fs(uri)
        system.invalidate_cache()
        yield system, path
    except NotImplementedError as error:
        raise StoreError("denied", "this kind of store is read-only") from error
    except Exception as error:
        # The HTTP implementation reports any failure as FileNotFoundError, from the real one.
        cause = error.__cause__ if isinstance(error, FileNotFoundError) else None
        raise _to_store_error(cause or error) from error


@contextmanager
def _replacing(uri: str) -> Iterator[tuple[Any, str]]:
    """Yield the file system and a temporary path, which then replaces the object."""
    with _filesystem(uri) as (system, path):
        folder = posixpath.dirname(path)
        temporary = f"{folder}/.{uuid.uuid4().hex}.tmp"
        system.makedirs(folder, exist_ok=True)
        yield system, temporary
        system.mv(temporary, path)


def _to_store_error(error: BaseException) -> StoreError:
    if isinstance(error, ClientResponseError):
        return status_error(error.status, f"HTTP {error.status} {error.message}")
    if isinstance(error, FileNotFoundError | NotADirectoryError | IsADirectoryError):
        return StoreError("missing", "No such file")
    denied = isinstance(error, PermissionError)
    return StoreError("denied" if denied else "unavailable", describe(error))
