"""A client for stores that believes no single reply.

A proxy, a cache or a gateway now and then answers 404, an empty page, old bytes or a page of its
own. That would make a run forget, redo or replace what it has stored.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import TypeVar

from shardwork.connectors import uris
from shardwork.connectors.errors import StoreError
from shardwork.connectors.retry import Retry
from shardwork.connectors.stores.client import Stores
from shardwork.connectors.stores.driver import Entry
from shardwork.connectors.threads import thread_map

T = TypeVar("T")

_ATTEMPTS = 8


class _Disagreement(Exception):
    """Two replies that cannot both be true."""


class ConfirmingStores(Stores):
    """Each result rests on two replies that agree, and a deletion is checked afterwards."""

    def list(self, prefix: str) -> Iterator[Entry]:
        """What two listings agree on. An object on which they differ is looked up."""
        first, second = self._list_once(prefix), self._list_once(prefix)
        disputed = [uri for uri in first | second if first.get(uri) != second.get(uri)]
        found = second | dict(zip(disputed, thread_map(self.stat, disputed), strict=True))
        return iter(sorted(filter(None, found.values())))

    def stat(self, uri: str) -> Entry | None:
        first, second = self._plain.stat(uri), self._plain.stat(uri)
        return second if first == second else self._plain.stat(uri)

    def read(self, uri: str, start: int = 0, length: int | None = None) -> bytes:
        """Bytes, or their absence, that fit the object's metadata."""

        def attempt() -> bytes:
            try:
                data = self._plain.read(uri, start, length)
            except StoreError as error:
                if error.cause == "missing" and self._plain.stat(uri):
                    raise _Disagreement("It exists, but is not found") from None
                raise
            entry = self._plain.stat(uri)
            if not entry or len(data) != len(range(entry.size)[start:][:length]):
                raise _Disagreement("Its bytes do not fit its size")
            return data

        return self._until_agreed(uri, attempt)

    def move(self, source: str, target: str) -> None:
        def attempt() -> None:
            try:
                self._plain.move(source, target)
            except StoreError as error:
                if error.cause == "missing" and self.stat(source):
                    raise _Disagreement("It exists, but is not found") from None
                raise

        self._until_agreed(source, attempt)

    def delete(self, uri: str, version: str | None = None) -> None:
        def attempt() -> None:
            self._plain.delete(uri, version)
            if self._plain.stat(uri):
                raise _Disagreement("It is still there after being deleted")

        self._until_agreed(uri, attempt)

    @property
    def _plain(self) -> Stores:
        return Stores(**vars(self))

    def _list_once(self, prefix: str) -> dict[str, Entry]:
        """A refusal, too, counts only if it is given twice."""
        with suppress(StoreError):
            return {entry.uri: entry for entry in self._plain.list(prefix)}
        return {entry.uri: entry for entry in self._plain.list(prefix)}

    def _until_agreed(self, uri: str, attempt: Callable[[], T]) -> T:
        retry = Retry(lambda waits: self.backoff(waits) if waits else 0, _ATTEMPTS)
        try:
            return retry.run(attempt, lambda error: isinstance(error, _Disagreement))
        except _Disagreement as error:
            message = f"{uris.display(uri)}: {error}, so the store's replies cannot be trusted."
            raise StoreError("unavailable", message) from None


def confirming(stores: Stores) -> Stores:
    return ConfirmingStores(**vars(stores))
