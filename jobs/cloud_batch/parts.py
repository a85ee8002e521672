"""Turns a unit's collected answers into its staged part."""

from collections.abc import Mapping
from contextlib import ExitStack

from shardwork.connectors.errors import FatalError, RowError
from shardwork.inference.backends.staging_runner import collected_outcomes
from shardwork.inference.rows import Answer
from shardwork.jobs.executors.local.executor import one_worker
from shardwork.jobs.messages import (
    Abort,
    PartialResult,
    RunContext,
    Shard,
    UnitResult,
    WorkItem,
    staged_result,
)
from shardwork.jobs.output.format import PendingRows
from shardwork.jobs.worker.items import ObjectItems
from shardwork.jobs.worker.write import PartBuilder


class PartStager(ExitStack):
    """Stages parts. A step may hang or crash, so steps run in a worker, as for any backend."""

    def __init__(self, context: RunContext) -> None:
        super().__init__()
        self._context = context
        self._worker = self.enter_context(one_worker(context)) if context.steps else None

    def stage(
        self, work: WorkItem, pending: PendingRows, outcomes: Mapping[int, Answer | RowError | None]
    ) -> UnitResult | None:
        """A row whose outcome is None stays pending. Returns None if all do."""
        if not self._worker:
            part = PartBuilder(self._context, work, pending.table)
            for outcome in collected_outcomes(outcomes):
                part.add(outcome)
            return part.stage_settled()
        items = ObjectItems([outcomes.get(row) for row in range(len(pending.table))])
        result = self._worker(Shard(work, pending.table, items))
        if isinstance(result, Abort | PartialResult) and result.message:
            raise FatalError(result.message)
        return staged_result(result)
