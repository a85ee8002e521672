"""The preflight that `run`, `retry` and `plan` share: every check that comes before any work."""

import logging
import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import dataclass, field

import pyarrow as pa

from shardwork.connectors import uris
from shardwork.connectors.errors import FatalError, SetupError
from shardwork.connectors.formats.base import Split
from shardwork.connectors.listing import Listing
from shardwork.connectors.stores.client import Stores
from shardwork.connectors.stores.driver import Entry
from shardwork.inference.models.cpu import this_cpu
from shardwork.inference.pinned_files import FilesPin
from shardwork.inference.steps.base import StepPins
from shardwork.inference.steps.chain import Steps
from shardwork.inference.user_code import code_digest, module_of
from shardwork.jobs.config.job import (
    Job,
    build_backend,
    build_steps,
    objects_of,
    with_absolute_paths,
)
from shardwork.jobs.config.stores import stores_for
from shardwork.jobs.driver.field_checks import check_partitions, field_warnings, sample_fields
from shardwork.jobs.executors.base import Executor
from shardwork.jobs.executors.choice import start_executor
from shardwork.jobs.executors.cluster import ClusterSetup
from shardwork.jobs.monitoring.logs import Terminal
from shardwork.jobs.output.format import StoredJob
from shardwork.jobs.output.relocation import has_moved_unchanged, refuse_other_moves, relocate
from shardwork.jobs.output.resume import ResolvedJob
from shardwork.jobs.output.schema import output_schema, stored_kept_types
from shardwork.jobs.output.state import OutputFolder, OutputState
from shardwork.jobs.planning import discovery
from shardwork.jobs.planning.prepared import with_prepared_input
from shardwork.jobs.planning.upstream import with_upstream

# Where Ray unpacks the working directory of a job.
_RAY_JOB_FOLDER = "/runtime_resources/working_dir_files/"

StartExecutor = Callable[[Job, Terminal], AbstractContextManager[Executor]]

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Runtime:
    """What a command runs with, apart from its job. Tests pass their own."""

    terminal: Terminal = field(default_factory=Terminal)
    start_executor: StartExecutor = start_executor
    stores: Stores = field(default_factory=Stores)
    """Brings the tunables and the store drivers."""


