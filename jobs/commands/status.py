"""Read-only views of an output, for `status`, `failures` and `retry`."""

from collections.abc import Iterator, Sequence
from typing import get_args

from shardwork.connectors.errors import Cause, SetupError
from shardwork.connectors.parts import JOB
from shardwork.jobs.commands.watch import recent_rate
from shardwork.jobs.config.job import Job
from shardwork.jobs.config.load import build_job, read_job
from shardwork.jobs.output.reader import is_running, open_output, output_at
from shardwork.jobs.output.resume import missing_secrets
from shardwork.jobs.output.versions import rows_by_version
from shardwork.jobs.summary import Summary


def status(location: str) -> Summary:
    """The counts of an output's committed rows, and whether a run is writing it."""
    output = open_output(location)
    output.require_job_file()
    state = output.load()
    summary = output.summary(state)
    summary.versions = rows_by_version(output, state)
    summary.running = is_running(output)
    if summary.running and (rate := recent_rate(output, state)):
        summary.rate = round(rate, 3)
        summary.seconds_left = round(summary.pending / rate, 1) if state.plan.listed else None
    return summary


def checked_causes(causes: Sequence[str]) -> Sequence[str]:
    causes = [causes] if isinstance(causes, str) else causes
    if unknown := set(causes) - set(get_args(Cause)):
        raise SetupError(f"causes: {unknown.pop()} is not one of {', '.join(get_args(Cause))}.")
    return causes


def failed_rows(location: str, causes: Sequence[str]) -> Iterator[dict[str, str]]:
    """The rows that failed with one of these causes, or with any cause if none is given."""
    output = open_output(location)
    output.require_job_file()
    return (row for _, rows in output.failures(output.load(), causes) for row in rows)


def is_job_file(location: str) -> bool:
    output = output_at(location)
    return bool(not output.stores.stat(output.own(JOB)) and output.stores.stat(output.uri))


def job_to_retry(location: str, overrides: Sequence[str]) -> Job:
    """The job in a job file, or the one that an output was made with."""
    if is_job_file(location):
        return read_job(location, overrides)
    stored_job = output_at(location).require_job_file()
    job = build_job({**stored_job.nested_settings(), "output": location}, overrides)
    if missing := missing_secrets(job, stored_job):
        raise SetupError(
            f"The output does not store the secrets in {', '.join(missing)}. Give `retry` "
            "the job file, or give them with --set."
        )
    return job
