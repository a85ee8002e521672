"""The interface of a store driver, and the types that it returns."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from shardwork.connectors.errors import Cause, StoreError


class Entry(NamedTuple):
    """An object in a store."""

    uri: str
    size: int
    version: str
    """The size with the ETag, generation or mtime: it differs once the object has changed."""


class ListingPage(NamedTuple):
    """One page of a listing."""

    entries: list[Entry]
    token: Any = None
    """The continuation token, if there is a next page."""
    folders: Sequence[str] = ()
    """The prefixes that a shallow listing did not look into."""
    is_ordered: bool = True
    """Whether the listing's pages, and the entries in them, come in key order."""


class StaleDriver(StoreError):
    """A transient error after which the driver must be made anew, to get new credentials."""


class StoreDriver(Protocol):
    """The client of one kind of store. It tries once and classifies errors; `Stores` retries."""

    def page(self, prefix: str, token: Any, shallow: bool) -> ListingPage:
        """Some of the objects whose URI starts with `prefix`.

        If `shallow`, a driver may name the folders there in place of their objects.
        """

    def stat(self, uri: str) -> Entry | None:
        """The object of exactly this name, or None for a folder or nothing."""

    def read(self, uri: str, start: int, length: int | None) -> bytes:
        """Up to `length` bytes from `start` on, or all of them if `length` is None."""

    def write(self, uri: str, data: bytes) -> None:
        """Create or replace an object. A reader sees the old bytes or the new, never a mix."""

    def upload(self, path: str, uri: str) -> None:
        """As `write`, from a local file of any size."""

    def promote(self, source: str, target: str) -> None:
        """Rename or copy, as atomically as `write`. Changes nothing if `source` is gone."""

    def delete(self, uri: str, version: str | None = None) -> None:
        """Remove an object or an empty folder, if it is there. With a `version`, only that one."""


def is_transient_status(status: int) -> bool:
    return status in (408, 409, 425, 429) or status >= 500


def status_error(status: int, detail: str) -> StoreError:
    """The error that an HTTP status means."""
    cause: Cause = "denied"
    if status in (404, 410):
        cause = "missing"
    elif is_transient_status(status):
        cause = "unavailable"
    return StoreError(cause, detail)


def garbled_reply(what: str = "cut short, or not the store's") -> StoreError:
    """The error for a reply that has a good status and a wrong body. It proves nothing."""
    return StoreError("unavailable", f"The reply is {what}.")


def is_unexpected_page(name: str, content_type: str | None) -> bool:
    """Whether a reply is HTML, as from a proxy or a portal, and the object's name is not."""
    is_page = (content_type or "").startswith("text/html")
    return is_page and not name.lower().endswith((".html", ".htm"))


def check_content_encoding(uri: str, encoding: str | None) -> None:
    """Raise StoreError for an object that is gzip-encoded, unless its name says so.

    A range of such an object is a range of its gzip bytes.
    """
    if encoding == "gzip" and not uri.lower().endswith((".gz", ".gzip")):
        raise StoreError(
            "corrupt",
            "It has Content-Encoding: gzip. Store it uncompressed, or name it .gz.",
        )
