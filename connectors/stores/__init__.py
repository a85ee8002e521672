"""One way to reach every store: picks the driver, adds secrets and waits out outages."""

import itertools
import logging
import math
import os
import random
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from typing import BinaryIO, TypeVar

from shardwork.connectors import uris
from shardwork.connectors.errors import FatalError, StoreError, needs_extra
from shardwork.connectors.heartbeat import beat
from shardwork.connectors.stores import ranged
from shardwork.connectors.stores.driver import Driver, Entry, Page
from shardwork.connectors.stores.local import LocalDriver

__all__ = ["Entry", "Outage", "Page", "Stores", "backoff", "require_driver"]

T = TypeVar("T")

_log = logging.getLogger(__name__)
_connecting = threading.Lock()


def backoff(tries: int) -> float:
    """Seconds to wait after this many failed tries."""
    return min(0.1 * 2.0 ** min(tries, 5), 2.0) * random.uniform(0.5, 1.0)


class Outage:
    """Paces the retries of one request, and gives up after `outage_timeout` seconds."""

    def __init__(self, outage_timeout: float) -> None:
        self._outage_timeout = outage_timeout
        self._began = time.monotonic()
        self._tries = 0

    def wait(self, error: StoreError) -> None:
        if time.monotonic() - self._began > self._outage_timeout:
            raise FatalError(
                f"The store kept failing for {self._outage_timeout:g} s. {error}"
            ) from error
        if self._tries % 30 == 3:
            _log.warning("Waiting up to %g s for the store. %s", self._outage_timeout, error)
        beat()
        time.sleep(backoff(self._tries))
        self._tries += 1


@dataclass(frozen=True)
class Stores:
    """Takes and returns URIs without secrets. It can be pickled and shared between threads."""

    outage_timeout: float = 20.0
    """Seconds to go on retrying a store that fails."""
    private: tuple[str, ...] = field(default=(), repr=False)
    """The job's URLs that hold a password or a query."""
    before_change: Callable[[], None] | None = None
    """Called before each try at a change, so that it can be called off also after an outage."""
    _tries: int | None = None
    _identity: str = field(default_factory=lambda: uuid.uuid4().hex, repr=False)

    def with_attempts(self, tries: int) -> "Stores":
        """The same stores, raising StoreError after this many tries instead of waiting."""
        return replace(self, _tries=tries)

    def with_credentials(self, location: str) -> "Stores":
        """The same stores, with the secrets of one more URL."""
        return replace(self, private=(location, *self.private)) if uris.secrets(location) else self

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
        outage, tries = Outage(math.inf if self._tries else self.outage_timeout), itertools.count(1)
        while True:
            if check:
                check()
            try:
                return self._once(uri, request)
            except StoreError as error:
                if error.cause != "unavailable" or next(tries) == self._tries:
                    raise
                outage.wait(error)

    def _once(self, uri: str, request: Callable[[Driver, str], T]) -> T:
        try:
            with _connecting:
                driver = _driver(uris.scheme(uri), self._identity)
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
def _driver(scheme: str, identity: str) -> Driver:
    """A client lasts as long as its `Stores`, so a later run in a notebook reads fresh keys."""
    return require_driver(scheme)()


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
