"""What each kind of store must do. A driver tries once and sorts its errors; `Stores` retries."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from shardwork.connectors.errors import Cause, StoreError


class Entry(NamedTuple):
    uri: str
    size: int
    version: str
    """The size with the ETag, generation or mtime: it differs once the object has changed."""


class Page(NamedTuple):
    entries: list[Entry]
    token: Any = None
    """Asks for the next page, if there is one."""
    folders: Sequence[str] = ()
    """The prefixes that a shallow listing did not look into."""


class Driver(Protocol):
    def page(self, prefix: str, token: Any, shallow: bool) -> Page:
        """Some of the objects whose URI starts with `prefix`.

        If `shallow`, a driver may name the folders there in place of their objects.
        """

    def stat(self, uri: str) -> Entry | None:
        """The object of exactly this name, or None for a folder or nothing."""

    def read(self, uri: str, start: int, length: int | None) -> bytes: ...

    def write(self, uri: str, data: bytes) -> None:
        """Create or replace an object. A reader sees the old bytes or the new, never a mix."""

    def upload(self, path: str, uri: str) -> None:
        """As `write`, from a local file of any size."""

    def promote(self, source: str, target: str) -> None:
        """Rename or copy, as atomically as `write`. Changes nothing if `source` is gone."""

    def delete(self, uri: str) -> None:
        """Remove an object or an empty folder, if it is there."""


def status_error(status: int, detail: str) -> StoreError:
    """Sort an HTTP status."""
    cause: Cause = "denied"
    if status in (404, 410):
        cause = "missing"
    elif status in (408, 409, 425, 429) or status >= 500:
        cause = "unavailable"
    return StoreError(cause, detail)


def refuse_content_encoding(uri: str, encoding: str | None) -> None:
    """Ranges of such an object are ranges of its gzip bytes, which its name does not announce."""
    if encoding == "gzip" and not uri.lower().endswith((".gz", ".gzip")):
        raise StoreError(
            "corrupt",
            "It has Content-Encoding: gzip. Store it plain, or as .gz.",
        )
