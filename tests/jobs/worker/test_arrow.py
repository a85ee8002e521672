"""Classes with `batch_format = "arrow"`: what they are given, and what they may return."""

import datetime
import json

import numpy as np
import pandas
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from shardwork import JobError
from tests.support.harness import changed, echo_job, errors, jsonl, numbered, put, rows, run

FIELDS = [("text", pa.string()), ("n", pa.int32()), ("day", pa.date32())]
DAY = datetime.date(2024, 1, 2)


class Mirror:
    batch_format = "arrow"
    input_schema = columns = pa.schema(FIELDS)

    def __call__(self, batch):
        assert batch.schema == self.input_schema
        return batch


class NeedsText(Mirror):
    input_schema = pa.schema([pa.field("text", pa.string(), nullable=False)])


class Times(Mirror):
    input_schema = columns = pa.schema([("at", pa.timestamp("ms"))])


class Blobs(Mirror):
    input_schema = columns = pa.schema([("file", pa.binary()), ("n", pa.int32())])


class NoSchema(Mirror):
    input_schema = None


class RaysSpelling(Mirror):
    batch_format = "pyarrow"


class Narrow(Mirror):
    input_schema = pa.schema([("text", pa.dictionary(pa.int8(), pa.string()))])


class Views(Mirror):
    input_schema = columns = pa.schema([("do", pa.string_view())])

    def __init__(self, fixed=False):
        self.fixed = fixed

    def __call__(self, batch):
        assert self.fixed or "raise" not in batch["do"].to_pylist()
        return batch


class Strict(Mirror):
    """The record whose `n` is 1 or 2 gets an answer that cannot be stored as it is."""

    input_schema = pa.schema([("n", pa.float64())])
    box = pa.struct([pa.field("x", pa.int64(), nullable=False)])
    columns = pa.schema([("box", box), ("at", pa.timestamp("s")), ("count", pa.int64())])

    def __call__(self, batch):
        numbers = batch["n"].to_pylist()
        return {
            "box": [{"x": None} if n == 1 else None for n in numbers],
            "at": pa.array([1500 if n == 2 else 0 for n in numbers], pa.timestamp("ms")),
            "count": pandas.Series([None if n == 3 else 7 for n in numbers], dtype="Int64"),
        }


RETURNS = {
    "table": lambda n: pa.Table.from_batches(pa.table({"n": n}).to_batches(1)),
    "list": lambda n: {"n": n.to_pylist()},
    "numpy": lambda n: {"n": np.asarray(n, np.float64)},
    "series": lambda n: {"n": pandas.Series(n.to_pylist())},
    "matrix": lambda n: {"vector": np.outer(n, [1, 2]), "n": n},
    "half of two": lambda n: {"n": [1.5 if value == 2 else value for value in n.to_pylist()]},
    "text": lambda n: {"n": n.cast(pa.string())},
    "too large": lambda n: {"n": np.asarray(n, np.int64) << 40},
    "short": lambda n: {"n": n[1:]},
    "undeclared": lambda n: {"n": n, "extra": n},
    "rows": lambda n: [{"n": 1}] * len(n),
    "scalar": lambda n: {"n": 1},
}


class Returns(Mirror):
    columns = pa.schema([("n", pa.int32()), ("vector", pa.list_(pa.float32()))])

    def __init__(self, kind):
        self.kind, self.buffer = kind, np.zeros(1, np.int32)

    def __call__(self, batch):
        if self.kind in RETURNS:
            return RETURNS[self.kind](batch["n"])
        self.buffer[:] = batch["n"]
        return {"n": self.buffer}


def job_of(folder, model, **settings):
    settings = {"backend__class": f"{__name__}:{model}", "limits__max_failure_rate": 1, **settings}
    return echo_job(folder, **settings)


def values(folder, *names):
    written = rows(folder / "out")
    return {id: tuple(map(row.get, names)) for id, row in written.items() if not row["error"]}


def test_every_format_gives_the_declared_types(tmp_path):
    line = {"id": "j", "text": " é ", "n": 1, "day": "2024-01-02", "other": {}}
    put(tmp_path / "in/a.jsonl", b"\xef\xbb\xbf" + jsonl([line, {"id": "bare"}]) + b"\r\n")
    put(tmp_path / "in/b.csv", "id,text,n,day\r\nc, é ,1,2024-01-02\r\n")
    typed = {"id": ["p"], "text": pa.array([" é "]).dictionary_encode(), "n": [1.0], "day": [DAY]}
    pq.write_table(pa.table(typed), tmp_path / "in/c.parquet")
    run(job_of(tmp_path, "Mirror"))
    expected = dict.fromkeys("jcp", (" é ", 1, DAY)) | {"bare": (None, None, None)}
    assert values(tmp_path, "text", "n", "day") == expected


def test_a_record_that_does_not_fit_fails_alone_and_names_its_field(tmp_path):
    bad = [{"text": 5}, {"text": "\ud800"}, {"n": 1.5}, {"n": 1 << 40}, {"n": "x"}, {"day": 3}]
    lines = [{"id": f"bad{i}", **fields} for i, fields in enumerate(bad)]
    good = jsonl([{"id": "good", "text": "a", "n": 2}])
    put(tmp_path / "in/a.jsonl", jsonl(lines) + b'{"n": 1} {"n": 2}\n' + good)
    run(job_of(tmp_path, "Mirror"))
    assert values(tmp_path, "text", "n") == {"good": ("a", 2)}
    assert list(errors(tmp_path / "out").values()) == ["invalid_record"] * 7
    assert "'n' is not int32: 1.5" in rows(tmp_path / "out")["bad2"]["error_message"]


