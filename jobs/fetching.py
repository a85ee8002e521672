"""Fetches media, and tells an object that is at fault from a store that is failing."""

import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

from shardwork.connectors import uris
from shardwork.connectors.errors import FatalError, RowError, SetupError, StoreError
from shardwork.connectors.media import Stored
from shardwork.connectors.stores import Outage, Stores, backoff

TRIES = 10

_AHEAD_BYTES = 16 << 20
_MOST_WITNESSES = 16


class Fetcher:
    """A failure counts against a row only while some other object, a witness, can be read."""

    def __init__(self, stores: Stores, find_witnesses: Callable[[], Sequence[str]]) -> None:
        self._stores = stores
        self._find_witnesses = find_witnesses
        self._witnesses: Sequence[str] | None = None
        self._finding = threading.Lock()
        self._known_good: dict[str, str] = {}

    def fetch(self, uri: str) -> Stored | RowError:
        # A manifest's URL may be signed.
        stores = replace(self._stores, private=(uri, *self._stores.private))
        outage, strikes = Outage(stores.patience), 0
        while True:
            try:
                data = stores.read_once(uris.public(uri), _AHEAD_BYTES + 1)
            except SetupError as error:
                return RowError("invalid_record", str(error))
            except StoreError as error:
                if error.cause in ("missing", "archived"):
                    return error
                if (verdict := self._probe(uri)) == "readable":
                    strikes += 1
                    if strikes >= (2 if error.cause == "denied" else TRIES):
                        return error
                    time.sleep(backoff(strikes))
                elif error.cause == "denied" and verdict != "unavailable":
                    raise _nothing_readable(error) from error
                else:
                    outage.wait(error)
            else:
                self._known_good[uris.scheme(uri)] = uri
                return Stored(stores, uris.public(uri), data if len(data) <= _AHEAD_BYTES else None)

    def refuse_if_all_denied(self, uri: str, error: StoreError) -> None:
        if self._probe(uri) != "readable":
            raise _nothing_readable(error) from error

    def _probe(self, failing: str) -> str:
        """`readable` if any witness is, else `unavailable` if any may yet be, else `refused`."""
        verdict = "refused"
        for witness in self._candidates(failing):
            stores = replace(self._stores, private=(witness, *self._stores.private))
            try:
                stores.read_once(uris.public(witness), 1)
            except StoreError as error:
                verdict = "unavailable" if error.cause == "unavailable" else verdict
            except SetupError:
                continue
            else:
                self._known_good[uris.scheme(witness)] = witness
                return "readable"
        return verdict

    def _candidates(self, failing: str) -> list[str]:
        kind = uris.scheme(failing)
        if self._known_good.get(kind, failing) != failing:
            return [self._known_good[kind]]
        with self._finding:
            if self._witnesses is None:
                self._witnesses = self._find_witnesses()
        others = [uri for uri in dict.fromkeys(self._witnesses) if uri != failing]
        alike = [uri for uri in others if uris.scheme(uri) == kind] or others
        return alike[:: len(alike) // _MOST_WITNESSES + 1]


def _nothing_readable(error: StoreError) -> FatalError:
    return FatalError(f"Access is denied, and no other input can be read either. {error}")
