"""How many rows a backend should be given at a time."""

from dataclasses import dataclass

_UNITS_PER_WORKER = 4


@dataclass(frozen=True)
class UnitSize:
    """The bounds of a unit, and the number of workers that share the units."""

    min_rows: int
    max_rows: int
    max_bytes: int
    workers: int = 1

    def share(self, amount: int) -> int:
        """One unit's share of an amount of work, such that each worker gets several units."""
        return amount // (_UNITS_PER_WORKER * self.workers)

    def rows(self, total: int) -> int:
        """The rows of one unit, out of `total`."""
        return min(max(self.share(total), self.min_rows), self.max_rows)
