"""The lease that lets one run at a time change an output.

It needs no conditional write and compares no clocks between machines. A run stores a claim and
then lists the others: of two that overlap, at least one sees the other. A claim whose heartbeat
stands still is deleted, and its owner finds that out before its next change.
"""

import contextlib
import logging
import os
import socket
import threading
import time
import uuid
from pathlib import Path
from typing import Self

from shardwork.connectors import uris
from shardwork.connectors.errors import FatalError, StoreError
from shardwork.connectors.stores.confirming import confirming
from shardwork.jobs.output import deletion, format
from shardwork.jobs.output.format import CLAIM, HEARTBEAT, RUNS, LeaseOwner
from shardwork.jobs.output.state import OutputFolder

LOST = "Another run has taken over this output."

_log = logging.getLogger(__name__)


class Lease:
    """One run's exclusive right to change an output. Entering it waits out dead runs."""

    def __init__(self, output: OutputFolder) -> None:
        self.run_id = uuid.uuid4().hex
        self.folder = output.own(RUNS + self.run_id)
        """Where this run's workers stage their parts. A successor deletes it."""
        self.claim = f"{self.folder}/{CLAIM}"
        self._output = output
        self._stores = output.own_stores
        self._renew_seconds = output.stores.tuning.lease_renew_seconds
        self._trust_seconds = 2 * self._renew_seconds
        """How long after a renewal began its owner may still start a change."""
        self._is_held = False
        self._renewed_at = 0.0
        self._renewing = threading.Lock()
        self._failure: tuple[float, StoreError] | None = None
        self._released = threading.Event()
        self._renewer = threading.Thread(target=self._keep_renewing, daemon=True)

    def __enter__(self) -> Self:
        owner = LeaseOwner(socket.gethostname(), _machine(), os.getpid())
        self._stores.write(self.claim, format.encode_claim(owner))
        try:
            self._renewer.start()
            self._wait_for_other_runs()
            self._delete_orphaned_parts()
        except BaseException:
            self.__exit__()
            raise
        self._is_held = True
        return self

    def __exit__(self, *error: object) -> None:
        self._is_held = False
        self._released.set()
        self._renewer.join(self._renew_seconds)
        # If the store is down, the claim falls silent and the next run clears it.
        stores = self._output.stores.with_attempts(3)
        with contextlib.suppress(FatalError, StoreError):
            deletion.run_folder(stores, self.folder)
            if uris.scheme(self.folder) == "file":
                deletion.empty_folders(stores, [self._output.own(RUNS), self._output.own("")])

    def check(self) -> None:
        """Raise unless this run may change the output now."""
        if self._released.is_set():
            raise FatalError("The run has ended.")
        if not self._is_trusted():
            self._stores.retry().run(self._renew_in_time)

    def _is_trusted(self) -> bool:
        # The wall clock, since the monotonic one stands still while a laptop sleeps.
        return 0 <= time.time() - self._renewed_at < self._trust_seconds

    def _renew_in_time(self) -> None:
        with self._renewing:
            if not self._is_trusted():
                self._renew()
        if not self._is_trusted():
            raise StoreError("unavailable", "It is too slow to keep the output's lease.")

    def _renew(self) -> None:
        """One attempt, under the lock. GCS takes one write a second to a name."""
        if self._failure and time.monotonic() - self._failure[0] < self._renew_seconds / 2:
            raise self._failure[1]
        began = time.time()
        stores = self._output.stores.with_attempts(1)
        heartbeat = format.encode_heartbeat(self._is_held, uuid.uuid4().hex)
        try:
            stores.write(f"{self.folder}/{HEARTBEAT}", heartbeat)
            is_claimed = stores.stat(self.claim) or confirming(stores).stat(self.claim)
        except StoreError as error:
            self._failure = time.monotonic(), error
            raise
        if not is_claimed:
            self._renewed_at = 0.0
            raise FatalError(LOST)
        self._renewed_at = began

    def _keep_renewing(self) -> None:
        while not self._released.wait(self._renew_seconds):
            self.renew_if_due()

    def renew_if_due(self) -> None:
        # The run meets the same error in `check`, before it changes anything.
        with self._renewing, contextlib.suppress(FatalError, StoreError):
            if not 0 <= time.time() - self._renewed_at < self._renew_seconds / 2:
                self._renew()

    def _wait_for_other_runs(self) -> None:
        """Return once no other claim is left. Raises FatalError if another run is alive."""
        last_seen: dict[str, tuple[bytes | None, float]] = {}
        while others := [claim for claim in claims(self._output) if claim[0] != self.run_id]:
            for run, owner in others:
                self._watch_run(run, owner, last_seen)
            time.sleep(self._renew_seconds / 10)

    def _watch_run(
        self, run: str, owner: LeaseOwner, last_seen: dict[str, tuple[bytes | None, float]]
    ) -> None:
        """Look once at another run. `last_seen` has each one's heartbeat, and when it changed."""
        folder = self._output.own(RUNS + run)
        if is_dead(owner):
            deletion.run_folder(self._stores, folder)
            return
        heartbeat = self._output.stores.read_if_present(f"{folder}/{HEARTBEAT}")
        if run not in last_seen:
            _log.info("Watching whether the run on %s is still alive.", owner.host)
        previous, since = last_seen.setdefault(run, (heartbeat, time.monotonic()))
        if heartbeat and heartbeat != previous:
            # Of two runs that are both still waiting, the one with the lower id goes on.
            if format.decode_holds_lease(heartbeat) or run < self.run_id:
                raise FatalError(
                    f"Another run is working on this output (process {owner.pid} on "
                    f"{owner.host}). Wait for it, or stop it."
                )
            last_seen[run] = (heartbeat, time.monotonic())
        elif time.monotonic() - since > self._stores.tuning.lease_silence_seconds:
            deletion.run_folder(self._stores, folder)
            time.sleep(self._trust_seconds)

    def _delete_orphaned_parts(self) -> None:
        """Delete what workers staged after their run had ended."""
        files = [entry.uri for entry in self._stores.list(self._output.own(RUNS))]
        for folder in {uris.parent(uri) for uri in files if not uris.name(uri).startswith(".")}:
            if not self._stores.stat(f"{folder}/{CLAIM}"):
                deletion.run_folder(self._stores, folder)


def claims(output: OutputFolder) -> list[tuple[str, LeaseOwner]]:
    """The id and owner of each run that holds the output or asks for it."""
    found = []
    for entry in output.own_stores.list(output.own(RUNS)):
        if uris.name(entry.uri) != CLAIM:
            continue
        if data := output.own_stores.read_if_present(entry.uri):
            found.append((uris.name(uris.parent(entry.uri)), format.decode_claim(data)))
    return found


def is_dead(owner: LeaseOwner) -> bool:
    """Whether the owner was a process here that has ended, which saves watching its claim."""
    if owner.machine != _machine():
        return False
    try:
        os.kill(owner.pid, 0)
    except ProcessLookupError:
        return True
    except PermissionError:
        return False
    return False


def _machine() -> str:
    """A name that is equal only for processes that see the same process ids."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{socket.gethostname()} {boot} {os.stat('/proc/self/ns/pid').st_ino}"
    except OSError:
        return uuid.uuid4().hex
