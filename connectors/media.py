"""A row's media: bytes at hand, or an object that is fetched as far as it is needed."""

import io
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import BinaryIO

from shardwork.connectors import uris
from shardwork.connectors.errors import RowError, SetupError, StoreError
from shardwork.connectors.stores import ranged
from shardwork.connectors.stores.client import Stores
from shardwork.connectors.stores.outage import OutageProbe

_HEAD_BYTES = 16 << 20


@dataclass(frozen=True, slots=True)
class EmbeddedMedia:
    """Media that a manifest holds in the row itself."""

    data: bytes

    def open(self) -> AbstractContextManager[BinaryIO]:
        return io.BytesIO(self.data)

    def without_cache(self) -> "EmbeddedMedia":
        return self


class StoredMedia:
    """Keeps the object's head and its latest range, which the slices of one recording share."""

    def __init__(self, stores: Stores, uri: str, size: int, head: bytes = b"") -> None:
        self._stores, self._uri, self._size, self._head = stores, uri, size, head
        self._latest = (0, b"")

    @property
    def uri(self) -> str:
        return self._uri

    def open(self) -> AbstractContextManager[BinaryIO]:
        if len(self._head) == self._size:
            return io.BytesIO(self._head)
        return ranged.opened(self._read, self._size, buffer=1 << 16)

    def without_cache(self) -> "StoredMedia":
        """The same media, without the bytes that can be fetched again."""
        return StoredMedia(self._stores, self._uri, self._size)

    def _read(self, start: int, length: int) -> bytes:
        for first, data in ((0, self._head), self._latest):
            if first <= start < first + len(data):
                return data[start - first : start - first + length]
        most = min(max(length, ranged.RANGE_BYTES), self._size - start)
        self._latest = start, self._stores.read(self._uri, start, most)
        return self._latest[1][:length]


Media = EmbeddedMedia | StoredMedia


def fetch(stores: Stores, witnesses: OutageProbe, location: str) -> StoredMedia | RowError:
    """One request gets a small object whole. `location` may be a signed URL."""
    uri = uris.redact(location)

    def head(hasty: Stores) -> StoredMedia:
        data = hasty.read(uri, 0, _HEAD_BYTES)
        if len(data) < _HEAD_BYTES:
            return StoredMedia(stores.with_credentials(location), uri, len(data), data)
        if not (entry := hasty.stat(uri)):
            raise StoreError("missing", f"{uris.display(uri)}: No such file")
        return StoredMedia(stores.with_credentials(location), uri, entry.size, data)

    try:
        return witnesses.read(location, head)
    except StoreError as error:
        return error
    except SetupError as error:
        return RowError("invalid_record", str(error))
