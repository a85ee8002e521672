"""What `verify` prints without `--json`."""

from collections.abc import Iterator

from shardwork.connectors.text import counted
from shardwork.jobs.commands.verify.verify import SET_ASIDE_FOLDER, VerifyResult

_REPAIRABLE = ("unreadable", "schema", "foreign", "rows", "stray")


def verify_lines(result: VerifyResult) -> Iterator[str]:
    contents = f"{counted(result.rows, 'row')} in {counted(result.parts, 'valid file')}"
    if result.ok:
        yield f"OK: {contents} at {result.output}."
        if not result.warnings:
            yield "Each row is there exactly once, and the corpus has not changed."
    else:
        yield f"{counted(len(result.faults), 'fault')} in {result.output}, which has {contents}:"
    for fault in result.faults:
        yield f"  {fault.kind}: {fault.message}"
    for warning in result.warnings:
        yield f"Warning: {warning}"
    if result.repaired:
        files = counted(len(result.repaired), "file")
        yield f"Moved {files} to {result.output}/{SET_ASIDE_FOLDER}."
    elif any(fault.kind in _REPAIRABLE for fault in result.faults):
        yield "To move the damaged files aside, run this again with --repair."
    if any(fault.kind != "stray" for fault in result.faults):
        yield "To complete the output, run the job again."
