"""How many rows a backend should be given at a time."""

import math
from dataclasses import dataclass, replace

_UNITS_PER_WORKER = 4
_UNIT_SECONDS = 10
_DECODING_TRIAL_ROWS = 4
_MAX_GROWN_BYTES = 32 << 20


@dataclass(frozen=True)
class UnitSize:
    """The bounds of a unit, and the number of workers that share the units."""

    min_rows: int
    max_rows: int
    max_bytes: int
    workers: int = 1
    row_limit: int | None = None
    """If set, `max_rows` is only a guess, and the measured cost of a row may raise it to this."""
    max_decoded_bytes: int | None = None
    """If set with `row_limit`, `max_bytes` is a guess too, and a unit's media decodes to this."""

    def share(self, amount: int) -> int:
        """One unit's share of an amount of work, such that each worker gets several units."""
        return amount // (_UNITS_PER_WORKER * self.workers)

    def rows(self, total: int) -> int:
        """The rows of one unit, out of `total`."""
        return min(max(self.share(total), self.min_rows), self.max_rows)

    def for_corpus(self, total: int) -> "UnitSize":
        """The size for a corpus of so many rows. A small one is shared evenly by all workers."""
        rounds = max(total // (self.workers * self.min_rows), 1)
        if self.min_rows == self.max_rows or rounds >= _UNITS_PER_WORKER:
            return self
        rows = math.ceil(total / (self.workers * rounds))
        if rows * (self.workers - 1) >= total:
            rows = max(total // self.workers, 1)
        return replace(self, min_rows=min(rows, self.max_rows - 1))

    def fitted(self, seconds_per_row: float) -> "UnitSize":
        """The size whose units take some seconds each, at this cost. More rows get more bytes."""
        assert self.row_limit
        rows = round(_UNIT_SECONDS / max(seconds_per_row, 1e-9))
        rows = min(max(rows, self.min_rows), self.row_limit)
        grown_bytes = min(self.max_bytes * rows // self.max_rows, _MAX_GROWN_BYTES)
        return replace(self, max_rows=rows, max_bytes=max(self.max_bytes, grown_bytes))

    def for_trial(self) -> "UnitSize":
        """The size of the first units that are measured. A row may be hours of audio."""
        rows = min(self.min_rows, _DECODING_TRIAL_ROWS) if self.max_decoded_bytes else self.min_rows
        return replace(self, min_rows=rows, max_rows=rows)

    def fitted_to_media(self, rows: int, file_bytes: int, decoded_bytes: int) -> "UnitSize":
        """The size whose media fits a shard, given a sample. `file_bytes` is 0 for a manifest."""
        if not (self.max_decoded_bytes and decoded_bytes):
            return self
        scale = self.max_decoded_bytes / decoded_bytes
        fitting_rows = max(int(scale * rows), 1)
        size = replace(self, min_rows=min(self.min_rows, max(fitting_rows // 2, 1)))
        if file_bytes:
            # A file's size tells its duration, so long and short ones may follow the sample.
            return replace(size, max_bytes=max(int(scale * file_bytes), 1))
        return replace(size, max_rows=min(self.max_rows, fitting_rows))
