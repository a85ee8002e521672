"""A summary as the few lines that a person reads."""

import shlex
from collections.abc import Iterator
from datetime import timedelta

from shardwork.connectors.listing import describe_skipped
from shardwork.connectors.text import abbreviated_list, counted
from shardwork.jobs.monitoring.logs import printable
from shardwork.jobs.summary import Summary

_BOTTLENECKS = {
    "model": "the model, which was idle {idle:.0%} of the time",
    "endpoint": "the endpoint, or its rate limit",
    "listing": "listing the input. The model was idle {idle:.0%} of the time",
    "reading": "reading and decoding. The model was idle {idle:.0%} of the time",
    "writing": "writing parts. The model was idle {idle:.0%} of the time",
    "scheduling": "scheduling. The model was idle {idle:.0%} of the time",
}


def summary_text(summary: Summary) -> str:
    return "\n".join(map(printable, _lines(summary)))


def rate_text(summary: Summary) -> str:
    if not summary.rate:
        return "no rows in this run yet"
    rate = f"{summary.rate:,.{int(summary.rate < 100)}f} rows/s"
    if summary.seconds_left is None:
        return f"{rate}, still listing"
    return f"{rate}, {timedelta(seconds=round(summary.seconds_left))} left"


def _lines(summary: Summary) -> Iterator[str]:
    yield summary.headline()
    if summary.rate:
        yield f"Rate: {rate_text(summary)}."
    if len(summary.versions) > 1:
        yield "Rows by model version:"
        for version, count in summary.versions.items():
            yield f"  {count:>7,} by {version}"
    yield from _about_the_run(summary)
    yield from _next_steps(summary)


def _about_the_run(summary: Summary) -> Iterator[str]:
    if summary.processed:
        took = timedelta(seconds=round(summary.seconds))
        yield f"This run did {counted(summary.processed, 'row')} in {took}."
    elif summary.seconds and not summary.error:
        yield "There was nothing to do."
    if summary.requests:
        yield f"It sent {counted(summary.requests, 'request')} ({summary.throttled:,} throttled)."
    if spending := summary.spending():
        yield spending
    if summary.truncated:
        yield f"It truncated {counted(summary.truncated, 'text')} to the model's length."
    if summary.bottleneck and summary.model_idle is not None:
        yield f"Bottleneck: {_BOTTLENECKS[summary.bottleneck].format(idle=summary.model_idle)}."
    if summary.limited_by:
        yield summary.limited_by
    if summary.passed_over:
        yield f"Skipped: {describe_skipped(summary.passed_over)}."
    if summary.changed:
        yield f"Changed in the input: {abbreviated_list(summary.changed)}."
    if summary.removed:
        removed = abbreviated_list(summary.removed)
        yield f"Gone from the input (their existing rows stay): {removed}."


def _next_steps(summary: Summary) -> Iterator[str]:
    for cause, count in summary.causes.items():
        yield f"  {count:>7,} {cause}, such as {summary.examples[cause]}"
    if summary.failed:
        yield f"List the failed rows:  shardwork failures {shlex.quote(summary.output)}"
        yield f"Run them again:        shardwork retry {shlex.quote(summary.output)}"
    if not (summary.complete or summary.running):
        how = (
            ", with any --limit raised or left out" if summary.seconds and not summary.error else ""
        )
        what = "the job, or its retry," if summary.failed and not summary.pending else "the job"
        yield f"To do the rest, run {what} again{how}. Existing rows are not run again."
    if summary.log and (summary.error or summary.failed):
        yield f"Log: {summary.log}"
