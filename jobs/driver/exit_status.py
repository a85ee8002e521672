"""Why a run that did all the work it could still does not exit 0."""

from collections.abc import Callable, Collection, Mapping

from shardwork.connectors import uris
from shardwork.connectors.text import abbreviated_list
from shardwork.jobs.errors import ShardworkError, Stopped, TooManyFailures
from shardwork.jobs.output.counts import RowCounts


def for_changes(
    midway: Collection[str], blocked: Collection[str], *, can_keep: bool
) -> ShardworkError | None:
    """The error for files that changed `midway`, or whose change has `blocked` the run."""
    if midway:
        return Stopped(f"These files changed while being read: {_names(midway)}. Run again.")
    if not blocked:
        return None
    choice = "since a changed record file cannot be read on from where it was left"
    if can_keep:
        choice = "to `keep` to accept the rows as they are, or to `by_id` for a manifest's new ids"
    return Stopped(
        f"These files changed after their rows were written: {_names(blocked)}. Run the job with "
        f"input.on_change set to `replace` to redo their rows, {choice}."
    )


def for_unread(files: Mapping[str, str]) -> ShardworkError | None:
    """The error for record files that could not be read on, each with its reason."""
    if not files:
        return None
    return Stopped(
        f"These files could not be read to their end, so their other rows stay pending: "
        f"{_names(files)}. {next(iter(files.values()))}\nRun again. The unread part of a file that "
        "is gone by then, while other input is left, is written as `missing`."
    )


def for_failures(
    processed: RowCounts, last_run: Callable[[], RowCounts], max_rate: float
) -> ShardworkError | None:
    """The error for too many failures: in this call or, if it ran nothing, in the last that did."""
    judged, whose = (processed, "this call's") if processed.rows else (last_run(), "the last run's")
    if judged.failure_rate <= max_rate:
        return None
    return TooManyFailures(
        f"{judged.failure_rate:.1%} of {whose} rows failed, "
        f"above limits.max_failure_rate ({max_rate:g})."
    )


def _names(files: Collection[str]) -> str:
    return abbreviated_list([uris.display(uri) for uri in sorted(files)])
