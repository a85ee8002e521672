"""Outage detection: whether one object is unreadable, or the whole store is failing."""

import threading
import time
from collections.abc import Callable, Sequence
from itertools import count
from typing import TypeVar

from shardwork.connectors import uris
from shardwork.connectors.blame import Control, Evidence, judge, needs_control, no_success_message
from shardwork.connectors.errors import FatalError, SetupError, StoreError
from shardwork.connectors.retry import Retry
from shardwork.connectors.stores.client import Stores

T = TypeVar("T")

_ATTEMPTS_PER_ROUND = 5
_MAX_CONTROLS = 16
_MAX_FOLDERS_KNOWN = 64


class OutageProbe:
    """A reader that gathers the evidence for `connectors/blame.py`. Its controls are objects."""

    def __init__(
        self,
        stores: Stores,
        find_others: Callable[[], Sequence[str]],
        *,
        are_listed: bool = True,
        has_success: Callable[[], bool] = lambda: False,
        fail_fast: bool = True,
        known_good: dict[str, str] | None = None,
    ) -> None:
        """Take controls from `find_others`, which is called once at most, after a failure.

        Objects that `are_listed` are known to have existed. `known_good` has the latest object that
        was read in each folder, and may be shared with later probes.
        """
        self._stores = stores
        self._limited = stores.with_attempts(_ATTEMPTS_PER_ROUND)
        self._find_others = find_others
        self._are_listed = are_listed
        self._has_success = has_success
        self._fail_fast = fail_fast
        self._known_good = {} if known_good is None else known_good
        self._others: Sequence[str] | None = None
        self._failing: set[str] = set()
        self._probing = threading.Lock()
        self._events = count()
        self._latest: dict[str, tuple[int, Control]] = {}
        """By scheme or folder: when the latest controls began, and how they did."""
        self._waiting_since: float | None = None

    def read(self, uri: str, read: Callable[[Stores], T]) -> T:
        """Call `read` until it succeeds, with stores that give up after a few attempts.

        Raises StoreError if the object is at fault, and FatalError if that cannot be shown.
        """
        stores = self._limited.with_credentials(uri)
        outage = None
        repeats = 0
        while True:
            try:
                result = read(stores)
            except StoreError as error:
                if not needs_control(error.cause):
                    raise
                self._failing.add(uri)
                is_transient = error.cause == "unavailable"
                repeats += _ATTEMPTS_PER_ROUND if is_transient else 1
                evidence = self._evidence(uri, error, repeats)
                match judge(evidence):
                    case "blame":
                        raise
                    case "retry" if is_transient:
                        time.sleep(self._stores.backoff(repeats))
                    case "wait":
                        repeats = 0
                        outage = outage or Retry(self._stores.backoff, subject="store")
                        outage.timeout = self._max_wait(evidence.control, error)
                        outage.sleep(error)
                    case "stop":
                        raise FatalError(self._why_stopped(evidence, error)) from error
            else:
                self._note_success(uri)
                return result

    def _evidence(self, uri: str, error: StoreError, repeats: int) -> Evidence:
        control = self._try_controls(uri)
        if control == "passed":
            return Evidence(error.cause, repeats, control, True, self._fail_fast)
        # Another thread's success may clear it at any moment.
        if (since := self._waiting_since) is None:
            since = self._waiting_since = time.monotonic()
        has_success = bool(self._known_good) or self._has_success()
        if error.cause == "denied" and not self._known_good:
            # A permission that this run has never had is not waited for, nor held against a row.
            return Evidence(error.cause, repeats, "failed", has_success, True, is_overdue=True)
        has_success = has_success or self._are_listed
        is_overdue = time.monotonic() - since > self._max_wait(control, error)
        return Evidence(error.cause, repeats, control, has_success, self._fail_fast, is_overdue)

    def _note_success(self, uri: str) -> None:
        self._waiting_since = None
        self._failing.discard(uri)
        known_good, folder = self._known_good, uris.parent(uri)
        if len(known_good) >= _MAX_FOLDERS_KNOWN and folder not in known_good:
            known_good.clear()
        known_good[folder] = uri

    def _try_controls(self, failing_uri: str) -> Control:
        """Read a byte of other objects, unless another thread has done so since this failure.

        A folder that has been read from may be a mount of its own, so its objects are the controls.
        """
        failed_at = next(self._events)
        folder = uris.parent(failing_uri)
        is_known = self._known_good.get(folder, failing_uri) != failing_uri
        place = folder + "/" if is_known else uris.scheme(failing_uri) + "://"
        with self._probing:
            began, control = self._latest.get(place, (-1, "none"))
            if began < failed_at:
                began = next(self._events)
                control = self._read_any(place, failing_uri)
                self._latest[place] = began, control
            return control

    def _read_any(self, place: str, failing_uri: str) -> Control:
        def is_candidate(uri: str) -> bool:
            return uri != failing_uri and uri.startswith(place)

        known_good = list(filter(is_candidate, list(self._known_good.values())))[-2:]
        if any(map(self._is_readable, known_good)):
            return "passed"
        if self._others is None:
            self._others = list(dict.fromkeys(self._find_others()))
        others = list(filter(is_candidate, self._others))
        if not (others or known_good):
            others = [uri for uri in self._others if uri != failing_uri]
        # One that is failing is being tried anyway.
        untried = [uri for uri in others if uri not in self._failing]
        if any(map(self._is_readable, untried[:: -(len(untried) // _MAX_CONTROLS + 1)])):
            return "passed"
        return "failed" if known_good or (others and self._are_listed) else "none"

    def _is_readable(self, uri: str) -> bool:
        try:
            self._stores.with_credentials(uri).with_attempts(1).read(uris.redact(uri), 0, 1)
        except (StoreError, SetupError):
            return False
        self._note_success(uri)
        return True

    def _why_stopped(self, evidence: Evidence, error: StoreError) -> str:
        if error.cause == "denied":
            return f"Access is denied, and no other input can be read either. {error}"
        if not evidence.is_overdue:
            return no_success_message(error)
        seconds = self._max_wait(evidence.control, error)
        return f"The store kept failing for {seconds:g} s, with no other input to read. {error}"

    def _max_wait(self, control: Control, error: StoreError) -> float:
        """A file that is gone for good looks the same as an outage, if it is the only one."""
        if control == "none" and error.cause != "unavailable":
            return min(self._stores.outage_timeout, self._stores.tuning.recovery_seconds)
        return self._stores.outage_timeout
