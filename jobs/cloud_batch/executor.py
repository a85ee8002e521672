"""The executor for a batch service: workers stage the requests, and cloud jobs answer them."""

from collections.abc import Callable, Iterable
from contextlib import closing
from dataclasses import replace

from shardwork.jobs.cloud_batch.resubmit import Resubmitter
from shardwork.jobs.cloud_batch.state import BatchState
from shardwork.jobs.executors.base import Executor
from shardwork.jobs.executors.sizing import Node, Pool
from shardwork.jobs.messages import Outcomes, RunContext, UnitResult, WorkItem
from shardwork.jobs.output.format import CloudBatch
from shardwork.jobs.output.writer import Writer


class CloudBatchExecutor(Executor):
    """Wraps the executor whose workers stage a new batch, and yields the same outcomes as any."""

    streams = False

    def __init__(
        self,
        staging: Executor,
        batch: CloudBatch,
        batch_state: BatchState,
        writer: Writer,
        show: Callable[[str], None],
    ) -> None:
        self._staging = staging
        self._batch = batch
        self._batch_state = batch_state
        self._writer = writer
        self._show = show

    def nodes(self) -> list[Node]:
        return self._staging.nodes()

    def run(self, context: RunContext, work_items: Iterable[WorkItem], pool: Pool) -> Outcomes:
        batch, work_items = self._batch, list(work_items)
        self._batch_state.save(batch)
        staging_context = replace(context, cloud_folder=batch.round_folder(1))
        staged: set[str] = set()
        with closing(self._staging.run(staging_context, work_items, pool)) as outcomes:
            for outcome in outcomes:
                if not isinstance(outcome, UnitResult):
                    yield outcome
                elif outcome.unit not in staged:
                    self._batch_state.keep_pending_rows(outcome.unit, outcome.staged)
                    staged.add(outcome.unit)
                self._show(f"Staging, {len(staged):,}/{len(work_items):,} units")
        batch.units = sorted(staged)
        yield from Resubmitter(
            context, self._batch_state, batch, self._writer.state, self._show
        ).run()
