"""The lease that lets one run at a time change an output.

It needs no conditional write and compares no clocks between machines. A run stores a claim and
then lists the others: of two that overlap, at least one sees the other. A claim whose heartbeat
stands still is deleted, and its owner finds that out before its next change.
"""

import contextlib
import json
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
from shardwork.connectors.stores.client import Stores
from shardwork.jobs.output.state import RUNS, Output

LOST = "Another run has taken over this output."

_log = logging.getLogger(__name__)


class Lease:
    def __init__(self, output: Output) -> None:
        self._output = output
        self._stores = output.stores
        self._tuning = output.stores.tuning
        self._trust_seconds = 2 * self._tuning.lease_renew_seconds
        """How long after a renewal began its owner may still start a change."""
        self._run = uuid.uuid4().hex
        self.folder = output.own(RUNS + self._run)
        """Where this run's workers stage their parts. A successor deletes it."""
        self.claim = f"{self.folder}/claim"
        self._role = "asking"
        self._renewed = 0.0
        self._released = threading.Event()
        self._renewer = threading.Thread(target=self._keep_renewing, daemon=True)

    def __enter__(self) -> Self:
        owner = {"host": socket.gethostname(), "machine": _machine(), "pid": os.getpid()}
        self._stores.write(self.claim, json.dumps(owner).encode())
        try:
            self._renewer.start()
            self._outlast_others()
        except BaseException:
            self.__exit__()
            raise
        self._role = "holding"
        return self

    def __exit__(self, *error: object) -> None:
        self._role = "leaving"
        self._released.set()
        self._renewer.join(self._tuning.lease_renew_seconds)
        # If the store is down, the claim falls silent and the next run clears it.
        hasty = self._stores.with_attempts(3)
        with contextlib.suppress(FatalError, StoreError):
            clear_folder(hasty, self.folder)
            if uris.scheme(self.folder) == "file":
                for folder in (self._output.own(RUNS), self._output.own("")):
                    hasty.delete(folder)

    def check(self) -> None:
        """Raise unless this run may change the output now."""
        if self._role == "leaving":
            raise FatalError("The run has ended.")
        if not self._is_trusted():
            self._stores.retry().run(self._renew_in_time)

    def _is_trusted(self) -> bool:
        # The wall clock, since the monotonic one stands still while a laptop sleeps.
        return 0 <= time.time() - self._renewed < self._trust_seconds

    def _renew_in_time(self) -> None:
        if not self._is_trusted():
            self._renew()
        if not self._is_trusted():
            raise StoreError("unavailable", "It is too slow to keep the output's lease.")

    def _renew(self) -> None:
        began = time.time()
        self._stores.write(f"{self.folder}/beat", f"{self._role} {uuid.uuid4().hex}".encode())
        if not self._stores.stat(self.claim):
            self._renewed = 0.0
            raise FatalError(LOST)
        self._renewed = began

    def _keep_renewing(self) -> None:
        while not self._released.wait(self._tuning.lease_renew_seconds):
            # The run meets the same error in `check`, before it changes anything.
            with contextlib.suppress(FatalError, StoreError):
                self._renew()

    def _outlast_others(self) -> None:
        watched: dict[str, tuple[bytes | None, float]] = {}
        while others := {run: owner for run, owner in claims(self._output) if run != self._run}:
            for run, owner in others.items():
                folder = self._output.own(RUNS + run)
                if is_dead(owner):
                    clear_folder(self._stores, folder)
                    continue
                beat = self._stores.read_if_present(f"{folder}/beat")
                if run not in watched:
                    _log.info("Watching whether the run on %s is still alive.", owner["host"])
                before, since = watched.setdefault(run, (beat, time.monotonic()))
                if beat and beat != before:
                    # Of two runs that are both still asking, the one with the lower id goes on.
                    if beat.startswith(b"holding") or run < self._run:
                        raise FatalError(
                            f"Another run is working on this output (process {owner['pid']} on "
                            f"{owner['host']}). Wait for it, or stop it."
                        )
                    watched[run] = (beat, time.monotonic())
                elif time.monotonic() - since > self._tuning.lease_silence_seconds:
                    clear_folder(self._stores, folder)
                    time.sleep(self._trust_seconds)
            time.sleep(self._tuning.lease_renew_seconds / 10)
        self._sweep()

    def _sweep(self) -> None:
        """Delete what workers staged after their run had ended."""
        files = [entry.uri for entry in self._stores.list(self._output.own(RUNS))]
        for folder in {uris.parent(uri) for uri in files if not uris.name(uri).startswith(".")}:
            if not self._stores.stat(f"{folder}/claim"):
                clear_folder(self._stores, folder)


def claims(output: Output) -> list[tuple[str, dict[str, str]]]:
    """The id and owner of each run that holds the output or asks for it."""
    listed = [e.uri for e in output.stores.list(output.own(RUNS)) if e.uri.endswith("/claim")]
    found = ((uris.name(uris.parent(uri)), output.stores.read_if_present(uri)) for uri in listed)
    return [(run, json.loads(data)) for run, data in found if data]


def is_dead(owner: dict[str, str]) -> bool:
    """Whether the owner was a process here that has ended, which saves watching its claim."""
    if owner["machine"] != _machine():
        return False
    try:
        os.kill(int(owner["pid"]), 0)
    except ProcessLookupError:
        return True
    except PermissionError:
        return False
    return False


def _machine() -> str:
    """Equal only for processes that see the same process ids."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{socket.gethostname()} {boot} {os.stat('/proc/self/ns/pid').st_ino}"
    except OSError:
        return uuid.uuid4().hex


def clear_folder(stores: Stores, folder: str) -> None:
    stores.delete(f"{folder}/claim")
    for entry in list(stores.list(folder + "/")):
        stores.delete(entry.uri)
    stores.delete(folder)
