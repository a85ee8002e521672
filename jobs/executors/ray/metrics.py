"""A run's figures as Ray metrics, which the driver's node exports to Prometheus."""

import time
from collections import deque

from ray.util.metrics import Counter, Gauge

from shardwork.connectors import uris
from shardwork.jobs.messages import UnitResult
from shardwork.jobs.monitoring.timing import Timing

_WINDOW_SECONDS = 60


class Metrics:
    """Counters of rows, and gauges over the last minute."""

    def __init__(self, output: str) -> None:
        self._tags = {"output": uris.display(output)}
        keys = ("output",)
        self._rows = Counter("shardwork_rows", "Rows done, with those that failed.", keys)
        self._failed = Counter("shardwork_failures", "Rows that failed.", (*keys, "cause"))
        self._rate = Gauge("shardwork_request_rate", "Requests a second to the endpoint.", keys)
        self._idle = Gauge(
            "shardwork_model_idle", "The share of time in which the model did not run.", keys
        )
        self._spent = Timing()
        self._requests = 0
        self._recent = deque([(time.monotonic(), self._spent, 0)])

    def record(self, results: list[UnitResult]) -> None:
        for result in results:
            self._record(result)

    def _record(self, result: UnitResult) -> None:
        if result.processed.rows:
            self._rows.inc(result.processed.rows, self._tags)
        for cause, count in result.processed.causes.items():
            self._failed.inc(count, {**self._tags, "cause": cause})
        now = time.monotonic()
        self._spent += result.timing
        self._requests = max(self._requests, result.usage.requests)
        while len(self._recent) > 1 and now - self._recent[1][0] > _WINDOW_SECONDS:
            self._recent.popleft()
        then, spent, requests = self._recent[0]
        self._recent.append((now, self._spent, self._requests))
        self._rate.set((self._requests - requests) / (now - then), self._tags)
        if total := self._spent.total - spent.total:
            self._idle.set(1 - (self._spent.answering - spent.answering) / total, self._tags)
