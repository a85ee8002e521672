"""One way to reach every store: picks the driver, adds secrets and waits out outages."""

import math
import os
import threading
import uuid
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from typing import BinaryIO, TypeVar

from shardwork.connectors import uris
from shardwork.connectors.errors import FatalError, StoreError, needs_extra
from shardwork.connectors.retry import Retry, backoff
from shardwork.connectors.stores import ranged
from shardwork.connectors.stores.driver import Driver, Entry, Page
from shardwork.connectors.stores.local import LocalDriver
from shardwork.connectors.tuning import Tuning

T = TypeVar("T")

_connecting = threading.Lock()


def require_driver(scheme: str) -> Callable[[], Driver]:
    """Raises SetupError where its package is not installed."""
    if scheme == "file":
        return LocalDriver
    if scheme == "s3":
        with needs_extra("s3", "Reaching s3://"):
            from shardwork.connectors.stores.s3 import S3Driver
        return S3Driver
    if scheme == "gs":
        with needs_extra("gcs", "Reaching gs://"):
            from shardwork.connectors.stores.gcs import GcsDriver
        return GcsDriver
    from shardwork.connectors.stores.fsspec import FsspecDriver

    driver = FsspecDriver(scheme)
    return lambda: driver


def connect_driver(scheme: str) -> Driver:
    return require_driver(scheme)()


@dataclass(frozen=True)
class Stores:
    """Takes and returns URIs without secrets. It can be pickled and shared between threads."""

    outage_timeout: float = 20.0
    """Seconds to go on retrying a store that fails."""
    private: tuple[str, ...] = field(default=(), repr=False)
    """The job's URLs that hold a password or a query."""
    before_change: Callable[[], None] | None = None
    """Called before each try at a change, so that it can be called off also after an outage."""
    tuning: Tuning = field(default_factory=Tuning)
    connect: Callable[[str], Driver] = connect_driver
    """Makes the driver for a URL scheme."""
    _tries: int | None = None
    _identity: str = field(default_factory=lambda: uuid.uuid4().hex, repr=False)

    def with_attempts(self, tries: int) -> "Stores":
        """The same stores, raising StoreError after this many tries instead of waiting."""
        return replace(self, _tries=tries)

    def with_credentials(self, location: str) -> "Stores":
        """The same stores, with the secrets of one more URL."""
        return replace(self, private=(location, *self.private)) if uris.secrets(location) else self

    def backoff(self, failures: int) -> float:
        return backoff(failures, self.tuning.backoff_scale)

    def retry(self) -> Retry:
        """The retries of one request to a store."""
        timeout = math.inf if self._tries else self.outage_timeout
        return Retry(self.backoff, self._tries, timeout, "store")

    def list(self, prefix: str) -> Iterator[Entry]:
        """Every object whose URI starts with `prefix`, in key order."""
        page = self.page(prefix)
        yield from page.entries
        while page.token:
            page = self.page(prefix, page.token)
            yield from page.entries

    def page(self, prefix: str, token: object = None, shallow: bool = False) -> Page:
        page = self._patiently(prefix, lambda driver, full: driver.page(full, token, shallow))
        return page._replace(entries=[one for one in page.entries if not one.uri.endswith("/")])

    def stat(self, uri: str) -> Entry | None:
        return _unless_missing(lambda: self._patiently(uri, lambda driver, full: driver.stat(full)))

    def read(self, uri: str, start: int = 0, length: int | None = None) -> bytes:
        return self._patiently(uri, lambda driver, full: driver.read(full, start, length))

    def read_if_present(self, uri: str) -> bytes | None:
        return _unless_missing(lambda: self.read(uri))

    def open(
        self, uri: str, size: int, buffer: int = ranged.RANGE_BYTES
    ) -> AbstractContextManager[BinaryIO]:
        return ranged.opened(partial(self.read, uri), size, buffer)

    def write(self, uri: str, data: bytes) -> None:
        self._change(uri, lambda driver, full: driver.write(full, data))

    def upload(self, path: os.PathLike[str], uri: str) -> None:
        self._change(uri, lambda driver, full: driver.upload(os.fspath(path), full))

    def move(self, source: str, target: str) -> None:
        """Move within one store. The target appears whole, or not at all."""
        destination = uris.with_secrets(target, self.private)
        self._change(source, lambda driver, full: driver.promote(full, destination))
        self.delete(source)

    def delete(self, uri: str) -> None:
        _unless_missing(lambda: self._change(uri, lambda driver, full: driver.delete(full)))

    def _change(self, uri: str, request: Callable[[Driver, str], None]) -> None:
        self._patiently(uri, request, self.before_change)

    def _patiently(
        self, uri: str, request: Callable[[Driver, str], T], check: Callable[[], None] | None = None
    ) -> T:
        def attempt() -> T:
            if check:
                check()
            return self._once(uri, request)

        return self.retry().run(attempt)

    def _once(self, uri: str, request: Callable[[Driver, str], T]) -> T:
        try:
            with _connecting:
                driver = _driver(self.connect, uris.scheme(uri), self._identity)
            return request(driver, uris.with_secrets(uri, self.private))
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


@lru_cache(maxsize=16)
def _driver(connect: Callable[[str], Driver], scheme: str, identity: str) -> Driver:
    """A client lasts as long as its `Stores`, so a later run in a notebook reads fresh keys."""
    return connect(scheme)
