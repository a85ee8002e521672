"""The Ray Data pipeline: a stream of work items, CPU tasks that preprocess, and an actor pool.

One Ray row carries whole units, so Ray can neither split a unit nor merge two.
"""

import gc
import inspect
import logging
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import pyarrow as pa
import ray
from ray.data import (
    ActorPoolStrategy,
    Dataset,
    Datasource,
    ExecutionResources,
    ReadTask,
    TaskPoolStrategy,
)
from ray.data.block import BlockMetadata
from ray.exceptions import RayError, RayTaskError
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group

from shardwork.connectors.errors import FatalError, SetupError, describe
from shardwork.inference.backends.base import Profile
from shardwork.jobs.executors.base import Executor, drain
from shardwork.jobs.executors.ray import nodes
from shardwork.jobs.executors.ray.blocks import as_block, pack, unpack
from shardwork.jobs.executors.ray.capacity import Bundles, wait_for_capacity
from shardwork.jobs.executors.ray.coordinator import Coordinator
from shardwork.jobs.executors.ray.metrics import Metrics
from shardwork.jobs.executors.ray.work_queue import WorkQueue, stream
from shardwork.jobs.executors.requirements import NodeRequirements
from shardwork.jobs.executors.sizing import (
    InsufficientResources,
    Node,
    Pool,
    PreprocessingNeed,
    count_preprocessors,
    is_elastic,
)
from shardwork.jobs.messages import Abort, Outcomes, RunContext, Shard, UnitResult, WorkItem
from shardwork.jobs.monitoring.streams import make_output_lossy
from shardwork.jobs.worker.worker import Preprocessed, Worker, preprocess_stage

# One that runs, and one that is prefetched.
_MIN_TASKS_AT_A_WORKER = 2
_RELEASE = tuple(map(int, ray.__version__.split(".")[:2]))

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _RunHandle:
    """What every Ray task and actor of one run is given."""

    context: RunContext
    coordinator: Coordinator
    driver_node: str
    requirements: NodeRequirements | None

    def check_node(self) -> Abort | None:
        """Check a node that joined after the probe. It would take unseen files for missing."""
        claim = self.context.claim
        if self.requirements and nodes.here() != self.driver_node and claim not in _checked_runs:
            try:
                self.requirements.check_files()
            except SetupError as error:
                return Abort(f"On a node that joined the cluster: {error}")
            _checked_runs.add(claim)
        return None


_checked_runs: set[str] = set()


class RayExecutor(Executor):
    """Runs a whole run as one Ray Data execution."""

    def __init__(self, *, private: bool, can_grow: bool) -> None:
        """Use the connected Ray, which is `private` if Shardwork has started it."""
        self.can_grow = can_grow
        self._private = private
        self._requirements: NodeRequirements | None = None
        self._requested: PlacementGroup | None = None

    def nodes(self) -> list[Node]:
        return nodes.nodes()

    def wait_for_capacity(
        self, lacking: Callable[[], InsufficientResources | None], timeout: float
    ) -> None:
        wait_for_capacity(lacking, timeout, self.request)

    def request(self, bundles: Bundles) -> None:
        """Ask the autoscaler for these in place of the last, with a pending placement group."""
        if self._requested:
            remove_placement_group(self._requested)
        self._requested = placement_group(bundles) if bundles else None

    def probe(self, requirements: NodeRequirements) -> None:
        self._requirements = requirements
        nodes.probe(requirements)

    def run(self, context: RunContext, work_items: Iterable[WorkItem], pool: Pool) -> Outcomes:
        job, profile = context.job, context.backend.profile
        preprocessors = count_preprocessors(profile, pool, nodes.nodes())
        need = PreprocessingNeed()
        max_unfinished = partial(_max_unfinished_tasks, profile, pool, preprocessors, need)
        # A unit of media may be quick only because its files are missing, and shards are large.
        bundle = not (profile.concurrent_shards > 1 or job.resources.unit_rows or job.has_media)
        with (
            closing(Coordinator(context.quota)) as coordinator,
            closing(WorkQueue(coordinator, work_items, max_unfinished, bundle=bundle)) as queue,
        ):
            handle = _RunHandle(context, coordinator, nodes.here(), self._requirements)
            try:
                dataset = _build_dataset(handle, profile, pool, preprocessors)
                with closing(self._outcomes(context, dataset, queue, need)) as outcomes:
                    yield from drain(outcomes, coordinator.started_units)
            except Exception as error:
                logging.getLogger("ray").exception("The pipeline failed.")
                raise FatalError(context.message(_explain(error))) from error
        if queue.error:
            raise queue.error

    def _outcomes(
        self, context: RunContext, dataset: Dataset, queue: WorkQueue, need: PreprocessingNeed
    ) -> Outcomes:
        metrics = None if self._private else Metrics(context.output.uri)
        batches = dataset.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0)
        tables = cast(Generator[pa.Table, None, None], iter(batches))
        with _stopping(dataset), closing(tables):
            for number, outcomes in (task for table in tables for task in unpack(table)):
                results = [outcome for outcome in outcomes if isinstance(outcome, UnitResult)]
                seconds = sum(result.timing.busy + result.preprocessing for result in results)
                if queue.finished(number, seconds):
                    self.starved = queue.starved
                    for result in results:
                        need.observe(result.preprocessing, result.timing.busy)
                    if metrics:
                        metrics.record(results)
                    yield from outcomes


