"""One call of `plan`: the checks that a run makes, a census, a trial, and what they add up to."""

import logging
import math
import os
import time
from contextlib import ExitStack
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
from pydantic import BaseModel

from shardwork.connectors.stores.client import Stores
from shardwork.connectors.text import counted
from shardwork.jobs.commands.plan import forecast
from shardwork.jobs.commands.plan.census import Census
from shardwork.jobs.commands.plan.forecast import Range
from shardwork.jobs.commands.plan.trial import Trial, scratch_folder
from shardwork.jobs.commands.review.cards import clipped, labels_of
from shardwork.jobs.config.job import Job
from shardwork.jobs.driver.preflight import check
from shardwork.jobs.driver.run import StartExecutor, output_of, start_ray
from shardwork.jobs.executors.cluster import ClusterSetup
from shardwork.jobs.executors.requirements import refuse_temporary
from shardwork.jobs.executors.sizing import Pool
from shardwork.jobs.messages import RunContext
from shardwork.jobs.monitoring.logs import Terminal
from shardwork.jobs.monitoring.progress import Progress
from shardwork.jobs.output.counts import RowCounts
from shardwork.jobs.output.resume import ResolvedJob, anchored
from shardwork.jobs.output.schema import answer_schema
from shardwork.jobs.output.state import OutputState
from shardwork.jobs.planning import discovery
from shardwork.jobs.planning.prepared_input import unit_size, with_prepared_input
from shardwork.jobs.planning.units import UnitSize

_SHOWN_RESULTS = 3
_TRIES_FOR_A_CALL = 3
_LOPSIDED = 1.25
# A run's first import, and its last writes and Ray's end.
_ENDS_SECONDS = 2
# How much faster than its first calls a run may get, once it has found the endpoint's rate.
_SEARCH_GAIN = 3
_UNMET_QUOTA = "A small sample may not meet the endpoint's quota. A lower one takes longer."
_UNKNOWN_QUOTA = (
    "The endpoint's rate takes some seconds of calls to find, so the run may be much quicker. For "
    "a closer estimate, state backend.rate or raise --sample."
)

_log = logging.getLogger(__name__)


class EstimateOptions(NamedTuple):
    sample: int = 32
    price_per_hour: float | None = None
    price_per_request: float | None = None
    allow_change: bool = False


class Estimate(BaseModel):
    files: int
    bytes: int
    formats: dict[str, int]
    passed_over: dict[str, int]
    landed: int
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
    cost: Range | None = None
    warnings: list[str] = []


def estimate(
    job: Job,
    asked: EstimateOptions,
    terminal: Terminal | None = None,
    start: StartExecutor = start_ray,
) -> Estimate:
    terminal = terminal or Terminal()
    with ExitStack() as stack:
        progress = stack.enter_context(Progress(terminal.stream))
        return _Estimating(anchored(job), asked, progress).carry_out(stack, terminal, start)


