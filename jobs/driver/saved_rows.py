"""Commits the paid rows that workers save before their units end, so a crash loses few."""

import threading
from collections.abc import Callable, Container
from contextlib import suppress
from typing import Self

from shardwork.connectors import uris
from shardwork.connectors.parts import read_part
from shardwork.jobs.errors import EXPECTED
from shardwork.jobs.messages import RunContext
from shardwork.jobs.output import format
from shardwork.jobs.output.counts import COUNTED_COLUMNS, RowCounts
from shardwork.jobs.output.writer import Writer

_POLL_SECONDS = 1


class SavedRows:
    """A thread that looks in the run's folder, which works alike on every executor."""

    def __init__(
        self,
        context: RunContext,
        writer: Writer,
        open_units: Container[str],
        committed: Callable[[str, int], None],
    ) -> None:
        """`committed` is told a unit, and how many of its rows have an outcome by now."""
        self.lock = threading.Lock()
        """Hold it to take a unit out of `open_units`. Its part is then left alone."""
        self._context = context
        self._writer = writer
        self._open_units = open_units
        self._committed = committed
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._poll, daemon=True)

    def __enter__(self) -> Self:
        if self._context.quota.is_metered:
            self._thread.start()
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self._ended.set()
        if self._thread.is_alive():
            self._thread.join(_POLL_SECONDS if isinstance(error, KeyboardInterrupt) else None)

    def _poll(self) -> None:
        has_ended = False
        while not has_ended:
            has_ended = self._ended.wait(_POLL_SECONDS)
            # The unit's own commit meets the same error.
            with suppress(*EXPECTED):
                self._commit_newest()

    def _commit_newest(self) -> None:
        stores = self._context.output.stores.with_attempts(3)
        files = [entry.uri for entry in stores.list(f"{self._context.staging}/{format.SAVED}")]
        saved = {uri: format.SavedPart.named(uris.name(uri)) for uri in files}
        newest = {part.unit: uri for uri, part in sorted(saved.items(), key=lambda one: one[1])}
        for unit, uri in newest.items():
            if unit not in self._open_units:
                continue
            counts = RowCounts.of(read_part(stores, uri, COUNTED_COLUMNS))
            with self.lock:
                old = self._writer.state.parts.get(unit, RowCounts())
                adds = counts.rows - counts.failed >= old.rows - old.failed
                if unit in self._open_units and adds:
                    self._writer.commit(unit, uri, counts, is_complete=saved[uri].is_complete)
                    files.remove(uri)
                    self._committed(unit, saved[uri].rows)
        self._writer.discard_spilled(files)
