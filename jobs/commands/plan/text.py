"""An estimate as the lines that a person reads."""

from collections.abc import Callable, Iterator
from datetime import timedelta

from rich.filesize import decimal

from shardwork.connectors.listing import describe_skipped
from shardwork.connectors.text import counted, money
from shardwork.jobs.commands.plan.estimate import Estimate
from shardwork.jobs.commands.plan.forecast import Range


def estimate_lines(found: Estimate) -> Iterator[str]:
    yield from _corpus(found)
    if found.failed:
        yield from _sample(found, found.failed)
    if found.requests:
        yield f"Requests:  {_range(found.requests)}"
    if found.input_tokens and found.output_tokens:
        yield f"Tokens:    {_range(found.input_tokens)} in, {_range(found.output_tokens)} out"
    if found.seconds and found.workers:
        workers = counted(found.workers, "worker")
        time = _range(found.seconds, _duration)
        yield f"Time:      {time} on {workers}, limited by {found.limited_by}"
    if found.cost:
        yield f"Cost:      {_range(found.cost, money)}"
    elif found.seconds:
        yield "Cost:      give backend.price, --price-per-hour or --price-per-request"
    yield from (f"Warning: {warning}" for warning in found.warnings)


def _corpus(found: Estimate) -> Iterator[str]:
    formats = ", ".join(f"{count:,} {name}" for name, count in found.formats.items())
    yield f"Corpus:    {counted(found.files, 'file')}, {decimal(found.bytes)} ({formats})"
    if found.passed_over:
        yield f"           Skipped: {describe_skipped(found.passed_over)}"
    to_do = counted(found.rows, "row") if found.rows else "nothing"
    if hours := found.audio_hours:
        digits = 2 if hours < 10 else 0
        to_do += f", with about {hours:,.{digits}f} hours of audio"
    if found.landed:
        to_do += f" ({found.landed:,} done already)"
    yield f"To do:     {to_do}"


def _sample(found: Estimate, failed: Range) -> Iterator[str]:
    calls = f", in {counted(found.sample_requests, 'call')}" if found.sample_requests else ""
    yield f"Tried:     {counted(found.sampled, 'row')}{calls}"
    for row in found.results:
        values = ", ".join(f"{name}: {value}" for name, value in row.items() if name != "id")
        yield f"           {row['id']}: {values}"
    yield f"Failures:  {_range(failed)}"
    for cause, count in found.failures.items():
        yield f"           {cause}: {_range(count)}, such as {found.examples[cause]}"


def _range(span: Range, as_text: Callable[[float], str] = "{:,.0f}".format) -> str:
    low, expected, high = map(as_text, (span.low, span.expected, span.high))
    return expected if low == high else f"about {expected} ({low} to {high})"


def _duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))
