"""Opens a piece's text, which is gzip or zstd if its extension says so."""

import gzip
import io
import sys
import zlib
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from typing import Any, BinaryIO

from shardwork.connectors.formats.base import Split
from shardwork.connectors.formats.cursors import chunks_from
from shardwork.connectors.stores import ranged
from shardwork.connectors.stores.client import Stores

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_GZIP, _ZSTD = (".gz", ".gzip"), (".zst", ".zstd")
CHUNK_BYTES = 256 << 10
DAMAGE = (EOFError, gzip.BadGzipFile, zlib.error, zstd.ZstdError)


def is_compressed(uri: str) -> bool:
    return uri.lower().endswith(_GZIP + _ZSTD)


def extension(uri: str) -> str:
    """A file's extension in lower case, before any that says how it is compressed."""
    name = uri.rpartition(".")[0] if is_compressed(uri) else uri
    return name.rpartition(".")[2].lower()


@contextmanager
def text_from(stores: Stores, part: Split, start: int, keep: bool) -> Iterator[BinaryIO]:
    """The text from this byte on, past the piece's end too. `keep` if more will be wanted."""
    if not is_compressed(part.uri):
        # One request fetches the piece, and the line that crosses its end.
        span = ranged.RANGE_BYTES if part.end is None else part.end - start + (64 << 10)
        with stores.open(part.uri, part.size, span) as file:
            file.seek(start)
            yield file
        return
    key, begin = (stores, part.uri, part.version), partial(_decompressed, stores, part)
    with closing(chunks_from(key, start, begin, keep)) as chunks:
        rest = (memoryview(chunk)[max(start - at, 0) :] for at, chunk in chunks)
        yield io.BufferedReader(_Chunks(rest), CHUNK_BYTES)


def _decompressed(stores: Stores, part: Split) -> Iterator[bytes]:
    # Large corpora are often packed with `zstd --long`.
    long_window = {int(zstd.DecompressionParameter.window_log_max): 31}
    with stores.open(part.uri, part.size) as file:
        is_gzip = part.uri.lower().endswith(_GZIP)
        text = gzip.GzipFile(fileobj=file) if is_gzip else zstd.ZstdFile(file, options=long_window)
        chunk = bytearray()
        try:
            # A whole `read` would lose what comes just before any damage.
            while more := text.read1(CHUNK_BYTES):
                chunk += more
                if len(chunk) >= CHUNK_BYTES:
                    yield bytes(chunk)
                    chunk.clear()
        except DAMAGE:
            if chunk:
                yield bytes(chunk)
            raise
        if chunk:
            yield bytes(chunk)


class _Chunks(io.RawIOBase):
    def __init__(self, chunks: Iterator[memoryview]) -> None:
        self._chunks, self._left = chunks, memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._left = self._left or next(self._chunks, self._left)
        length = min(len(buffer), len(self._left))
        buffer[:length], self._left = self._left[:length], self._left[length:]
        return length
