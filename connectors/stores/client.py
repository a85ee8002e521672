"""The client for all stores. It picks the driver, adds credentials and retries."""

import math
import os
import threading
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from typing import BinaryIO, TypeVar

from shardwork.connectors import uris
from shardwork.connectors.errors import FatalError, StoreError, needs_extra
from shardwork.connectors.retry import Retry, backoff
from shardwork.connectors.stores.access import DEFAULT_ACCESS, Access, access_to
from shardwork.connectors.stores.driver import Entry, ListingPage, StaleDriver, StoreDriver
from shardwork.connectors.stores.local import LocalDriver
from shardwork.connectors.stores.ranged import open_ranged
from shardwork.connectors.tuning import Tuning

T = TypeVar("T")

_finding_connection = threading.Lock()


def require_driver(scheme: str, access: Access = DEFAULT_ACCESS) -> Callable[[], StoreDriver]:
    """The factory of a scheme's driver. Raises SetupError if its package is not installed."""
    if scheme == "file":
        return LocalDriver
    if scheme == "s3":
        with needs_extra("s3", "Reaching s3://"):
            from shardwork.connectors.stores.s3 import S3Driver
        return partial(S3Driver, access)
    if scheme == "gs":
        with needs_extra("gcs", "Reaching gs://"):
            from shardwork.connectors.stores.gcs import GcsDriver
        return partial(GcsDriver, access)
    from shardwork.connectors.stores.fsspec import FsspecDriver

    driver = FsspecDriver(scheme, access)
    return lambda: driver


def connect_driver(scheme: str, access: Access = DEFAULT_ACCESS) -> StoreDriver:
    """Create the driver for a URL scheme."""
    return require_driver(scheme, access)()


