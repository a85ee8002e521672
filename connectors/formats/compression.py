"""Access to the text of a split, which is gzip or zstd if its extension says so."""

import codecs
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
from shardwork.connectors.stores.client import Stores

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_GZIP = (".gz", ".gzip", ".tgz")
_ZSTD = (".zst", ".zstd")
DAMAGE = (EOFError, gzip.BadGzipFile, zlib.error, zstd.ZstdError, UnicodeError)
"""The errors of a corrupt or truncated compressed file, or of one in another encoding."""


def is_compressed(uri: str) -> bool:
    return uri.lower().endswith(_GZIP + _ZSTD)


def extension(uri: str) -> str:
    """A file's extension in lower case, before any that says how it is compressed."""
    if uri.lower().endswith(".tgz"):
        return "tar"
    name = uri.rpartition(".")[0] if is_compressed(uri) else uri
    return name.rpartition(".")[2].lower()


@contextmanager
def open_text(
    stores: Stores, split: Split, start: int, keep: bool, encoding: str | None = None
) -> Iterator[BinaryIO]:
    """Open the text from byte `start` to the end of the file, past the split's end too.

    With `keep`, the decompressor stays open for the next split. Text in an `encoding` is given as
    UTF-8, and `start` counts those bytes.
    """
    if not (is_compressed(split.uri) or encoding):
        # One request fetches the split, and the line that crosses its end.
        buffer = None if split.end is None else split.end - start + (64 << 10)
        with stores.open(split.uri, split.size, buffer) as file:
            file.seek(start)
            yield file
        return

    def stream() -> Iterator[bytes]:
        chunks = (_decompressed if is_compressed(split.uri) else _plain)(stores, split)
        if not encoding:
            return chunks
        text = codecs.iterdecode(chunks, encoding, "surrogateescape")
        return (some.encode(errors="surrogatepass") for some in text)

    key = (stores, split.uri, split.version, encoding)
    with closing(chunks_from(key, start, stream, keep)) as chunks:
        views = (memoryview(chunk)[max(start - offset, 0) :] for offset, chunk in chunks)
        yield io.BufferedReader(_ChunkReader(views), stores.tuning.decompress_chunk_bytes)


def _plain(stores: Stores, split: Split) -> Iterator[bytes]:
    with stores.open(split.uri, split.size) as file:
        yield from iter(partial(file.read, stores.tuning.decompress_chunk_bytes), b"")


def _decompressed(stores: Stores, split: Split) -> Iterator[bytes]:
    """Yield the text of a compressed file in chunks, from its start."""
    chunk_bytes = stores.tuning.decompress_chunk_bytes
    # Large corpora are often packed with `zstd --long`.
    long_window = {int(zstd.DecompressionParameter.window_log_max): 31}
    with stores.open(split.uri, split.size) as file:
        is_gzip = split.uri.lower().endswith(_GZIP)
        text = gzip.GzipFile(fileobj=file) if is_gzip else zstd.ZstdFile(file, options=long_window)
        chunk = bytearray()
        try:
            # A whole `read` would lose what comes just before any damage.
            while more := text.read1(chunk_bytes):
                chunk += more
                if len(chunk) >= chunk_bytes:
                    yield bytes(chunk)
                    chunk.clear()
        except DAMAGE:
            if chunk:
                yield bytes(chunk)
            raise
        if chunk:
            yield bytes(chunk)


class _ChunkReader(io.RawIOBase):
    """A raw file over an iterator of chunks."""

    def __init__(self, chunks: Iterator[memoryview]) -> None:
        self._chunks = chunks
        self._unread = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not self._unread:
            self._unread = next(self._chunks, self._unread)
        length = min(len(buffer), len(self._unread))
        buffer[:length] = self._unread[:length]
        self._unread = self._unread[length:]
        return length