def _explain(error: BaseException) -> str:
    """An error from Ray in one line, without the tracebacks and advice that Ray wraps it in."""
    while isinstance(error, RayTaskError):
        error = error.cause
    first_line = describe(error).partition("\n")[0]
    return f"Ray could not go on: {first_line}"


@contextmanager
def _stopping(dataset: Dataset) -> Iterator[None]:
    """Free the workers of a run that ends early. Ray 2.53 leaves that to the garbage collector."""
    try:
        yield
    except BaseException:
        # The exception's traceback keeps the dataset alive.
        dataset.__del__()
        # Its iterator's threads notice within half a second. If they outlast the connection to
        # Ray, they end this process.
        time.sleep(1)
        gc.collect()
        raise


def _tasks_at_a_worker(profile: Profile) -> int:
    return max(profile.concurrent_shards, _MIN_TASKS_AT_A_WORKER)


def _max_unfinished_tasks(
    profile: Profile, pool: Pool, preprocessors: int, need: PreprocessingNeed
) -> int:
    """How far the work queue may run ahead of the workers, as the cluster is now."""
    workers = pool.capacity(nodes.nodes())
    if not workers:
        _log.warning("Waiting for the cluster to grow. No node can hold a worker now.")
    workers = max(workers, pool.min_workers)
    if is_elastic(pool, preprocessors):
        preprocessors = need.units(workers)
    elif pool.gpus:
        preprocessors = min(need.units(workers), preprocessors)
    return workers * (_tasks_at_a_worker(profile) + 1) + preprocessors


def _build_dataset(handle: _RunHandle, profile: Profile, pool: Pool, preprocessors: int) -> Dataset:
    on_driver: dict[str, Any] = {"label_selector": {"ray.io/node-id": handle.driver_node}}
    if not _takes(ray.data.read_datasource, "label_selector"):
        on_driver = {"ray_remote_args": on_driver}
    dataset: Dataset = ray.data.read_datasource(
        _QueueDatasource(handle.coordinator), override_num_blocks=1, num_cpus=0, **on_driver
    )
    settings = dataset.context
    settings.enable_progress_bars = False
    settings.target_max_block_size = 1
    # Hung rows are caught one by one, and a healthy unit may take any time. Earlier releases of
    # Ray have neither of these limits, and ignore the settings.
    settings.execution_no_progress_timeout_s = -1
    settings.max_consecutive_actor_init_deaths = 3 * pool.max_workers
    if _RELEASE < (2, 57):
        # Ray 2.53 budgets CPUs even for stages that use none, which can starve the others for ever.
        # No feature tells of that, and it fails with budgets off, so this adds CPUs to the budget.
        # Ray's scheduler still counts the real ones, and the work queue bounds the tasks.
        settings.execution_options.exclude_resources = ExecutionResources(cpu=-1_000_000)
    row_by_row: dict[str, Any] = {"batch_size": 1, "batch_format": "pyarrow"}
    if selector := nodes.avoid_idle_head():
        row_by_row["label_selector"] = selector
    if preprocessors:
        size = None if is_elastic(pool, preprocessors) else preprocessors
        dataset = dataset.map_batches(
            partial(_preprocess, handle, bool(pool.gpus)),
            num_cpus=1 if pool.spare_cpus >= preprocessors else 0,
            compute=TaskPoolStrategy(size=size),
            **row_by_row,
        )
    concurrency: dict[str, Any] = {"max_tasks_in_flight_per_actor": _tasks_at_a_worker(profile)}
    actor_options: dict[str, Any] = {}
    if profile.concurrent_shards > 1:
        concurrency["enable_true_multi_threading"] = True
        if _takes(ActorPoolStrategy, "max_concurrent_calls_per_actor"):
            concurrency["max_concurrent_calls_per_actor"] = profile.concurrent_shards
        else:
            actor_options["max_concurrency"] = profile.concurrent_shards
    outcomes: Dataset = dataset.map_batches(
        WorkerActor,
        fn_constructor_args=(handle, pool),
        num_cpus=pool.cpus,
        num_gpus=pool.gpus,
        compute=ActorPoolStrategy(
            min_size=pool.min_workers,
            max_size=None if pool.grows else pool.max_workers,
            initial_size=max(pool.initial_workers, pool.min_workers),
            **concurrency,
        ),
        **actor_options,
        **row_by_row,
    )
    return outcomes


