"""What `compare` prints without `--json`."""

from collections.abc import Iterator

from shardwork.connectors.text import counted
from shardwork.jobs.commands.compare.compare import ComparedOutput, Comparison
from shardwork.jobs.commands.review.pages import number, percent
from shardwork.jobs.commands.scoring.accuracy import AccuracyChange


def comparison_lines(result: Comparison) -> Iterator[str]:
    yield f"A: {_output_line(result.a)}"
    yield f"B: {_output_line(result.b)}"
    rows = counted(result.both_succeeded, "row")
    share = percent(result.agreement)
    yield f"They agree on {result.agreeing:,} of the {rows} that both answered ({share})."
    if result.mean_cosine is not None:
        yield f"Their mean cosine is {result.mean_cosine:.4f}."
    if result.speedup:
        yield f"B ran at {result.speedup:.2f} times the speed of A."
    yield f"B fixed {counted(result.fixed, 'row')}, and {result.newly_failed:,} newly failed."
    for row in result.newly_failed_examples:
        yield f"  {row['id']}: {row['error']}: {row['error_message']}"
    if result.accuracy:
        yield from _accuracy_lines(result.accuracy)
    if result.largest_differences:
        yield "The largest differences:"
    for row in result.largest_differences:
        yield f"  {row['id'][:200]}"
        yield f"    A: {row['a']}"
        yield f"    B: {row['b']}"
    for warning in result.warnings:
        yield f"Warning: {warning}"
    if result.page:
        yield f"Wrote {result.page}."


def _output_line(output: ComparedOutput) -> str:
    facts = [counted(output.rows, "row"), f"{output.failed:,} failed"]
    if output.only_here:
        facts.append(f"{output.only_here:,} only here")
    if output.rows_per_second:
        facts.append(f"{number(output.rows_per_second)} rows/s")
    return f"{output.output} ({output.model}): {', '.join(facts)}."


def _accuracy_lines(accuracy: AccuracyChange) -> Iterator[str]:
    old, new = percent(accuracy.a, ".2f"), percent(accuracy.b, ".2f")
    line = f"{accuracy.metric} went from {old} to {new}"
    if accuracy.change is not None:
        line += f": {100 * accuracy.change:+.2f} points"
    if accuracy.interval:
        low, high = accuracy.interval
        line += f" (95%: {100 * low:+.2f} to {100 * high:+.2f})"
    yield f"{line}."
    in_a, in_b = accuracy.failed
    rows = counted(accuracy.rows, "row")
    yield f"That is on {rows}, of which {in_a:,} failed in A and {in_b:,} in B."
    yield accuracy.method