def test_a_required_field_that_no_record_has_is_named(tmp_path):
    put(tmp_path / "in/a.jsonl", numbered(2))
    summary = run(job_of(tmp_path, "NeedsText"))
    assert "input_schema: no field 'text' was seen" in summary.warnings[0]
    assert "'text' has no value" in summary.examples["invalid_record"]


def test_parquet_rows_never_become_python_objects(tmp_path):
    """Python has no year 30,000, so making an object of any of these rows would fail it."""
    at = pa.array([9 * 10**14] * 100, pa.timestamp("ms"))
    (tmp_path / "in/day=7").mkdir(parents=True)
    pq.write_table(pa.table({"id": range(100), "at": at}), tmp_path / "in/day=7/a.parquet")
    job = job_of(tmp_path, "Times", input__keep=["at", "day"])
    assert (run(job, limit=30).succeeded, run(job).succeeded) == (30, 100)
    written = pq.read_table(tmp_path / "out")
    assert written["at"] == written["input_at"] == pa.chunked_array([at])
    assert set(written["input_day"].to_pylist()) == {"7"}


@pytest.mark.parametrize(
    ("kind", "failed"),
    [
        *((kind, "") for kind in ("table", "list", "numpy", "series", "matrix")),
        ("half of two", "2"),
        *((kind, "123") for kind in ("text", "too large", "short", "undeclared", "rows", "scalar")),
    ],
)
def test_an_answer_is_stored_exactly_or_fails_its_row(tmp_path, kind, failed):
    put(tmp_path / "in/a.jsonl", jsonl({"id": n, "n": n} for n in (1, 2, 3)))
    run(job_of(tmp_path, "Returns", backend__options__kind=kind, resources__unit_rows=3))
    assert errors(tmp_path / "out") == dict.fromkeys(failed, "model_error")
    assert values(tmp_path, "n", "vector") == {
        str(n): (n, [n, 2 * n] if kind == "matrix" else None)
        for n in (1, 2, 3)
        if str(n) not in failed
    }


def test_no_value_is_changed_to_fit(tmp_path):
    put(tmp_path / "in/a.jsonl", jsonl({"id": i, "n": n} for i, n in enumerate([0, 1, 2, 3, True])))
    run(job_of(tmp_path, "Strict"))
    assert errors(tmp_path / "out") == {
        "1": "model_error",
        "2": "model_error",
        "4": "invalid_record",
    }
    assert values(tmp_path, "count") == {"0": (7,), "3": (None,)}


@pytest.mark.parametrize("model", [f"{__name__}:Views", "tests.support.models:Echo"])
def test_view_types_are_limited_isolated_and_retried(tmp_path, model):
    do = pa.array(["raise" if n in (3, 40) else "a" for n in range(100)], pa.string_view())
    (tmp_path / "in").mkdir()
    pq.write_table(pa.table({"id": range(100), "do": do}), tmp_path / "in/a.parquet")
    job = job_of(tmp_path, "", backend__class=model, input__keep=["do"])
    assert (run(job, limit=5).rows, run(job).rows) == (5, 100)
    assert errors(tmp_path / "out") == {"3": "model_error", "40": "model_error"}
    run(changed(job, backend__options__fixed=True), retry=True, allow_change=True)
    assert values(tmp_path, "input_do") == {str(n): (v,) for n, v in enumerate(do.to_pylist())}


def test_a_class_may_use_its_buffer_again(tmp_path):
    put(tmp_path / "in/a.jsonl", jsonl({"id": n, "n": n} for n in range(6)))
    run(job_of(tmp_path, "Returns", backend__options__kind="buffer", backend__batch_size=1))
    assert values(tmp_path, "n") == {str(n): (n,) for n in range(6)}


def test_media_comes_as_a_binary_column_also_after_prepare(tmp_path):
    put(tmp_path / "in/a.bin", b"\x00\xff")
    lines = [("a", "a.bin", 1), ("gone", "b.bin", 2), ("bad", "a.bin", "x")]
    put(tmp_path / "in/a.jsonl", jsonl({"id": id, "file": f, "n": n} for id, f, n in lines))
    job = job_of(tmp_path, "Blobs", input__media="file")
    run(changed(job, backend={"type": "prepare"}, output=f"{tmp_path}/prepared"))
    for corpus in ("in", "prepared"):
        run(changed(job, input__uri=f"{tmp_path}/{corpus}"), overwrite=True)
        assert values(tmp_path, "file", "n") == {"a": (b"\x00\xff", 1)}
        assert errors(tmp_path / "out") == {"gone": "missing", "bad": "invalid_record"}


def test_retry_runs_only_the_failed_rows(tmp_path):
    put(tmp_path / "in/a.jsonl", numbered(200, **{"raise": [3, 150]}))
    job = echo_job(tmp_path, backend__class="tests.support.models:ArrowEcho")
    assert run(job).failed == 2
    fixed = changed(job, backend__options__fixed=True)
    assert run(fixed, retry=True, allow_change=True).processed == 2
    assert all(json.loads(row["seen"])["id"] == id for id, row in rows(tmp_path / "out").items())


@pytest.mark.parametrize(
    ("model", "task", "message"),
    [
        ("NoSchema", "predict", "must declare the fields that it reads"),
        ("RaysSpelling", "predict", 'spell its batch_format "arrow"'),
        ("Narrow", "predict", "more values than int8 can index"),
        ("Mirror", "transcribe", "only for task: predict"),
    ],
)
def test_a_class_that_cannot_work_is_refused(tmp_path, model, task, message):
    put(tmp_path / "in/a.jsonl", numbered(1))
    media = None if task == "predict" else "do"
    with pytest.raises(JobError, match=message):
        run(job_of(tmp_path, model, task=task, input__media=media))