def _takes(function: Callable[..., Any], argument: str) -> bool:
    """Whether this release of Ray has the argument by name."""
    return argument in inspect.signature(function).parameters


class _QueueDatasource(Datasource):
    """A datasource with one read task, which streams the work queue."""

    def __init__(self, coordinator: Coordinator) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._coordinator = coordinator

    def estimate_inmemory_data_size(self) -> None:
        return None

    def get_read_tasks(self, parallelism: int, *args: Any, **kwargs: Any) -> list[ReadTask]:
        metadata = BlockMetadata(num_rows=None, size_bytes=None, input_files=None, exec_stats=None)
        return [ReadTask(partial(_read, self._coordinator), metadata)]


def _read(coordinator: Coordinator) -> Iterator[pa.Table]:
    return map(as_block, stream(coordinator))


def _preprocess(handle: _RunHandle, spills: bool, batch: pa.Table) -> pa.Table:
    make_output_lossy()
    handle.coordinator.forward_warnings()
    ((number, work_items),) = unpack(batch)
    if abort := handle.check_node():
        return pack(number, [abort])
    stage = partial(preprocess_stage, handle.context, handle.coordinator.history, spills=spills)
    return pack(number, [_answer(stage, work, handle.context) for work in work_items])


class WorkerActor:
    """A `Worker` as Ray Data calls it. Its process has this class's name in its title."""

    def __init__(self, handle: _RunHandle, pool: Pool) -> None:
        make_output_lossy()
        coordinator = handle.coordinator
        coordinator.forward_warnings()
        if _RELEASE < (2, 61):
            # Ray 2.53 may keep a worker after its run, and the next run waits for its CPU for ever.
            coordinator.end_with_the_run()
        actor_id = ray.get_runtime_context().get_actor_id() or ""
        self._context = handle.context
        self._coordinator = coordinator
        self._abort = handle.check_node()
        self._worker = Worker(
            handle.context,
            coordinator.history,
            coordinator.link,
            name=actor_id[:8],
            threads=pool.threads,
            gpu=bool(pool.gpus),
        )
        # A unit makes many small objects, and each collection would go over the model's too.
        gc.freeze()

    def __call__(self, batch: pa.Table) -> pa.Table:
        ((number, units),) = unpack(batch)
        # Ray runs a task again from its start, which no worker that wears out would outlast.
        names = list(map(_name, units))
        kept = self._coordinator.kept(names) if len(units) > 1 else {}
        outcomes: list[object] = []
        for name, unit in zip(names, units, strict=True):
            if outcomes and isinstance(outcomes[-1], UnitResult):
                self._coordinator.keep(outcomes[-1])
            known = kept.get(name) or self._abort
            outcomes.append(known or _answer(self._worker, unit, self._context))
        return pack(number, outcomes)


def _name(unit: WorkItem | Preprocessed) -> str:
    work = unit.work if isinstance(unit, Shard) else unit
    return work.unit if isinstance(work, WorkItem) else ""


def _answer(stage: Callable[[Any], object], unit: object, context: RunContext) -> object:
    try:
        return stage(unit)
    except RayError:
        raise
    except Exception as error:
        context.log_traceback()
        return Abort(context.message(f"A worker could not go on: {describe(error)}"))
