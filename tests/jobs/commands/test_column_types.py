"""The commands that read an output take every type of column that a class can declare."""

import json
from datetime import datetime
from decimal import Decimal
from uuid import UUID

import numpy as np
import pyarrow as pa
import pytest

from shardwork.jobs.commands.compare.compare import compare
from shardwork.jobs.commands.export.export import export
from shardwork.jobs.commands.report.report import report
from tests.support.harness import echo_job, numbered, put, run

TENSOR = pa.fixed_shape_tensor(pa.float32(), [2, 2])
COLUMNS = {
    "uuid": (pa.uuid(), lambda n: UUID(int=n)),
    "json": (pa.json_(), lambda n: json.dumps({"n": n})),
    "tensor": (TENSOR, lambda n: np.full((2, 2), n, np.float32)),
    "bool8": (pa.bool8(), bool),
    "half": (pa.float16(), float),
    "decimal": (pa.decimal256(50, 2), Decimal),
    "view": (pa.string_view(), str),
    "bytes_view": (pa.binary_view(), lambda n: b"\xff" * n),
    "label": (pa.dictionary(pa.int8(), pa.string()), str),
    "map": (pa.map_(pa.int32(), pa.binary()), lambda n: {n: b"\xff"}),
    "list_view": (pa.list_view(pa.int8()), lambda n: [n]),
    "seconds": (pa.timestamp("s"), lambda n: datetime(2024, 1, 1 + n)),
}


class Typed:
    """Row 1 has `number` in each column, row 2 has nulls, and row 3 fails if `number` is 0."""

    columns = pa.schema([(name, type) for name, (type, _) in COLUMNS.items()])

    def __init__(self, number):
        self.number = number

    def __call__(self, batch):
        assert self.number or all(record["id"] != "3" for record in batch)
        numbers = [{"1": self.number, "2": None}.get(record["id"], 7) for record in batch]
        return [
            {} if n is None else {name: make(n) for name, (_, make) in COLUMNS.items()}
            for n in numbers
        ]


@pytest.fixture
def outputs(tmp_path):
    put(tmp_path / "in/a.jsonl", numbered(4))
    for number in (0, 1):
        backend = {"type": "python", "class": f"{__name__}:Typed", "options": {"number": number}}
        limits = {"max_failure_rate": 1}
        summary = run(
            echo_job(tmp_path, backend=backend, output=f"{tmp_path}/{number}", limits=limits)
        )
        assert summary.succeeded == 3 + number, summary.examples
    return f"{tmp_path}/0", f"{tmp_path}/1"


def test_compare_finds_the_one_row_that_differs_in_every_column(outputs, tmp_path):
    result = compare(*outputs, to=f"{tmp_path}/page.html")
    assert (result.both_succeeded, result.agreeing, result.fixed) == (3, 2, 1)
    assert [row["id"] for row in result.largest_differences] == ["1"]
    assert compare(outputs[0], outputs[0]).agreement == 1


@pytest.mark.parametrize("format", ["jsonl", "csv", "parquet"])
def test_export_writes_every_row(outputs, tmp_path, format):
    assert export(outputs[0], f"{tmp_path}/rows.{format}").rows == 4
    if format != "parquet":
        assert str(UUID(int=7)) in (tmp_path / f"rows.{format}").read_text()


def test_report_counts_every_row(outputs):
    assert report(outputs[0])["rows"] == 4
