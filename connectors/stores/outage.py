"""Outage detection: whether one object is unreadable, or the whole store is failing."""

import threading
import time
from collections.abc import Callable, Sequence
from typing import Literal, TypeVar

from shardwork.connectors import uris
from shardwork.connectors.errors import FatalError, SetupError, StoreError
from shardwork.connectors.stores.client import Stores

T = TypeVar("T")

_ATTEMPTS_PER_ROUND = 3
# By cause, how many rounds an object may fail while others are readable. Other causes are final.
_MAX_ROUNDS = {"unavailable": 4, "denied": 2}
_MAX_PROBED_OBJECTS = 16


class OutageProbe:
    """A reader that counts a failure against an object only while another object can be read."""

    def __init__(self, stores: Stores, find_others: Callable[[], Sequence[str]]) -> None:
        """Probe the URIs from `find_others`, which is called once at most, after a failure."""
        self._stores = stores
        self._limited = stores.with_attempts(_ATTEMPTS_PER_ROUND)
        self._find_others = find_others
        self._others: Sequence[str] | None = None
        self._finding = threading.Lock()
        # By scheme, the latest URI that could be read.
        self._known_good: dict[str, str] = {}

    def read(self, uri: str, read: Callable[[Stores], T]) -> T:
        """Call `read` until it succeeds, with stores that give up after a few attempts.

        Raises StoreError if only this object fails, and FatalError if all do.
        """
        outage = self._stores.retry()
        stores = self._limited.with_credentials(uri)
        failed_rounds = 0
        while True:
            try:
                result = read(stores)
            except StoreError as error:
                if error.cause not in _MAX_ROUNDS:
                    raise
                others = self._probe_others(uri)
                if others == "readable":
                    failed_rounds += 1
                    if failed_rounds >= _MAX_ROUNDS[error.cause]:
                        raise
                    if error.cause == "unavailable":
                        time.sleep(self._stores.backoff(_ATTEMPTS_PER_ROUND * failed_rounds))
                elif error.cause == "denied" and others == "unreadable":
                    message = f"Access is denied, and no other input can be read either. {error}"
                    raise FatalError(message) from error
                else:
                    outage.wait(error)
            else:
                self._known_good[uris.scheme(uri)] = uri
                return result

    def _probe_others(self, failing_uri: str) -> Literal["readable", "unavailable", "unreadable"]:
        """Read a byte of other objects. `unavailable` if all fail, and some do so transiently."""
        any_transient = False
        for uri in self._candidates(failing_uri):
            try:
                self._stores.with_credentials(uri).with_attempts(1).read(uris.redact(uri), 0, 1)
            except StoreError as error:
                if error.cause == "unavailable":
                    any_transient = True
            except SetupError:
                continue
            else:
                self._known_good[uris.scheme(uri)] = uri
                return "readable"
        return "unavailable" if any_transient else "unreadable"

    def _candidates(self, failing_uri: str) -> list[str]:
        """The objects to probe: one known to be good, or an even sample of the same scheme."""
        scheme = uris.scheme(failing_uri)
        known_good = self._known_good.get(scheme)
        if known_good is not None and known_good != failing_uri:
            return [known_good]
        with self._finding:
            if self._others is None:
                self._others = self._find_others()
        others = [uri for uri in dict.fromkeys(self._others) if uri != failing_uri]
        candidates = [uri for uri in others if uris.scheme(uri) == scheme] or others
        step = len(candidates) // _MAX_PROBED_OBJECTS + 1
        return candidates[::step]
