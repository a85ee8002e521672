"""The Ray Data pipeline: CPU tasks that encode, then an actor pool that answers.

One Ray row carries one whole unit, so Ray can neither split a unit nor merge two.
"""

import logging
import math
import pickle
import threading
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, suppress
from functools import partial
from typing import Any, cast

import pyarrow as pa
import ray
from ray.data import ActorPoolStrategy, Dataset, Datasource, ReadTask, TaskPoolStrategy
from ray.data.block import BlockMetadata
from ray.exceptions import RayError

from shardwork.connectors.errors import FatalError, describe
from shardwork.jobs.resources import Node, Pool
from shardwork.jobs.stages import RUNNING, ModelStage, encode_stage
from shardwork.jobs.tracker import Tracker
from shardwork.jobs.work import Halt, Order, Outcomes, Receipt, Work

# Ray spends 1 to 2 ms on every unit of an execution before it gives any output.
_UNITS_PER_EXECUTION = 5000
# In an endpoint's worker, so that a unit that waits for one slow call holds nothing up.
_UNITS_AT_ONCE = 4

_log = logging.getLogger(__name__)


class RayEngine:
    def __init__(self, private: bool) -> None:
        self.private = private

    def nodes(self) -> list[Node]:
        alive = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        return [Node(has.get("CPU", 0), has.get("GPU", 0), has.get("memory", 0)) for has in alive]

    def run(self, work: Work, orders: Sequence[Order], pool: Pool) -> Outcomes:
        ended = threading.Event()
        with closing(Tracker(work.quota)) as tracker:
            threading.Thread(target=_relay_warnings, args=(tracker, ended), daemon=True).start()
            try:
                with closing(_results(work, orders, pool, tracker)) as results:
                    yield from _drained(results, tracker)
            except Exception as error:
                logging.getLogger("ray").exception("The pipeline failed.")
                last_line = describe(error).strip().splitlines()[-1]
                raise FatalError(work.message(f"Ray could not go on: {last_line}")) from error
            finally:
                ended.set()


def _dataset(work: Work, orders: Sequence[Order], pool: Pool, tracker: Tracker) -> Dataset:
    # A speech model is far slower than decoding, and each encoding process costs seconds to start.
    feeders = math.ceil(pool.most / 4) if work.job.backend.type == "torch" else pool.most
    if work.job.endpoint or work.job.managed:
        feeders = min(feeders, max(pool.spare_cpus, 1))
    reserve = pool.spare_cpus >= feeders
    shards: Dataset = ray.data.read_datasource(
        _Shards(work, orders, tracker),
        override_num_blocks=len(orders),
        num_cpus=1 if reserve else 0,
        compute=TaskPoolStrategy(size=min(pool.spare_cpus, 8 * pool.most) if reserve else feeders),
    )
    context = shards.context
    context.enable_progress_bars = False
    # Hung rows are caught one by one, and a healthy unit may take any time.
    context.execution_no_progress_timeout_s = -1
    context.max_consecutive_actor_init_deaths = 3 * pool.most
    overlap: dict[str, Any] = {"max_tasks_in_flight_per_actor": 2}
    if work.job.endpoint:
        overlap = {
            "max_tasks_in_flight_per_actor": _UNITS_AT_ONCE,
            "max_concurrent_calls_per_actor": _UNITS_AT_ONCE,
            "enable_true_multi_threading": True,
        }
    receipts: Dataset = shards.map_batches(
        _Worker,
        fn_constructor_args=(work, pool, tracker),
        batch_size=1,
        batch_format="pyarrow",
        num_cpus=pool.cpus,
        num_gpus=pool.gpus,
        compute=ActorPoolStrategy(min_size=pool.fewest, max_size=pool.most, **overlap),
    )
    return receipts


def _results(work: Work, orders: Sequence[Order], pool: Pool, tracker: Tracker) -> Outcomes:
    for start in range(0, len(orders), _UNITS_PER_EXECUTION):
        dataset = _dataset(work, orders[start : start + _UNITS_PER_EXECUTION], pool, tracker)
        batches = dataset.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0)
        with closing(cast(Generator[pa.Table, None, None], iter(batches))) as tables:
            for table in tables:
                yield from _unpack(table)


def _drained(results: Iterator[Receipt | Halt], tracker: Tracker) -> Iterator[Receipt | Halt]:
    """When all workers stop, the answers that they hold are collected before the halt is given."""
    ended: set[str | None] = set()
    for halt in results:
        ended.add(halt.unit)
        if isinstance(halt, Halt) and halt.unit:
            break
        yield halt
    else:
        return
    owed = {key.removeprefix(RUNNING) for key in tracker.begun() if key.startswith(RUNNING)} - ended
    usage = halt.usage
    while owed and (result := next(results, None)):
        usage = max(usage, result.usage)
        owed -= {result.unit}
        if isinstance(result, Halt) and not (result.unit or result.changed_file):
            break
        if receipt := result.salvaged if isinstance(result, Halt) else result:
            yield receipt
    yield halt._replace(usage=usage)


class _Shards(Datasource):
    def __init__(self, work: Work, orders: Sequence[Order], tracker: Tracker) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._work, self._orders, self._tracker = work, orders, tracker

    def estimate_inmemory_data_size(self) -> None:
        return None

    def get_read_tasks(self, parallelism: int, *args: Any, **kwargs: Any) -> list[ReadTask]:
        about = BlockMetadata(num_rows=1, size_bytes=None, input_files=None, exec_stats=None)
        read = partial(_read, self._work, self._tracker)
        return [ReadTask(partial(read, order), about) for order in self._orders]


def _read(work: Work, tracker: Tracker, order: Order) -> list[pa.Table]:
    tracker.forward_warnings()
    return [_pack(encode_stage(work, tracker.history, order))]


class _Worker:
    def __init__(self, work: Work, pool: Pool, tracker: Tracker) -> None:
        tracker.forward_warnings()
        actor = ray.get_runtime_context().get_actor_id() or ""
        self._stage = ModelStage(work, tracker.history, pool, actor[:8], tracker.link)

    def __call__(self, batch: pa.Table) -> pa.Table:
        (shard,) = _unpack(batch)
        return _pack(self._stage(shard))


def _pack(value: object) -> pa.Table:
    packed = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
    return pa.table({"unit": pa.array([packed], pa.large_binary())})


def _unpack(table: pa.Table) -> list[Any]:
    return [pickle.loads(cell.as_buffer()) for cell in table["unit"]] if len(table) else []


def _relay_warnings(tracker: Tracker, ended: threading.Event) -> None:
    with suppress(RayError):
        while not ended.wait(2):
            for warning in tracker.warnings():
                _log.warning("%s", warning)
