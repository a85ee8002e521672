"""The Ray Data pipeline: a stream of orders, CPU tasks that encode, an actor pool that answers.

One Ray row carries whole units, so Ray can neither split a unit nor merge two.
"""

import gc
import logging
import math
import pickle
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from functools import partial
from typing import Any, cast

import pyarrow as pa
import ray
from ray.data import ActorPoolStrategy, Dataset, Datasource, ReadTask, TaskPoolStrategy
from ray.data.block import BlockMetadata

from shardwork.connectors.errors import FatalError, SetupError, describe
from shardwork.jobs.executors.ray import nodes
from shardwork.jobs.executors.ray.coordinator import Coordinator
from shardwork.jobs.executors.ray.metrics import Metrics
from shardwork.jobs.executors.ray.work_queue import WorkQueue, stream
from shardwork.jobs.executors.sizing import Pool
from shardwork.jobs.messages import Abort, Outcomes, RunContext, UnitResult, WorkItem
from shardwork.jobs.worker.worker import RUNNING, ModelStage, encode_stage

# One that runs, and one that waits at the worker.
_TASKS_AT_A_WORKER = 2
# In an endpoint's worker, so that a unit that waits for one slow call holds nothing up.
_UNITS_AT_ONCE = 4
_ENCODERS_FOR_A_WORKER = 8

_log = logging.getLogger(__name__)


class RayExecutor:
    wait_for_room = staticmethod(nodes.wait_for_room)
    probe = staticmethod(nodes.probe)
    nodes = staticmethod(nodes.nodes)

    def __init__(self, private: bool, can_grow: bool) -> None:
        self.private, self.can_grow = private, can_grow
        self.starved = 0.0

    def run(self, context: RunContext, work_items: Iterable[WorkItem], pool: Pool) -> Outcomes:
        job = context.job
        at_a_worker = _UNITS_AT_ONCE if job.endpoint else _TASKS_AT_A_WORKER
        encoders = _encoders(context, pool)

        def ahead() -> int:
            if not (workers := pool.room_on(nodes.nodes())):
                _log.warning("Waiting for the cluster to grow. No node can hold a worker now.")
            workers = max(workers, pool.min_workers)
            encoding = workers * _ENCODERS_FOR_A_WORKER if _elastic(pool, encoders) else encoders
            return workers * (at_a_worker + 1) + encoding

        # A unit of media may be quick only because its files are missing, and shards are large.
        bundle = not (job.endpoint or job.resources.unit_rows or job.has_media)
        with (
            closing(Coordinator(context.quota)) as coordinator,
            closing(WorkQueue(coordinator, work_items, ahead, bundle)) as feed,
        ):
            try:
                dataset = _dataset(context, pool, coordinator, encoders, at_a_worker)
                with closing(self._results(context, dataset, feed)) as results:
                    yield from _drained(results, coordinator)
            except Exception as error:
                logging.getLogger("ray").exception("The pipeline failed.")
                last_line = describe(error).strip().splitlines()[-1]
                raise FatalError(context.message(f"Ray could not go on: {last_line}")) from error
        if feed.error:
            raise feed.error

    def _results(self, context: RunContext, dataset: Dataset, feed: WorkQueue) -> Outcomes:
        metrics = None if self.private else Metrics(context.output.uri)
        batches = dataset.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0)
        with closing(cast(Generator[pa.Table, None, None], iter(batches))) as tables:
            for number, results in (task for table in tables for task in _unpack(table)):
                receipts = [result for result in results if isinstance(result, UnitResult)]
                seconds = sum(one.timing.busy for one in receipts)
                if feed.finished(number, seconds + sum(one.encoding for one in receipts)):
                    self.starved = feed.starved
                    if metrics:
                        metrics.record(receipts)
                    yield from results


def _encoders(context: RunContext, pool: Pool) -> int:
    """How many tasks encode at once. With none, each worker encodes its own rows."""
    job = context.job
    if job.endpoint or job.managed:
        return min(pool.max_workers, max(pool.spare_cpus, 1))
    # A speech model is far slower than decoding, and each encoding process costs seconds to start.
    enough = math.ceil(pool.present / 4) if job.backend.type == "torch" else pool.present
    if pool.spare_cpus >= enough and (
        pool.gpus or not (pool.grows or pool.present < pool.max_workers)
    ):
        return min(pool.spare_cpus, _ENCODERS_FOR_A_WORKER * pool.max_workers)
    # On a CPU, another process would only take turns with the model on the same core.
    return (
        max(min(enough, math.ceil(sum(node.cpus for node in nodes.nodes()))), 1) if pool.gpus else 0
    )


def _elastic(pool: Pool, encoders: int) -> bool:
    """Whether only the cores bound the encoding, so that an autoscaler can add nodes for it."""
    return pool.shared and bool(pool.gpus) and pool.spare_cpus >= encoders


