"""Opens gzip and zstd files by their extension."""

import gzip
import sys
import zlib
from typing import BinaryIO, cast

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

SUFFIXES = (".gz", ".gzip", ".zst", ".zstd")
DAMAGE = (EOFError, gzip.BadGzipFile, zlib.error, zstd.ZstdError)


def is_compressed(uri: str) -> bool:
    return uri.lower().endswith(SUFFIXES)


def decompressed(file: BinaryIO, uri: str) -> BinaryIO:
    """The file's text. Seeking forward in it decompresses all that lies between."""
    if not is_compressed(uri):
        return file
    if uri.lower().endswith((".gz", ".gzip")):
        return cast(BinaryIO, gzip.GzipFile(fileobj=file))
    # Large corpora are often packed with `zstd --long`.
    long_window = {int(zstd.DecompressionParameter.window_log_max): 31}
    return cast(BinaryIO, zstd.ZstdFile(file, options=long_window))
