"""What `report` prints without `--json`."""

from collections.abc import Iterator
from typing import Any

from shardwork.connectors.text import counted
from shardwork.jobs.commands.review.pages import percent
from shardwork.jobs.summary import Summary


def report_lines(result: dict[str, Any]) -> Iterator[str]:
    rows = counted(result["rows"], "row")
    yield f"Wrote {result['report']}: {rows}, {result['failed']:,} failed."
    if len(result["versions"]) > 1:
        for version, count in result["versions"].items():
            yield f"  {count:>7,} by {version}"
    if spending := Summary.model_validate(result).spending():
        yield spending
    if accuracy := result["accuracy"]:
        value = percent(accuracy["value"], ".2f")
        rows = counted(accuracy["rows"], "row")
        yield f"{accuracy['metric']} {value} on {rows}, of which {accuracy['failed']:,} failed."
        yield accuracy["method"]