def _dataset(
    context: RunContext, pool: Pool, coordinator: Coordinator, encoders: int, at_a_worker: int
) -> Dataset:
    driver, placement = nodes.here(), nodes.off_idle_head() or None
    tasks: Dataset = ray.data.read_datasource(
        _Orders(coordinator),
        override_num_blocks=1,
        num_cpus=0,
        label_selector={"ray.io/node-id": driver},
    )
    settings = tasks.context
    settings.enable_progress_bars = False
    settings.target_max_block_size = 1
    # Hung rows are caught one by one, and a healthy unit may take any time.
    settings.execution_no_progress_timeout_s = -1
    settings.max_consecutive_actor_init_deaths = 3 * pool.max_workers
    rows: dict[str, Any] = {"batch_size": 1, "batch_format": "pyarrow", "label_selector": placement}
    if encoders:
        tasks = tasks.map_batches(
            partial(_encode, context, coordinator, driver),
            num_cpus=int(pool.spare_cpus >= encoders),
            compute=TaskPoolStrategy(size=None if _elastic(pool, encoders) else encoders),
            **rows,
        )
    overlap: dict[str, Any] = {"max_tasks_in_flight_per_actor": at_a_worker}
    if context.job.endpoint:
        overlap |= {"max_concurrent_calls_per_actor": at_a_worker}
        overlap |= {"enable_true_multi_threading": True}
    receipts: Dataset = tasks.map_batches(
        _Worker,
        fn_constructor_args=(context, pool, coordinator, driver),
        num_cpus=pool.cpus,
        num_gpus=pool.gpus,
        compute=ActorPoolStrategy(
            min_size=pool.min_workers,
            max_size=None if pool.grows else pool.max_workers,
            initial_size=max(pool.present, pool.min_workers),
            **overlap,
        ),
        **rows,
    )
    return receipts


def _drained(
    results: Iterator[UnitResult | Abort], coordinator: Coordinator
) -> Iterator[UnitResult | Abort]:
    """When all workers stop, the answers that they hold are collected before the halt is given."""
    ended: set[str | None] = set()
    for halt in results:
        ended.add(halt.unit)
        if isinstance(halt, Abort) and halt.unit:
            break
        yield halt
    else:
        return
    owed = {
        key.removeprefix(RUNNING) for key in coordinator.begun() if key.startswith(RUNNING)
    } - ended
    usage = halt.usage
    while owed and (result := next(results, None)):
        usage = max(usage, result.usage)
        owed -= {result.unit}
        if isinstance(result, Abort) and not (result.unit or result.changed_file):
            break
        if receipt := result.salvaged if isinstance(result, Abort) else result:
            yield receipt
    yield halt._replace(usage=usage)


class _Orders(Datasource):
    def __init__(self, coordinator: Coordinator) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._coordinator = coordinator

    def estimate_inmemory_data_size(self) -> None:
        return None

    def get_read_tasks(self, parallelism: int, *args: Any, **kwargs: Any) -> list[ReadTask]:
        about = BlockMetadata(num_rows=None, size_bytes=None, input_files=None, exec_stats=None)
        return [ReadTask(partial(_read, self._coordinator), about)]


def _read(coordinator: Coordinator) -> Iterator[pa.Table]:
    return map(_row, stream(coordinator))


def _encode(
    context: RunContext, coordinator: Coordinator, driver: str, batch: pa.Table
) -> pa.Table:
    coordinator.forward_warnings()
    ((number, work_items),) = _unpack(batch)
    if halt := _unfit(context, driver):
        return _pack((number, [halt]))
    return _pack(
        (number, [encode_stage(context, coordinator.history, work) for work in work_items])
    )


class _Worker:
    def __init__(
        self, context: RunContext, pool: Pool, coordinator: Coordinator, driver: str
    ) -> None:
        coordinator.forward_warnings()
        actor = ray.get_runtime_context().get_actor_id() or ""
        self._unfit = _unfit(context, driver)
        self._stage = ModelStage(context, coordinator.history, pool, actor[:8], coordinator.link)
        # A unit makes many small objects, and each collection would go over the model's too.
        gc.freeze()
        gc.set_threshold(50_000)

    def __call__(self, batch: pa.Table) -> pa.Table:
        ((number, units),) = _unpack(batch)
        return _pack((number, [self._unfit or self._stage(unit) for unit in units]))


def _unfit(context: RunContext, driver: str) -> Abort | None:
    """A node that joined late has not been probed, and would take unseen files for missing."""
    if context.needs and nodes.here() != driver and context.claim not in _fit_for:
        try:
            context.needs.check_files()
        except SetupError as error:
            return Abort(f"On a node that joined the cluster: {error}")
        _fit_for.add(context.claim)
    return None


_fit_for: set[str] = set()


def _row(packed: bytes) -> pa.Table:
    return pa.table({"task": pa.array([packed], pa.large_binary())})


def _pack(value: object) -> pa.Table:
    return _row(pickle.dumps(value, pickle.HIGHEST_PROTOCOL))


def _unpack(table: pa.Table) -> list[Any]:
    return [pickle.loads(cell.as_buffer()) for cell in table["task"]] if len(table) else []
