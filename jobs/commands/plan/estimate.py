"""One call of `plan`: the preflight, a census, a trial, and what they add up to."""

import logging
import math
import os
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
from pydantic import BaseModel

from shardwork.connectors import tables, uris
from shardwork.connectors.ratelimit.budget import Spending
from shardwork.connectors.text import counted, money
from shardwork.jobs.commands.plan import forecast
from shardwork.jobs.commands.plan.census import Census
from shardwork.jobs.commands.plan.forecast import Range
from shardwork.jobs.commands.plan.trial import Trial, scratch_object
from shardwork.jobs.commands.review.registry import reviewer_for
from shardwork.jobs.config.job import Job, build_backend, task_of
from shardwork.jobs.driver.preflight import Preflight, Runtime
from shardwork.jobs.executors.sizing import Pool
from shardwork.jobs.messages import RunContext, WorkItem
from shardwork.jobs.monitoring.progress import Progress
from shardwork.jobs.output.counts import RowCounts
from shardwork.jobs.output.schema import answer_schema, without
from shardwork.jobs.output.state import OutputState
from shardwork.jobs.planning.pending import SAMPLE_SPLITS
from shardwork.jobs.planning.units import choose_unit_size

_SHOWN_RESULTS = 3
_ATTEMPTS_PER_CALL = 3
_SKEW_THAT_MATTERS = 1.25
# A run's first import, and its last writes and Ray's shutdown.
_OVERHEAD_SECONDS = 2
# How much faster than its first calls a run may get, once it has found the endpoint's rate.
_SEARCH_GAIN = 3
_UNMET_QUOTA = "A small sample may not meet the endpoint's quota. A lower one takes longer."
_UNKNOWN_QUOTA = (
    "The endpoint's rate takes some seconds of calls to find, so the run may be much quicker. For "
    "a closer estimate, state backend.rate or raise --sample."
)
_ONE_WORKER = Pool(min_workers=1, max_workers=1, cpus=0, gpus=0, spare_cpus=0)

_log = logging.getLogger(__name__)


class EstimateOptions(NamedTuple):
    """The flags of `plan`."""

    sample: int = 32
    price_per_hour: float | None = None
    price_per_request: float | None = None
    allow_change: bool = False
    overwrite: bool = False


class Estimate(BaseModel):
    """What `plan` reports. The field names are the keys of `--json`."""

    files: int
    bytes: int
    formats: dict[str, int]
    passed_over: dict[str, int]
    landed: int
    """The rows that are in the output already."""
    rows: int
    """Those that are left, as is all that follows."""
    audio_hours: float | None = None
    sampled: int = 0
    sample_requests: int = 0
    failures: dict[str, Range] = {}
    failed: Range | None = None
    examples: dict[str, str] = {}
    results: list[dict[str, str]] = []
    workers: int | None = None
    limited_by: str | None = None
    seconds: Range | None = None
    requests: Range | None = None
    input_tokens: Range | None = None
    output_tokens: Range | None = None
    cost: Range | None = None
    warnings: list[str] = []


def estimate(job: Job, options: EstimateOptions, runtime: Runtime | None = None) -> Estimate:
    runtime = runtime or Runtime()
    with ExitStack() as stack:
        progress = stack.enter_context(Progress(runtime.terminal.stream))
        return _Estimator(job, options, runtime, progress.stage).estimate(stack)


