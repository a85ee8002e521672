"""Tells an object that is at fault from a store that is failing."""

import threading
import time
from collections.abc import Callable, Sequence
from typing import Literal, TypeVar

from shardwork.connectors import uris
from shardwork.connectors.errors import FatalError, SetupError, StoreError
from shardwork.connectors.stores.client import Stores

T = TypeVar("T")

_TRIES_PER_ROUND = 3
_ROUNDS = {"unavailable": 4, "denied": 2}
_MOST_WITNESSES = 16


class OutageProbe:
    """A failure counts against an object only while some other one, a witness, can be read."""

    def __init__(self, stores: Stores, find: Callable[[], Sequence[str]]) -> None:
        self._stores = stores
        self._find = find
        self._found: Sequence[str] | None = None
        self._finding = threading.Lock()
        self._known_good: dict[str, str] = {}

    def read(self, uri: str, read: Callable[[Stores], T]) -> T:
        """Call `read`. Raises StoreError if the object is at fault, and FatalError if all are."""
        outage, rounds = self._stores.retry(), 0
        while True:
            try:
                result = read(self._stores.with_credentials(uri).with_attempts(_TRIES_PER_ROUND))
            except StoreError as error:
                if error.cause not in _ROUNDS:
                    raise
                if (others := self._probe(uri)) == "readable":
                    rounds += 1
                    if rounds >= _ROUNDS[error.cause]:
                        raise
                    time.sleep(
                        self._stores.backoff(3 * rounds) if error.cause == "unavailable" else 0
                    )
                elif error.cause == "denied" and others == "refused":
                    message = f"Access is denied, and no other input can be read either. {error}"
                    raise FatalError(message) from error
                else:
                    outage.wait(error)
            else:
                self._known_good[uris.scheme(uri)] = uri
                return result

    def _probe(self, failing: str) -> Literal["readable", "unavailable", "refused"]:
        may_pass = False
        for witness in self._candidates(failing):
            try:
                self._stores.with_credentials(witness).with_attempts(1).read(
                    uris.redact(witness), 0, 1
                )
            except StoreError as error:
                may_pass |= error.cause == "unavailable"
            except SetupError:
                continue
            else:
                self._known_good[uris.scheme(witness)] = witness
                return "readable"
        return "unavailable" if may_pass else "refused"

    def _candidates(self, failing: str) -> list[str]:
        kind = uris.scheme(failing)
        if self._known_good.get(kind, failing) != failing:
            return [self._known_good[kind]]
        with self._finding:
            if self._found is None:
                self._found = self._find()
        others = [uri for uri in dict.fromkeys(self._found) if uri != failing]
        alike = [uri for uri in others if uris.scheme(uri) == kind] or others
        return alike[:: len(alike) // _MOST_WITNESSES + 1]