class _Estimating:
    def __init__(self, job: Job, asked: EstimateOptions, progress: Progress) -> None:
        self._began, self._asked, self._show = time.monotonic(), asked, progress.stage
        self._output = output = output_of(job, Stores())
        refuse_temporary(output.uri)
        self._show("Listing the input")
        job = with_prepared_input(output.stores, job)
        self._listing = discovery.list_job(output.stores, job)
        output.check_no_foreign_files()
        state = output.load()
        self._before = state if state.parts else OutputState()
        self._resolved = ResolvedJob(job, self._before.stored_job, self._listing.folders)
        self._resolved.refuse_differences(asked.allow_change)
        self._job = self._resolved.job
        self._skew = 1.0
        """How much larger the corpus's recordings are than the sample's."""
        self._census = Census(self._job, output, self._before, self._listing)

    def carry_out(self, stack: ExitStack, terminal: Terminal, start: StartExecutor) -> Estimate:
        census, stores = self._census, self._output.stores
        if not (splits := census.some_splits):
            return self._counted([])
        self._show("Checking the job")
        folder = stack.enter_context(scratch_folder(self._output))
        findings = check(stores, self._resolved, census.new)
        job = self._job.model_copy(update={"backend": findings.backend or self._job.backend})
        cluster, pool = None, None
        if not job.managed:
            self._show("Starting Ray")
            cluster = ClusterSetup(stack.enter_context(start(terminal)), job, findings.memory)
            pool = cluster.gather(stores, f"{folder}/trial", splits, self._show)

        self._show("Counting the rows")
        # A run does this while its workers run.
        paused = time.monotonic()
        census.count(
            unit_size(stores, job, pool, splits) if pool else UnitSize.choose(job, 1, False)
        )
        pool = cluster.pool(census.units) if cluster else None
        work_items = census.sample(
            self._asked.sample, pool.present if pool and not job.endpoint else 1
        )
        self._began += time.monotonic() - paused
        result = self._counted(list(findings.warnings))
        if not work_items:
            return result

        stored_job, rows = findings.stored_job, sum(work.rows for work in work_items)
        if job.task == "transcribe" and not job.reads_records:
            tried = sum(split.size for work in work_items for split in work.splits)
            self._skew = (
                census.bytes_left * rows / max(tried * census.rows, 1) if rows < census.rows else 1
            )
        trial = Trial(
            RunContext(
                job=self._for_trial(job, rows),
                output=self._output,
                schema=stored_job.columns,
                commit=stored_job.commit,
                folder=os.getcwd(),
                staging=folder,
                claim=f"{folder}/trial",
                witnesses=[unit[0] for unit in census.kept[:8]] + splits,
                has_success=True,
                needs=cluster.needs if cluster else None,
            )
        )
        self._show("Trying the sample")
        if cluster and pool:
            trial.run(cluster.executor, pool, work_items, [] if job.endpoint else census.kept)
            self._add_rows(result, trial, answer_schema(job, stored_job.columns).names)
            self._add_time(result, trial, pool)
        else:
            requests = trial.validate(work_items)
            self._add_rows(result, trial, [])
            result.requests = self._for_all(requests, result)
            result.warnings.append(
                "No cloud job was started, so the model's failures and the time are not known."
            )
        self._add_cost(result)
        return result

    def _for_trial(self, job: Job, rows: int) -> Job:
        """Every failure lands, and the calls are bounded and announced before any is made."""
        limits: dict[str, Any] = {
            "max_failure_rate": 1,
            "outage_timeout": min(job.limits.outage_timeout, 30),
        }
        if job.endpoint:
            calls = math.ceil(rows / (job.endpoint.request.batch_size or 1))
            most = min(_TRIES_FOR_A_CALL * calls + 10, job.limits.max_requests or math.inf)
            limits["max_requests"] = most
            _log.info(
                "Trying %s. That makes about %s, and at most %d with retries and long rows.",
                *(counted(rows, "row"), counted(calls, "paid call"), most),
            )
        else:
            _log.info("Trying %s. That makes no paid call.", counted(rows, "row"))
        return job.model_copy(update={"limits": job.limits.model_copy(update=limits)})

    def _counted(self, warnings: list[str]) -> Estimate:
        census = self._census
        return Estimate(
            files=census.files,
            bytes=census.bytes,
            formats=dict(census.formats.most_common(20)),
            passed_over=dict(self._listing.passed_over),
            landed=self._before.counts.rows,
            rows=census.rows,
            warnings=warnings + census.warnings,
        )

    def _add_rows(self, result: Estimate, trial: Trial, answers: list[str]) -> None:
        table = pa.concat_tables(trial.tables)
        counts, result.warnings = RowCounts.of(table), result.warnings + trial.warnings
        result.sampled, result.examples = counts.rows, counts.examples
        result.rows = max(result.rows, counts.rows)
        result.failed = forecast.failures(counts.failed, counts.rows, result.rows)
        result.failures = {
            c: forecast.failures(n, counts.rows, result.rows) for c, n in counts.causes.items()
        }
        if counts.failure_rate > self._job.limits.max_failure_rate:
            result.warnings.append(
                f"{counts.failure_rate:.0%} of the sample failed, which is above "
                f"limits.max_failure_rate ({self._job.limits.max_failure_rate:g})."
            )
        shown = {"transcribe": ["text"], "detect": ["detections"]}.get(self._job.task, answers)
        for row in table.filter(pc.is_null(table["error"]))[
            : _SHOWN_RESULTS * bool(answers)
        ].to_pylist():
            if self._job.task == "detect":
                row["detections"] = labels_of(row["detections"])
            result.results.append({name: clipped(row[name], 200) for name in ("id", *shown)})
        if self._job.task == "transcribe" and (seconds := pc.sum(table["duration"]).as_py()):
            result.audio_hours = seconds / counts.rows * result.rows * self._skew / 3600

    def _add_time(self, result: Estimate, trial: Trial, pool: Pool) -> None:
        if endpoint := self._job.endpoint:
            pace = forecast.endpoint_pace(trial.timed, trial.usage, endpoint.ceilings, pool)
            result.sample_requests = trial.usage.requests
            result.requests = self._for_all(trial.usage.requests - trial.usage.throttled, result)
            result.warnings.append(_UNKNOWN_QUOTA if pace.is_floor else _UNMET_QUOTA)
        else:
            pace = forecast.local_pace(trial.timed, pool)
        timed = sum(receipt.processed.rows for receipt in trial.timed)
        starting = trial.began - self._began + _ENDS_SECONDS
        working = result.rows / pace.rows_a_second
        result.seconds = Range.around(working, timed, starting)
        # Short clips cost by the row, so bytes count only where the sample has missed long ones.
        if self._skew > _LOPSIDED and not endpoint:
            low, result.seconds = (
                result.seconds.low,
                Range.around(working * self._skew, timed, starting),
            )
            result.seconds.low = low
        if pace.is_floor:
            result.seconds.low = starting + (result.seconds.low - starting) / _SEARCH_GAIN
        result.workers, result.limited_by = pool.present, pace.limit

    def _for_all(self, requests: int, result: Estimate) -> Range:
        """Only rows that fail early, are cut up or share a request make this uncertain."""
        expected = requests / result.sampled * result.rows
        doubt = 1 + (result.sampled < result.rows) / math.sqrt(result.sampled) / 2
        return Range(low=expected / doubt, expected=expected, high=expected * doubt)

    def _add_cost(self, result: Estimate) -> None:
        hourly, each = self._asked.price_per_hour, self._asked.price_per_request
        if hourly is not None and result.seconds:
            result.cost = result.seconds.scaled(hourly / 3600)
        if each is not None and result.requests:
            result.cost = result.requests.scaled(each, result.cost)
        elif each is not None:
            result.warnings.append(
                "This job makes no requests, so --price-per-request adds nothing."
            )
