"""An estimate as the lines that a person reads."""

from collections.abc import Callable, Iterator
from datetime import timedelta

from rich.filesize import decimal

from shardwork.connectors.listing import describe_skipped
from shardwork.connectors.text import counted
from shardwork.jobs.commands.plan.estimate import Estimate
from shardwork.jobs.commands.plan.forecast import Range


def of_estimate(found: Estimate) -> Iterator[str]:
    formats = ", ".join(f"{count:,} {name}" for name, count in found.formats.items())
    yield f"Corpus:    {counted(found.files, 'file')}, {decimal(found.bytes)} ({formats})"
    if found.passed_over:
        yield f"           Skipped: {describe_skipped(found.passed_over)}"
    hours = found.audio_hours
    audio = f", with about {hours:,.{2 if hours < 10 else 0}f} hours of audio" if hours else ""
    landed = f" ({found.landed:,} have landed)" * bool(found.landed)
    yield f"To do:     {counted(found.rows, 'row') if found.rows else 'nothing'}{audio}{landed}"
    if found.failed:
        calls = f", in {counted(found.sample_requests, 'call')}" * bool(found.sample_requests)
        yield f"Tried:     {counted(found.sampled, 'row')}{calls}"
        for row in found.results:
            yield f"           {row['id']}: " + ", ".join(
                f"{name}: {value}" for name, value in row.items() if name != "id"
            )
        yield f"Failures:  {_span(found.failed)}"
    for cause, count in found.failures.items():
        yield f"           {cause}: {_span(count)}, such as {found.examples[cause]}"
    if found.requests:
        yield f"Requests:  {_span(found.requests)}"
    if found.seconds and found.workers:
        time = _span(found.seconds, lambda seconds: str(timedelta(seconds=round(seconds))))
        workers = counted(found.workers, "worker")
        yield f"Time:      {time} on {workers}, limited by {found.limited_by}"
    if found.cost:
        cost = _span(found.cost, lambda cost: format(cost, ",.2f" if cost >= 0.1 else ".2g"))
        yield f"Cost:      {cost}"
    elif found.seconds:
        yield "Cost:      give --price-per-hour or --price-per-request"
    yield from (f"Warning: {warning}" for warning in found.warnings)


def _span(span: Range, shown: Callable[[float], str] = "{:,.0f}".format) -> str:
    low, expected, high = map(shown, (span.low, span.expected, span.high))
    return expected if low == high else f"about {expected} ({low} to {high})"