class _Estimator:
    """The steps of one estimate."""

    def __init__(
        self, job: Job, options: EstimateOptions, runtime: Runtime, show: Callable[[str], None]
    ) -> None:
        self._began = time.monotonic()
        self._options = options
        self._show = show
        self._preflight = preflight = Preflight(job, runtime, show)
        self._listing = preflight.open_input()
        state = preflight.output.load()
        self._before = state if state.parts and not options.overwrite else OutputState()
        preflight.resolve(self._before, allow_change=options.allow_change)
        self._job = preflight.job
        self._profile = build_backend(self._job).profile
        self._census = Census(self._job, preflight.output, self._before, self._listing)
        self._skew = 1.0
        """How much larger the corpus's recordings are than the sample's."""

    def estimate(self, stack: ExitStack) -> Estimate:
        preflight, census, output = self._preflight, self._census, self._preflight.output
        if not (splits := census.some_splits):
            return self._count_only()
        claim = stack.enter_context(scratch_object(output))
        stored_job = preflight.check_job(census.new_files, splits)
        # A batch service is sent nothing, so it needs no workers.
        cluster = None if self._profile.staging else preflight.start_cluster(stack, claim, splits)
        if cluster:
            preflight.choose_precision(stored_job, cluster)

        self._show("Counting the rows")
        counting_began = time.monotonic()
        pool = cluster.pool() if cluster else _ONE_WORKER
        census.count(choose_unit_size(output.stores, preflight.job, pool, splits))
        pool = cluster.pool(census.units) if cluster else _ONE_WORKER
        workers = 1 if self._profile.is_remote else pool.initial_workers
        sample = census.sample(self._options.sample, workers)
        # A run counts while its workers run, so that is no part of its start.
        self._began += time.monotonic() - counting_began
        result = self._count_only()
        if not sample:
            return result

        self._skew = self._size_skew(sample)
        context = RunContext(
            job=self._trial_job(preflight.job, sum(work.rows for work in sample)),
            output=output,
            schema=stored_job.columns,
            full_schema=stored_job.full_columns,
            pin=stored_job.commit,
            step_pins=stored_job.step_pins,
            folder=os.getcwd(),
            staging=uris.parent(claim),
            claim=claim,
            probe_splits=[unit[0] for unit in census.sampled_units[:SAMPLE_SPLITS]] + splits,
            has_success=True,
            ledger_folder=f"{uris.parent(claim)}/spent-",
            input_schema=preflight.input_schema,
        )
        trial = Trial(context)
        self._show("Trying the sample")
        if cluster:
            more_units = [] if self._profile.is_remote else census.sampled_units
            trial.run(cluster.executor, pool, sample, more_units)
            self._add_rows(result, trial, answer_schema(self._job, stored_job.columns).names)
            spent = context.ledger.total() if context.quota.is_metered else Spending()
            self._add_time(result, trial, pool, spent)
            self._add_spending(result, trial, spent)
        else:
            requests = trial.validate(sample)
            self._add_rows(result, trial, [])
            result.requests = forecast.total(requests, result.sampled, result.rows)
            result.warnings.append(
                "No cloud job was started, so the model's failures and the time are not known."
            )
        self._add_cost(result)
        return result

    def _size_skew(self, sample: list[WorkItem]) -> float:
        census = self._census
        rows = sum(work.rows for work in sample)
        if not task_of(self._job).media.is_timed or self._job.reads_records or rows >= census.rows:
            return 1
        sampled_bytes = sum(split.size for work in sample for split in work.splits)
        return census.bytes_left * rows / max(sampled_bytes * census.rows, 1)

    def _trial_job(self, job: Job, rows: int) -> Job:
        """The job with every failure written, and with its calls bounded and announced."""
        limits: dict[str, Any] = {
            "max_failure_rate": 1,
            "outage_timeout": min(job.limits.outage_timeout, 30),
        }
        if self._profile.quota:
            calls = math.ceil(rows / self._profile.rows_per_call)
            budget = min(_ATTEMPTS_PER_CALL * calls + 10, job.limits.max_requests or math.inf)
            limits["max_requests"] = budget
            _log.info(
                "Trying %s. That makes about %s, and at most %d with retries and long rows.",
                counted(rows, "row"),
                counted(calls, "paid call"),
                budget,
            )
        else:
            _log.info("Trying %s. That makes no paid call.", counted(rows, "row"))
        return job.model_copy(update={"limits": job.limits.model_copy(update=limits)})

    def _count_only(self) -> Estimate:
        census = self._census
        return Estimate(
            files=census.files,
            bytes=census.bytes,
            formats=dict(census.formats.most_common(20)),
            passed_over=dict(self._listing.skipped),
            landed=self._before.counts.rows,
            rows=census.rows,
            warnings=self._preflight.warnings + census.warnings,
        )

    def _add_rows(self, result: Estimate, trial: Trial, answer_columns: list[str]) -> None:
        table = pa.concat_tables(trial.tables)
        counts = RowCounts.of(table)
        result.warnings += trial.warnings
        result.sampled = counts.rows
        result.examples = counts.examples
        result.rows = max(result.rows, counts.rows)
        result.failed = forecast.failures(counts.failed, counts.rows, result.rows)
        result.failures = {
            cause: forecast.failures(count, counts.rows, result.rows)
            for cause, count in counts.causes.items()
        }
        max_failure_rate = self._job.limits.max_failure_rate
        if counts.failure_rate > max_failure_rate:
            result.warnings.append(
                f"{counts.failure_rate:.0%} of the sample failed, which is above "
                f"limits.max_failure_rate ({max_failure_rate:g})."
            )
        if trial.truncated:
            share = trial.truncated / counts.rows
            result.warnings.append(
                f"{share:.0%} of the sample was truncated to the model's length."
            )
        task = task_of(self._job)
        if answer_columns:
            succeeded = tables.where(table, pc.is_null(table["error"]))[:_SHOWN_RESULTS].to_pylist()
            reviewer = reviewer_for(without(task.columns, self._job.drop))
            result.results = [reviewer.preview(row, answer_columns) for row in succeeded]
        if task.media.is_timed and "duration" in table.column_names:
            seconds = pc.sum(table["duration"]).as_py()
            if seconds:
                result.audio_hours = seconds / counts.rows * result.rows * self._skew / 3600

    def _add_time(self, result: Estimate, trial: Trial, pool: Pool, spent: Spending) -> None:
        if quota := self._profile.quota:
            tokens = spent.input_tokens + spent.output_tokens
            speed = forecast.endpoint_speed(trial.timed, trial.usage, quota, pool, tokens)
            result.sample_requests = trial.usage.requests
            answered = trial.usage.requests - trial.usage.throttled
            result.requests = forecast.total(answered, result.sampled, result.rows)
            result.warnings.append(_UNKNOWN_QUOTA if speed.is_lower_bound else _UNMET_QUOTA)
        else:
            speed = forecast.local_speed(trial.timed, pool)
        timed_rows = sum(timed.processed.rows for timed in trial.timed)
        starting = trial.began - self._began + _OVERHEAD_SECONDS
        working = result.rows / speed.rows_per_second
        seconds = Range.around(working, timed_rows, starting)
        # Short clips cost by the row, so bytes count only where the sample has missed long ones.
        if self._skew > _SKEW_THAT_MATTERS and not quota:
            by_bytes = Range.around(working * self._skew, timed_rows, starting)
            seconds = Range(low=seconds.low, expected=by_bytes.expected, high=by_bytes.high)
        if speed.is_lower_bound:
            seconds.low = starting + (seconds.low - starting) / _SEARCH_GAIN
        result.seconds = seconds
        result.workers = pool.initial_workers
        result.limited_by = speed.limit

    def _add_spending(self, result: Estimate, trial: Trial, spent: Spending) -> None:
        table = pa.concat_tables(trial.tables)

        def total(seen: float, *columns: str) -> Range:
            known = [table[name].drop_null() for name in columns if name in table.column_names]
            of_rows = list(map(sum, zip(*(one.to_pylist() for one in known), strict=False)))
            return forecast.token_total(seen, of_rows, result.sampled, result.rows)

        if spent.input_tokens:
            result.input_tokens = total(spent.input_tokens, "input_tokens")
            result.output_tokens = total(spent.output_tokens, "output_tokens")
        if not spent.at_most:
            return
        result.cost = total(spent.at_most, "input_tokens", "output_tokens")
        if max_cost := self._job.limits.max_cost:
            left = max(max_cost - self._preflight.output.ledger.total().at_most, 0)
            if result.cost.high > left:
                result.warnings.append(
                    f"Only {money(left)} of limits.max_cost is left, so the run may stop early."
                )

    def _add_cost(self, result: Estimate) -> None:
        per_hour, per_request = self._options.price_per_hour, self._options.price_per_request
        if per_hour is not None and result.seconds:
            cost = result.seconds.times(per_hour / 3600)
            result.cost = cost.plus(result.cost) if result.cost else cost
        if per_request is None:
            return
        if result.requests:
            cost = result.requests.times(per_request)
            result.cost = cost.plus(result.cost) if result.cost else cost
        else:
            result.warnings.append(
                "This job makes no requests, so --price-per-request adds nothing."
            )
