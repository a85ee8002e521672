"""A row's media: bytes in memory, or a stored object that is fetched on demand."""

import io
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import BinaryIO

from shardwork.connectors import uris
from shardwork.connectors.errors import RowError, SetupError, StoreError
from shardwork.connectors.stores.client import Stores
from shardwork.connectors.stores.outage import OutageProbe
from shardwork.connectors.stores.ranged import open_ranged, read_exactly, wrong_length


@dataclass(frozen=True, slots=True)
class EmbeddedMedia:
    """Media that a manifest holds in the row itself."""

    data: bytes

    def open(self) -> AbstractContextManager[BinaryIO]:
        return io.BytesIO(self.data)

    def without_cache(self) -> "EmbeddedMedia":
        return self


class StoredMedia:
    """Media in a store, read by range.

    It caches the object's head and the latest range, which the slices of one recording share.
    """

    def __init__(self, stores: Stores, uri: str, size: int, head: bytes = b"") -> None:
        self._stores = stores
        self._uri = uri
        self._size = size
        self.head = head
        self._latest_range = (0, b"")

    @property
    def uri(self) -> str:
        return self._uri

    @property
    def is_local(self) -> bool:
        return self._uri.startswith(uris.LOCAL)

    @property
    def is_whole(self) -> bool:
        """Whether `head` is all of it."""
        return len(self.head) == self._size

    def open(self) -> AbstractContextManager[BinaryIO]:
        if self.is_whole:
            return io.BytesIO(self.head)
        return open_ranged(self._read, self._size, buffer=1 << 16)

    def without_cache(self) -> "StoredMedia":
        """The same media, without the bytes that can be fetched again."""
        return StoredMedia(self._stores, self._uri, self._size)

    def _read(self, start: int, length: int) -> bytes:
        for offset, cached in ((0, self.head), self._latest_range):
            if offset <= start < offset + len(cached):
                data = cached[start - offset : start - offset + length]
                left = length - len(data)
                return data + self._read(start + len(data), left) if left else data
        fetch_bytes = min(max(length, self._stores.tuning.range_bytes), self._size - start)
        data = read_exactly(partial(self._stores.read, self._uri), start, fetch_bytes)
        self._latest_range = (start, data)
        return data[:length]


Media = EmbeddedMedia | StoredMedia


def fetch(
    stores: Stores, probe: OutageProbe, location: str, listed_size: int | None = None
) -> StoredMedia | RowError:
    """Fetch the head of a media file, which is all of a small one. `location` may be signed."""
    uri = uris.redact(location)
    head_bytes = stores.tuning.media_head_bytes

    def fetch_head(limited: Stores) -> StoredMedia:
        try:
            return head_at(limited, uri)
        except StoreError as error:
            if error.cause != "missing" or "\\" not in uri or listed_size is not None:
                raise
        # A manifest from Windows has backslashes between its folders.
        try:
            return head_at(limited, uris.resolve(uris.name(uri).replace("\\", "/"), uri))
        except StoreError as error:
            advice = "The manifest has it with backslashes, as a path on Windows."
            raise StoreError(error.cause, f"{str(error).rstrip('.')}. {advice}") from None

    def head_at(limited: Stores, uri: str) -> StoredMedia:
        head = limited.read(uri, 0, head_bytes)
        size = len(head)
        if size >= head_bytes or listed_size not in (None, size):
            entry = limited.stat(uri)
            if not entry:
                raise StoreError("missing", f"{uris.display(uri)}: No such file")
            size = entry.size
            if size and len(head) != min(size, head_bytes):
                raise wrong_length(len(head), min(size, head_bytes))
            size = size or len(head)
        return StoredMedia(stores.with_credentials(location), uri, size, head)

    try:
        return probe.read(location, fetch_head)
    except StoreError as error:
        return error
    except SetupError as error:
        return RowError("invalid_record", str(error))