class Preflight:
    """The checks, as steps in the order of its methods. None of them changes the output.

    Each step completes `job` a little further.
    """

    def __init__(self, job: Job, runtime: Runtime, show: Callable[[str], None]) -> None:
        self.job = with_absolute_paths(job)
        self.output = OutputFolder(
            stores_for(self.job, runtime.stores), uris.redact(self.job.output)
        )
        self.listing: Listing | None = None
        self.warnings: list[str] = []
        self.input_schema: pa.Schema | None = None
        self._runtime = runtime
        self._show = show
        self._resolved: ResolvedJob | None = None
        self._allow_change = False
        self._pins: dict[str, FilesPin] | None = None
        self._worker_memory = 0
        self._upstream: str | None = None

    @property
    def folders(self) -> Sequence[str]:
        """The input's folders, once they have been listed."""
        return self.listing.folders if self.listing else ()

    def open_input(self) -> Listing:
        """Check that the input exists and that the output is ours, and begin the listing."""
        _check_not_temporary(self.output.uri)
        self._show("Listing the input")
        self.job, self._upstream = with_upstream(self.output.stores, self.job)
        self.job = with_prepared_input(self.output.stores, self.job)
        self.listing = discovery.list_job(self.output.stores, self.job)
        self.output.check_no_foreign_files()
        return self.listing

    def open_for_retry(self) -> None:
        """Open the input for a retry, which lists nothing. It replaces `open_input`."""
        _check_not_temporary(self.output.uri)
        self.job, self._upstream = with_upstream(self.output.stores, self.job)
        was_prepared = self.output.require_job_file().settings["input.prepared"]
        if was_prepared and not self.job.input.prepared:
            self.job = with_prepared_input(self.output.stores, self.job)
        self.output.check_no_foreign_files()

    def resolve(self, before: OutputState, *, allow_change: bool) -> ResolvedJob:
        """Check the job against the output's earlier runs, and take on their defaults."""
        earlier, counts = before.stored_job, before.counts
        has_success = counts.rows > counts.failed
        if earlier and earlier.upstream != self._upstream:
            raise SetupError(
                "input.output: this output was made from another input, or from one that has been "
                "overwritten since. Use another output, or --overwrite."
            )
        self._resolved = ResolvedJob(self.job, earlier, self.folders, has_success=has_success)
        self._resolved.upstream = self._upstream
        self._allow_change = allow_change
        self.job = self._resolved.job
        if earlier and earlier.files:
            # A run with nothing to do needs no model. Any other meets the error in `check_job`.
            with suppress(SetupError, FatalError):
                self._pin_files(self.output.stores.with_attempts(3))
        if earlier and "input.root" in self._resolved.differences:
            relocate(self.output.stores, before.plan, earlier, self.job.input.root)
            if has_moved_unchanged(self.output.stores, before.plan, earlier.settings["input.root"]):
                self._resolved.accept("input.root")
        if self.listing and self.job.reads_records:
            discovery.check_same_fallback(self.listing, before.plan.spread(1))
        root = self.job.input.root
        if root and self.listing and self._resolved.reads_elsewhere:
            refuse_other_moves(self.output.stores, before.plan, root, self.listing.first_files)
        self._resolved.check_differences(allow_change=allow_change)
        return self._resolved

    def check_job(self, new_files: Sequence[Entry], to_run: Sequence[Split]) -> StoredJob:
        """Check the input's fields, the backend and the columns. Returns the job to store.

        `to_run` is a sample of the work, whose fields a changed setting is checked against.
        """
        assert self._resolved
        job, earlier, stores = self.job, self._resolved.earlier, self.output.stores
        self._show("Checking the job")
        changed = self._resolved.differences if earlier else None
        planned = (Entry(split.uri, split.size, split.version) for split in to_run if changed)
        sampled = new_files or list(dict.fromkeys(planned))
        seen, keys = sample_fields(stores.with_attempts(3), job, sampled, changed)
        if not earlier:
            check_partitions(job, new_files)
        if self._pins is None:
            self._pin_files(stores)
            self._resolved.check_differences(allow_change=self._allow_change)
        pinned = job.backend.with_pins(self._pins or {}).with_precision(self._resolved.precision)
        job = self.job = job.model_copy(update={"backend": pinned})
        steps = build_steps(job, stores, pins=StepPins(self._resolved.step_commits))
        step_columns = steps.check(job.limits.row_timeout)
        self._resolved.step_commits = steps.commits()
        backend = build_backend(job, stores).check(self._resolved.pin)
        edits = self._resolved.record_code(_code_digests(job, steps))
        kept_types: dict[str, pa.DataType]
        if earlier:
            kept_types = stored_kept_types(earlier, job)
            keys = {name.removeprefix("input_") for name in earlier.full_columns.names}
        else:
            kept_types = discovery.kept_types(stores, job, new_files)
        schema = output_schema(job, kept_types, [*backend.columns, *step_columns], keys)
        self._resolved.check_columns(schema)

        self.warnings = [*edits, *field_warnings(job, backend.input_schema, seen, sampled)]
        self.input_schema = backend.input_schema
        self._worker_memory = backend.memory
        if backend.settings:
            self.job = job.model_copy(update={"backend": backend.settings})
        return self._resolved.to_store(schema, backend.pin)

    def start_cluster(self, stack: ExitStack, claim: str, sample: Sequence[Split]) -> ClusterSetup:
        """Start the executor, which `stack` will stop, and check its nodes.

        `claim` is an object in the output, and `sample` some of the input.
        """
        self._show("Starting the executor")
        runtime = self._runtime
        executor = stack.enter_context(runtime.start_executor(self.job, runtime.terminal))
        cluster = ClusterSetup(executor, self.job, self._worker_memory)
        cluster.prepare(self.output.stores, claim, sample, self._show)
        return cluster

    def choose_precision(self, stored_job: StoredJob, cluster: ClusterSetup) -> StoredJob:
        """The job to store, once it is known whether the workers have GPUs."""
        assert self._resolved
        gpu = bool(cluster.pool().gpus)
        precision = build_backend(self.job, self.output.stores).precision(stored_job.commit, gpu)
        if precision and self._resolved.precision is None:
            backend = self.job.backend.with_precision(precision)
            self.job = self.job.model_copy(update={"backend": backend})
            stored_job = stored_job.model_copy(update={"precision": precision})
        if precision:
            _log.info(
                "Precision: %s.",
                precision if gpu or cluster.executor.can_grow else this_cpu().describe(precision),
            )
        return stored_job

    def _pin_files(self, stores: Stores) -> None:
        assert self._resolved
        if files := build_backend(self.job, stores).files() + build_steps(self.job, stores).files():
            self._show("Reading the model's files")
        self._pins = self._resolved.pin_files(files)


def _code_digests(job: Job, steps: Steps) -> dict[str, str]:
    """Those of the user's code, by the setting that names it."""
    objects = objects_of(job)
    own_class = getattr(job.backend, "class_", None)
    of_backend = [own_class] if own_class in objects else build_backend(job).profile.modules
    names = {"backend": list(of_backend), "clean": [], "steps": []}
    for step, context in steps:
        if reference := step.reference:
            name = reference if reference in objects else module_of(reference)
            names[context.name.partition(".")[0]].append(name)
    return {key: code_digest(some, os.getcwd(), objects) for key, some in names.items() if some}


def _check_not_temporary(output: str) -> None:
    path = output.removeprefix(uris.LOCAL)
    if uris.scheme(output) == "file" and _RAY_JOB_FOLDER in os.path.realpath(path) + "/":
        raise SetupError(
            f"output: {path} is inside the Ray job's temporary working folder, which Ray deletes. "
            "Use a bucket, or an absolute path that every node mounts."
        )
