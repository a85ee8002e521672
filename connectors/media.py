"""A row's media: bytes at hand, or an object to be read when it is needed."""

import io
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import BinaryIO

from shardwork.connectors.stores import Stores


@dataclass(frozen=True, slots=True)
class Embedded:
    """Media that a manifest holds in the row itself."""

    data: bytes

    def open(self) -> AbstractContextManager[BinaryIO]:
        return io.BytesIO(self.data)

    def lightened(self) -> "Embedded":
        return self


@dataclass(frozen=True, slots=True)
class Stored:
    stores: Stores
    uri: str
    data: bytes | None = None
    """The whole object, where it was small enough to fetch ahead."""

    def open(self) -> AbstractContextManager[BinaryIO]:
        return self.stores.open(self.uri) if self.data is None else io.BytesIO(self.data)

    def lightened(self) -> "Stored":
        """The same media, without the bytes that can be fetched again."""
        return Stored(self.stores, self.uri)


Media = Embedded | Stored
