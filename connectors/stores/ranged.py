"""A stored object as a seekable file, fetched range by range."""

import io
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

RANGE_BYTES = 2 << 20


@contextmanager
def opened(
    fetch: Callable[[int, int], bytes], size: int, buffer: int = RANGE_BYTES
) -> Iterator[BinaryIO]:
    """`fetch` takes a start and a length. If it fails, that error is the one raised."""
    file = _RangedFile(fetch, size)
    try:
        yield io.BufferedReader(file, max(min(buffer, size), 1))
    finally:
        if file.failure:
            raise file.failure


class _RangedFile(io.RawIOBase):
    """Remembers a failed fetch, since decoders written in C swallow errors or call it damage."""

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
        origin = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size}[whence]
        self._position = max(origin + offset, 0)
        return self._position

    def readinto(self, buffer: Any) -> int:
        length = min(len(buffer), self._size - self._position)
        if length <= 0 or self.failure:
            return 0
        try:
            data = self._fetch(self._position, length)
        except Exception as error:
            self.failure = error
            return 0
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)
