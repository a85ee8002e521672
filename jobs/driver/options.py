"""What a command asks of a run, beside its job."""

from collections.abc import Sequence
from dataclasses import dataclass

from shardwork.jobs.output.state import OutputState


@dataclass(frozen=True)
class RunOptions:
    """The flags of `run` and `retry`."""

    limit: int | None = None
    overwrite: bool = False
    allow_change: bool = False
    retry: bool = False
    causes: Sequence[str] = ()

    def rows_allowed(self, state: OutputState) -> int | None:
        """How many more rows `--limit` allows."""
        return None if self.limit is None else max(self.limit - state.counts.rows, 0)
