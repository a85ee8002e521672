"""Decides which of the workers' results are published, and when."""

from collections.abc import Iterable, Iterator

from shardwork.connectors.errors import FatalError
from shardwork.connectors.ratelimit.adaptive import DEFAULT_CONCURRENCY
from shardwork.connectors.ratelimit.coordinator import Usage
from shardwork.inference.backends.remote import Rate
from shardwork.jobs.config.job import Job
from shardwork.jobs.messages import Abort, RunContext, UnitResult
from shardwork.jobs.monitoring.timing import Timing
from shardwork.jobs.output.counts import RowCounts

_ENDPOINT_CAUSES = {"rejected", "bad_response", "model_error", "too_large"}
_MOST_HELD = 100


class Landing:
    def __init__(self) -> None:
        self.changed_files: set[str] = set()
        self.usage = Usage()
        self.timing = Timing()
        self.processed = RowCounts()
        """What has been published."""

    def receipts(
        self, context: RunContext, results: Iterable[UnitResult | Abort]
    ) -> Iterator[UnitResult]:
        """Raises FatalError at a halt.

        Until an endpoint has answered one row, its refusals may be the job's fault. They are held
        back, so that they stay pending if the run stops over them.
        """
        doubtful = bool(context.job.endpoint) and not context.has_success
        held: list[UnitResult] = []
        for result in results:
            self.usage = max(self.usage, result.usage)
            if receipt := result.salvaged if isinstance(result, Abort) else result:
                counts, self.timing = receipt.processed, self.timing + receipt.timing
                doubtful &= counts.rows == counts.failed and len(held) < _MOST_HELD
                if doubtful and _ENDPOINT_CAUSES & counts.causes.keys():
                    held.append(receipt)
                else:
                    yield receipt
                while held and not doubtful:
                    yield held.pop()
            if isinstance(result, Abort):
                if not result.changed_file:
                    raise FatalError(result.message)
                self.changed_files.add(result.changed_file)
        yield from held


def limited_by(job: Job, usage: Usage) -> str | None:
    if not job.endpoint or job.endpoint.rate != Rate() or usage.crowded < 0.5:
        return None
    return (
        f"The default of {DEFAULT_CONCURRENCY} calls in flight was the limit. If the endpoint can take "
        "more, set backend.rate to its quota, or to auto."
    )
