"""From a sample's timings and failures to ranges for the whole job."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from pydantic import BaseModel

from shardwork.connectors.ratelimit.coordinator import MAX_WORKER_CONCURRENCY, Usage
from shardwork.jobs.executors.sizing import Pool
from shardwork.jobs.messages import UnitResult

# What a machine's speed drifts by, whatever the sample's size.
_DRIFT = 0.15
_Z = 1.96
_AS_MET = "the endpoint, as the sample met it"


class Range(BaseModel):
    low: float
    expected: float
    high: float

    @classmethod
    def around(cls, value: float, sampled: int, fixed: float = 0) -> "Range":
        """`value` comes from so many rows, and `fixed` does not."""
        doubt = 1 + _DRIFT + 1 / math.sqrt(max(sampled, 1))
        low, high = fixed / (1 + _DRIFT) + value / doubt, fixed * (1 + _DRIFT) + value * doubt
        return cls(low=low, expected=fixed + value, high=high)

    def scaled(self, factor: float, more: "Range | None" = None) -> "Range":
        added = vars(more) if more else dict.fromkeys(vars(self), 0)
        return Range(**{name: value * factor + added[name] for name, value in vars(self).items()})


class Pace(NamedTuple):
    rows_a_second: float
    limit: str
    is_floor: bool = False
    """Whether a run may well find a much higher one."""


def failures(seen: int, sampled: int, rows: int) -> Range:
    """Wilson's 95% interval, for the rows that were not tried."""
    share, rest, pull = seen / sampled, max(rows - sampled, 0), _Z**2 / sampled
    middle = (share + pull / 2) / (1 + pull)
    margin = _Z * math.sqrt((share * (1 - share) + pull / 4) / sampled) / (1 + pull)
    low, expected, high = (
        seen + round(rest * one) for one in (middle - margin, share, middle + margin)
    )
    return Range(low=low, expected=expected, high=high)


def local_pace(receipts: Sequence[UnitResult], pool: Pool) -> Pace:
    rows = sum(receipt.processed.rows for receipt in receipts)
    at_worker = sum(one.timing.busy for one in receipts) / pool.present
    encoding = sum(one.encoding for one in receipts) / max(pool.spare_cpus, pool.present)
    limit = "the model" if at_worker >= encoding else "reading and decoding"
    return Pace(rows / max(at_worker, encoding, 1e-9), limit)


def endpoint_pace(
    receipts: Sequence[UnitResult], usage: Usage, ceilings: tuple[float, float, bool], pool: Pool
) -> Pace:
    rate, slots, search = ceilings
    rows, answered = (
        sum(r.processed.rows for r in receipts),
        max(usage.requests - usage.throttled, 1),
    )
    calls = [
        (rate, "backend.rate"),
        (
            min(slots, MAX_WORKER_CONCURRENCY * pool.present) / max(usage.latency, 1e-6),
            "the calls in flight",
        ),
    ]
    # With no ceiling to go by, or below the one given, only what was seen can be promised.
    if search or usage.throttled:
        seconds = max(sum(receipt.timing.answering for receipt in receipts), 1e-6)
        calls.append((answered / seconds, _AS_MET))
    most, limit = min(calls)
    return Pace(most * rows / answered, limit, is_floor=limit == _AS_MET)
