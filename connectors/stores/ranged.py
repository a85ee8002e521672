"""A stored object as a seekable file, fetched range by range."""

import io
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

from shardwork.connectors.errors import StoreError

_READS_OF_A_RANGE = 3


def wrong_length(got: int, expected: int) -> StoreError:
    return StoreError("unavailable", f"The store gave {got:,} bytes in place of {expected:,}.")


def read_exactly(fetch: Callable[[int, int], bytes], start: int, length: int) -> bytes:
    """A range that is known to exist. A reply of another length is never taken for the end."""
    for _ in range(_READS_OF_A_RANGE):
        if len(data := fetch(start, length)) == length:
            return data
    raise wrong_length(len(data), length)


@contextmanager
def open_ranged(fetch: Callable[[int, int], bytes], size: int, buffer: int) -> Iterator[BinaryIO]:
    """Open a buffered file of `size` bytes over `fetch(start, length)`.

    If `fetch` fails, its error is raised on exit, in place of any other.
    """
    file = _RangedFile(fetch, size)
    try:
        yield io.BufferedReader(file, max(min(buffer, size), 1))
    finally:
        if file.failure:
            raise file.failure


class _RangedFile(io.RawIOBase):
    """A raw file that fetches each read, and records a failed fetch instead of raising it.

    Decoders written in C would swallow the error, or report it as a corrupt file.
    """

    def __init__(self, fetch: Callable[[int, int], bytes], size: int) -> None:
        self._fetch = fetch
        self._size = size
        self._position = 0
        self.failure: Exception | None = None

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if whence == os.SEEK_CUR:
            offset += self._position
        elif whence == os.SEEK_END:
            offset += self._size
        self._position = max(offset, 0)
        return self._position

    def readinto(self, buffer: Any) -> int:
        length = min(len(buffer), self._size - self._position)
        if length <= 0 or self.failure:
            return 0
        try:
            data = read_exactly(self._fetch, self._position, length)
        except Exception as error:
            self.failure = error
            return 0
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)
