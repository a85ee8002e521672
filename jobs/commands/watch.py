"""Follows a running job from the files that it writes."""

import re
import time
from collections.abc import Callable, Iterator
from datetime import UTC, datetime

import pyarrow.compute as pc

from shardwork.connectors.errors import StoreError
from shardwork.connectors.threads import thread_map
from shardwork.jobs.output import format
from shardwork.jobs.output.state import OutputFolder, OutputState
from shardwork.jobs.summary import Summary

_RECENT_PARTS = 32
_POLL_SECONDS = 2


def recent_rate(output: OutputFolder, state: OutputState) -> float | None:
    """Rows a second, in the last parts of the latest run. None until that has written a row."""
    names = (file.uri for file in output.stores.list(output.own(format.HISTORY)))
    starts = [
        match[0] for name in names if (match := re.search(r"\d{8}T\d{6}Z(?=-\w+\.json$)", name))
    ]
    if not starts:
        return None
    began = datetime.fromisoformat(max(starts))

    def commits(unit: str) -> list[tuple[datetime, int]]:
        try:
            times = output.read_part(unit, ["processed_at"])["processed_at"]
        except StoreError:
            return []
        return [(one["values"], one["counts"]) for one in pc.value_counts(times).to_pylist()]

    units = sorted(state.parts)[-_RECENT_PARTS:]
    recent = sorted(one for some in thread_map(commits, units) for one in some if one[0] > began)
    if len(recent) >= _RECENT_PARTS:
        # The run's start, with the loading of its model, is long past.
        began = recent.pop(0)[0]
    if not recent:
        return None
    seconds = (max(datetime.now(UTC), recent[-1][0]) - began).total_seconds()
    return sum(rows for _, rows in recent) / max(seconds, 0.001)


def while_running(status: Callable[[], Summary]) -> Iterator[Summary]:
    """An output's status every few seconds. The last is the first in which no run holds it."""
    while True:
        began = time.monotonic()
        yield (summary := status())
        if not summary.running:
            return
        # A large output takes long to list, and is polled less often.
        time.sleep(max(_POLL_SECONDS, 4 * (time.monotonic() - began)))
