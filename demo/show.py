"""Prints the rows of a `transcribe` output."""

import sys

import pyarrow.parquet as pq
from rich.console import Console
from rich.table import Table
from rich.text import Text

table = Table("id", "seconds", "language", "text, or why there is none")
for row in pq.read_table(sys.argv[1]).sort_by("id").to_pylist():
    if row["error"]:
        table.add_row(
            Text(row["id"]), "", "", Text(f"{row['error']}: {row['error_message']}", "red")
        )
    else:
        table.add_row(Text(row["id"]), f"{row['duration']:.1f}", row["language"], Text(row["text"]))
Console().print(table)