@dataclass(frozen=True)
class Stores:
    """A client for every store that a job uses.

    It takes and returns URIs without secrets. It can be pickled and shared between threads.
    """

    outage_timeout: float = 20.0
    """Seconds to keep retrying a store that fails."""
    private: tuple[str, ...] = field(default=(), repr=False)
    """The job's URLs that hold a password or a query."""
    before_change: Callable[[], None] | None = None
    """Called before each attempt at a change, so that it can abort one even after an outage."""
    tuning: Tuning = field(default_factory=Tuning)
    connect: Callable[..., StoreDriver] = connect_driver
    """Makes the driver for a URL scheme. It also gets the `Access`, unless that is the default."""
    storage: Mapping[str, Access] = field(default_factory=dict, hash=False)
    """How to reach the objects below each URL prefix."""
    _max_attempts: int | None = None
    _identity: str = field(default_factory=lambda: uuid.uuid4().hex, repr=False)

    def with_attempts(self, attempts: int) -> "Stores":
        """The same stores, raising StoreError after this many attempts instead of waiting."""
        return replace(self, _max_attempts=attempts)

    def with_credentials(self, location: str) -> "Stores":
        """The same stores, with the secrets of one more URL."""
        return replace(self, private=(location, *self.private)) if uris.secrets(location) else self

    def backoff(self, failures: int) -> float:
        """Seconds to wait after so many earlier failures."""
        return backoff(failures, self.tuning.backoff_scale)

    def retry(self) -> Retry:
        """The retries of one request to a store."""
        timeout = math.inf if self._max_attempts else self.outage_timeout
        return Retry(self.backoff, self._max_attempts, timeout, "store")

    def list(self, prefix: str) -> Iterator[Entry]:
        """Every object whose URI starts with `prefix`, in key order."""
        first = self.page(prefix)
        entries = self._entries_from(prefix, first)
        yield from entries if first.is_ordered else sorted(entries)

    def has_any(self, prefix: str) -> bool:
        """Whether the URI of any object starts with `prefix`."""
        return next(self._entries_from(prefix, self.page(prefix)), None) is not None

    def _entries_from(self, prefix: str, page: ListingPage) -> Iterator[Entry]:
        yield from page.entries
        while page.token:
            page = self.page(prefix, page.token)
            yield from page.entries

    def page(self, prefix: str, token: object = None, shallow: bool = False) -> ListingPage:
        """One page of a listing, without folder markers. See `StoreDriver.page`."""
        page = self._with_retries(prefix, lambda driver, full: driver.page(full, token, shallow))
        files = [entry for entry in page.entries if not entry.uri.endswith("/")]
        return page._replace(entries=files)

    def stat(self, uri: str) -> Entry | None:
        """The object of exactly this name, or None for a folder or nothing."""
        return _unless_missing(
            lambda: self._with_retries(uri, lambda driver, full: driver.stat(full))
        )

    def read(self, uri: str, start: int = 0, length: int | None = None) -> bytes:
        return self._with_retries(uri, lambda driver, full: driver.read(full, start, length))

    def read_if_present(self, uri: str) -> bytes | None:
        return _unless_missing(lambda: self.read(uri))

    def open(
        self, uri: str, size: int, buffer: int | None = None
    ) -> AbstractContextManager[BinaryIO]:
        """Open an object as a seekable file that fetches `buffer` bytes at a time."""
        if buffer is None:
            buffer = self.tuning.range_bytes
        return open_ranged(partial(self.read, uri), size, buffer)

    def write(self, uri: str, data: bytes) -> None:
        """Create or replace an object atomically."""
        self._change(uri, lambda driver, full: driver.write(full, data))

    def upload(self, path: os.PathLike[str], uri: str) -> None:
        """As `write`, from a local file of any size."""
        self._change(uri, lambda driver, full: driver.upload(os.fspath(path), full))

    def move(self, source: str, target: str) -> None:
        """Move within one store. The target appears whole, or not at all."""
        destination = uris.with_secrets(target, self.private)
        # The copy is a write to the target, so it takes the target's role and key.
        as_target = replace(self, storage={"": access_to(target, self.storage)})
        as_target._change(source, lambda driver, full: driver.promote(full, destination))
        self.delete(source)

    def delete(self, uri: str, version: str | None = None) -> None:
        """Remove an object or an empty folder, if it is there. With a `version`, only that one."""
        _unless_missing(
            lambda: self._change(uri, lambda driver, full: driver.delete(full, version))
        )

    def _change(self, uri: str, request: Callable[[StoreDriver, str], None]) -> None:
        self._with_retries(uri, request, self.before_change)

    def _with_retries(
        self,
        uri: str,
        request: Callable[[StoreDriver, str], T],
        check: Callable[[], None] | None = None,
    ) -> T:
        def attempt() -> T:
            if check:
                check()
            return self._request(uri, request)

        return self.retry().run(attempt)

    def _request(self, uri: str, request: Callable[[StoreDriver, str], T]) -> T:
        """Call `request` with the driver and the URI with its secrets. Errors name the URI."""
        access = access_to(uri, self.storage) if self.storage else DEFAULT_ACCESS
        with _finding_connection:
            connection = _connection(self.connect, uris.scheme(uri), access, self._identity)
        try:
            return connection.send(request, uris.with_secrets(uri, self.private))
        except StoreError as error:
            raise StoreError(
                error.cause, f"{uris.display(uri)}: {uris.redact(str(error))}"
            ) from None
        except FatalError as error:
            raise FatalError(f"{uris.display(uri)}: {uris.redact(str(error))}") from None


def _unless_missing(request: Callable[[], T]) -> T | None:
    try:
        return request()
    except StoreError as error:
        if error.cause != "missing":
            raise
        return None


class _Connection:
    """A driver that is made on first use. That may wait for a server, and holds up no other."""

    def __init__(self, connect: Callable[[], StoreDriver]) -> None:
        self._connect = connect
        self._driver: StoreDriver | None = None
        self._failure: Exception | None = None
        self._lock = threading.Lock()

    def send(self, request: Callable[[StoreDriver, str], T], uri: str) -> T:
        driver = self._driver or self._make_driver()
        try:
            return request(driver, uri)
        except StaleDriver:
            if self._driver is driver:
                self._driver = None
            raise

    def _make_driver(self) -> StoreDriver:
        """The threads that wait for one attempt share its result, be it a failure."""
        earlier_failure = self._failure
        with self._lock:
            if driver := self._driver:
                return driver
            if self._failure and self._failure is not earlier_failure:
                raise self._failure
            try:
                driver = self._driver = self._connect()
            except (StoreError, FatalError) as error:
                self._failure = error
                raise
            return driver


@lru_cache(maxsize=64)
def _connection(
    connect: Callable[..., StoreDriver], scheme: str, access: Access, identity: str
) -> _Connection:
    """The connection of one `Stores` and its copies. A later run gets new credentials."""
    given = () if access == DEFAULT_ACCESS else (access,)
    return _Connection(partial(connect, scheme, *given))
