"""What `verify`, `report`, `compare` and `export` print for a person."""

from collections.abc import Iterator
from typing import Any

from shardwork.connectors.text import counted
from shardwork.jobs.commands.compare.compare import Comparison
from shardwork.jobs.commands.export.export import Exported
from shardwork.jobs.commands.review.pages import number, percent
from shardwork.jobs.commands.verify.verify import ASIDE, Verdict

_CLEARED = ("unreadable", "schema", "foreign", "rows", "stray")


def of_verdict(verdict: Verdict) -> Iterator[str]:
    sound = f"{counted(verdict.rows, 'row')} in {counted(verdict.parts, 'sound part')}"
    if verdict.ok:
        sure = " Each row is there once, and the corpus is as it was planned."
        yield f"Whole: {verdict.output} has {sound}.{sure * (not verdict.warnings)}"
    else:
        yield f"{counted(len(verdict.faults), 'fault')} in {verdict.output}, which has {sound}:"
    yield from (f"  {fault.kind}: {fault.message}" for fault in verdict.faults)
    yield from (f"Warning: {warning}" for warning in verdict.warnings)
    if verdict.repaired:
        yield f"Moved {counted(len(verdict.repaired), 'file')} to {verdict.output}/{ASIDE}."
    elif any(fault.kind in _CLEARED for fault in verdict.faults):
        yield "To clear the damage away, run this again with --repair."
    if any(fault.kind != "stray" for fault in verdict.faults):
        yield "To make the output whole, run the job again."


def of_report(report: dict[str, Any]) -> Iterator[str]:
    rows = counted(report["rows"], "row")
    yield f"Wrote {report['report']}, of {rows} ({report['failed']:,} failed)."
    if scored := report["accuracy"]:
        value, rows = percent(scored["value"], ".2f"), counted(scored["rows"], "row")
        yield f"{scored['metric']} {value} on {rows}, of which {scored['failed']:,} failed."
        yield scored["method"]


def of_comparison(result: Comparison) -> Iterator[str]:
    for name, side in (("A", result.a), ("B", result.b)):
        speed = f", {number(side.rows_per_second)} rows/s" if side.rows_per_second else ""
        alone = f", {side.only_here:,} only here" * bool(side.only_here)
        rows = f"{counted(side.rows, 'row')}, {side.failed:,} failed"
        yield f"{name}: {side.output} ({side.model}): {rows}{alone}{speed}."
    both, share = counted(result.both_succeeded, "row"), percent(result.agreement)
    yield f"They agree on {result.agreeing:,} of the {both} that both answered ({share})."
    if result.speedup:
        yield f"B ran at {result.speedup:.2f} times the speed of A."
    yield f"B mended {counted(result.mended, 'row')}, and {result.newly_failed:,} newly failed."
    for row in result.newly_failed_examples:
        yield f"  {row['id']}: {row['error']}: {row['error_message']}"
    if change := result.accuracy:
        points = "" if change.change is None else f": {100 * change.change:+.2f} points"
        if change.interval:
            points += " (95%: {:+.2f} to {:+.2f})".format(*(100 * end for end in change.interval))
        old, new = percent(change.a, ".2f"), percent(change.b, ".2f")
        yield f"{change.metric} went from {old} to {new}{points}."
        failed = "{:,} failed in A and {:,} in B".format(*change.failed)
        yield f"That is on {counted(change.rows, 'row')}, of which {failed}."
        yield change.method
    if result.largest_differences:
        yield "The largest differences:"
    for row in result.largest_differences:
        yield from (f"  {row['id'][:200]}", f"    A: {row['a']}", f"    B: {row['b']}")
    yield from (f"Warning: {warning}" for warning in result.warnings)
    if result.page:
        yield f"Wrote {result.page}."


def of_export(result: Exported) -> Iterator[str]:
    files, rows = counted(result.files, "file"), counted(result.rows, "row")
    yield f"Wrote {files} from {rows} to {result.destination}."
    yield from (f"Left out, as a {reason}: {count:,}." for reason, count in result.left_out.items())
    yield from (f"Warning: {warning}" for warning in result.warnings)
