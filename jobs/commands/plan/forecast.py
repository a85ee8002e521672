"""Extrapolates a sample's timings and failures to ranges for the whole job."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple, Self

from pydantic import BaseModel

from shardwork.connectors.endpoints.calls import MAX_WORKER_CONCURRENCY
from shardwork.connectors.ratelimit.coordinator import Quota, Usage
from shardwork.jobs.executors.sizing import Pool
from shardwork.jobs.messages import UnitResult

# What a machine's speed drifts by, whatever the sample's size.
_DRIFT = 0.15
_Z = 1.96
_MEASURED = "measured endpoint throughput"


class Range(BaseModel):
    """An estimate with its uncertainty."""

    low: float
    expected: float
    high: float

    @classmethod
    def around(cls, value: float, sampled: int, fixed: float = 0) -> Self:
        """The range of `value + fixed`, where only `value` was extrapolated from so many rows."""
        factor = 1 + _DRIFT + 1 / math.sqrt(max(sampled, 1))
        low = fixed / (1 + _DRIFT) + value / factor
        high = fixed * (1 + _DRIFT) + value * factor
        return cls(low=low, expected=fixed + value, high=high)

    def times(self, factor: float) -> "Range":
        return Range(
            low=self.low * factor, expected=self.expected * factor, high=self.high * factor
        )

    def plus(self, other: "Range") -> "Range":
        return Range(
            low=self.low + other.low,
            expected=self.expected + other.expected,
            high=self.high + other.high,
        )


class Speed(NamedTuple):
    """An expected throughput, and what limits it."""

    rows_per_second: float
    limit: str
    is_lower_bound: bool = False
    """Whether a run may well find a much higher one."""


def failures(seen: int, sampled: int, rows: int) -> Range:
    """The failures among all rows: those seen, and Wilson's 95% interval for the others."""
    share = seen / sampled
    untried = max(rows - sampled, 0)
    pull = _Z**2 / sampled
    middle = (share + pull / 2) / (1 + pull)
    margin = _Z * math.sqrt((share * (1 - share) + pull / 4) / sampled) / (1 + pull)
    return Range(
        low=seen + round(untried * (middle - margin)),
        expected=seen + round(untried * share),
        high=seen + round(untried * (middle + margin)),
    )


def total(seen: float, sampled: int, rows: int) -> Range:
    """An amount for all rows. It is uncertain where rows fail early, or vary in length."""
    expected = seen / sampled * rows
    factor = 1 + 1 / math.sqrt(sampled) / 2 if sampled < rows else 1
    return Range(low=expected / factor, expected=expected, high=expected * factor)


def token_total(seen: float, of_rows: Sequence[int], sampled: int, rows: int) -> Range:
    """An amount that follows the rows' tokens. Their spread, if known, widens its range."""
    found = total(seen, sampled, rows)
    if len(of_rows) < 2 or sampled >= rows or not (mean := statistics.fmean(of_rows)):
        return found
    factor = 1 + _Z * statistics.stdev(of_rows) / mean / math.sqrt(len(of_rows))
    expected = found.expected
    return Range(
        low=min(found.low, expected / factor),
        expected=expected,
        high=max(found.high, expected * factor),
    )


def local_speed(results: Sequence[UnitResult], pool: Pool) -> Speed:
    rows = sum(result.processed.rows for result in results)
    in_workers = sum(result.timing.busy for result in results) / pool.initial_workers
    preprocessors = max(pool.spare_cpus, pool.initial_workers)
    preprocessing = sum(result.preprocessing for result in results) / preprocessors
    limit = "the model" if in_workers >= preprocessing else "reading and decoding"
    return Speed(rows / max(in_workers, preprocessing, 1e-9), limit)


def endpoint_speed(
    results: Sequence[UnitResult], usage: Usage, quota: Quota, pool: Pool, tokens: int = 0
) -> Speed:
    """`tokens` are those that the sample took."""
    rows = sum(result.processed.rows for result in results)
    answered = max(usage.requests - usage.throttled, 1)
    concurrency = min(quota.concurrency, MAX_WORKER_CONCURRENCY * pool.initial_workers)
    limits = [
        (quota.rate, "backend.rate"),
        (concurrency / max(usage.latency, 1e-6), "the calls in flight"),
    ]
    if tokens:
        limits.append((quota.tokens_per_minute / 60 * answered / tokens, "the token quota"))
    # With no stated limit, or below it, only what was measured can be promised.
    if quota.search or usage.throttled:
        seconds = max(sum(result.timing.answering for result in results), 1e-6)
        limits.append((answered / seconds, _MEASURED))
    calls_per_second, limit = min(limits)
    return Speed(calls_per_second * rows / answered, limit, is_lower_bound=limit == _MEASURED)
