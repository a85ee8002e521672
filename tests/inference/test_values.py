"""No value is changed or dropped to fit a column, at any depth and on any route."""

import json
import logging
import math
from collections import namedtuple
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from uuid import UUID

import numpy as np
import pandas
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardwork.connectors.errors import RowError
from shardwork.inference.columns import answer_array
from shardwork.jobs.config.load import build_job
from shardwork.jobs.deploy.serve import load_service
from tests.inference.endpoints.test_requests import photo
from tests.support.harness import echo_job, errors, jsonl, listener_job, put, rows, run, wav

NOON = datetime(2024, 1, 2, 12)
EAST = timezone(timedelta(hours=2))
PAIR = pa.struct([("a", pa.int64()), ("b", pa.int64())])
Swapped = namedtuple("Swapped", ["b", "a"])

# For each type: what a model may give, with what is then stored; and what would be changed.
LEAVES = {
    pa.int64(): (
        [(4, 4), (np.int8(4), 4), (np.float32(4), 4), (Decimal(4), 4), (np.True_, 1)],
        [4.9, np.float32(4.9), Decimal("4.9"), np.array(4.9), 2**63, math.nan, "4", UUID(int=4)],
    ),
    pa.uint8(): ([(255.0, 255)], [256, -1, np.int64(256), np.float16(0.5), np.datetime64(1, "ns")]),
    pa.float32(): (
        [(0.1, float(np.float32(0.1))), (2**24 + 1, 2**24), (-math.inf, -math.inf), (0.0, 0)],
        [1e39, np.float64(-1e39), 10**39, "0.1", 1j],
    ),
    pa.float16(): ([(np.float32(1.5), 1.5)], [70_000.0]),
    pa.float64(): ([(np.float32(1.5), 1.5), (3, 3)], [10**400, Decimal("1e400")]),
    pa.bool_(): ([(np.True_, True), (False, False)], [2, 0.5, "no"]),
    pa.decimal128(5, 2): ([(Decimal("1.5"), Decimal("1.5"))], [Decimal("1.555"), 10**4]),
    pa.string(): ([("é", "é"), (np.str_("a"), "a"), ("é".encode(), "é")], [b"\xff", 4, ["a"]]),
    pa.binary(2): ([(b"a\0", b"a\0")], [b"abc", b"a"]),
    pa.date32(): (
        [(date(2024, 1, 2), date(2024, 1, 2)), (datetime(2024, 1, 2), date(2024, 1, 2))],
        [NOON, np.int32(20240102), pandas.NaT, np.datetime64(1, "ns")],
    ),
    pa.timestamp("ms"): (
        [(NOON, NOON), (NOON.replace(tzinfo=UTC), NOON), (np.datetime64(NOON, "s"), NOON)],
        [NOON.replace(microsecond=1), NOON.replace(tzinfo=EAST), pandas.Timestamp(1), 5],
    ),
    pa.timestamp("us", "Asia/Tokyo"): ([(NOON.replace(tzinfo=EAST),) * 2], [NOON]),
    pa.time32("ms"): ([(time(1, 2), time(1, 2))], [time(1, 2, 3, 4), time(1, tzinfo=EAST)]),
    pa.duration("s"): ([(timedelta(days=-1),) * 2], [timedelta(seconds=1.5), 1.5]),
    pa.list_(pa.int32()): (
        [(np.array([1.0, 2.0]), [1, 2]), (np.ma.array([1, 2], mask=[0, 1]), [1, None]), ((), [])],
        [np.array([1.5]), np.array([2**40]), pandas.Series([1.5]), b"ab", {1: 2}],
    ),
    pa.list_(pa.float32(), 2): (
        [(np.array([1, 2], np.float32), [1, 2]), (np.array([1.0, 2.0]), [1, 2])],
        [np.zeros(3, np.float32), [1], {"a": 1}.values(), np.array([1e300, 0]), "12"],
    ),
    PAIR: (
        [(form, {"a": 1, "b": 2}) for form in ((1, 2), Swapped(2, 1), [("a", 1), ("b", 2)])],
        [{"a": 1, "c": 2}, (1.5, 2), (1, 2, 3), [("c", 1)], [("a", 1), ("a", 2)]],
    ),
}


@st.composite
def cases(draw, depth=3):
    """A type, a value that fits, what is stored for it, and one like it with one unfit leaf."""
    shape = draw(st.sampled_from(["leaf", "list", "fixed", "struct", "map"] if depth else ["leaf"]))
    if shape == "leaf":
        type = draw(st.sampled_from(list(LEAVES)))
        fitting, unfit = LEAVES[type]
        return type, *draw(st.sampled_from(fitting)), draw(st.sampled_from(unfit))
    type, good, stored, bad = draw(cases(depth - 1))
    if shape == "struct":
        type = pa.struct([("x", type), ("y", pa.string())])
        return type, {"x": good}, {"x": stored, "y": None}, {"x": bad, "y": "a"}
    if shape == "map":
        return pa.map_(pa.string(), type), {"k": good}, [("k", stored)], [("j", good), ("k", bad)]
    type = pa.list_(type, 2) if shape == "fixed" else pa.large_list(type)
    sequence = draw(st.sampled_from([list, tuple]))
    return type, sequence([good, None]), [stored, None], sequence([good, bad])


def assert_exact(type, good, stored, bad):
    field = pa.field("x", type)
    assert answer_array([good], field).to_pylist() == [stored]
    assert answer_array([None, good, good], field).to_pylist() == [None, stored, stored]
    for values in ([bad], [good, None, bad]):
        with pytest.raises(RowError) as raised:
            answer_array(values, field)
        assert raised.value.cause == "model_error"


@pytest.mark.parametrize("type", LEAVES, ids=str)
def test_a_value_is_stored_as_it_is_or_refused(type):
    fitting, unfit = LEAVES[type]
    for good, stored in fitting:
        for bad in unfit:
            assert_exact(type, good, stored, bad)


@settings(max_examples=300)
@given(cases())
def test_at_any_depth(case):
    assert_exact(*case)


@pytest.mark.parametrize(
    ("array", "type"),
    [
        (pa.array([1e39]), pa.float32()),
        (pa.array([[70_000]]), pa.list_(pa.float16())),
        (pa.array([[4.9]], pa.list_(pa.float32())), pa.list_(pa.int64())),
        (pa.array([[1, 2, 3]]), pa.list_(pa.int64(), 2)),
        (pa.array([{"a": 1, "c": 2}]), PAIR),
        (pa.array([NOON]), pa.date32()),
        (pa.array([[NOON.replace(microsecond=1)]]), pa.list_(pa.timestamp("ms"))),
        (pa.array([NOON]), pa.timestamp("us", "Asia/Tokyo")),
        (pa.array([1], pa.time64("ns")), pa.time64("us")),
        (pa.array(map(str, range(200))), pa.dictionary(pa.int8(), pa.string())),
    ],
)
def test_an_arrow_array_is_not_cast_with_loss(array, type):
    with pytest.raises(RowError, match="is not"):
        answer_array(array, pa.field("x", type))


class Unreadable:
    def item(self):
        raise RuntimeError("a tensor with 2 elements cannot be converted")


class Counts:
    columns = pa.schema([("count", pa.int64())])

    def __call__(self, batch):
        answers = {"good": np.float32(4), "fraction": np.float32(4.9), "odd": Unreadable()}
        return [{"count": answers[record["id"]]} for record in batch]


class ArrowCounts(Counts):
    batch_format = "arrow"
    input_schema = pa.schema([("id", pa.string())])

    def __call__(self, batch):
        counts = [answer["count"] for answer in super().__call__(batch.to_pylist())]
        return {"count": pandas.Series(counts, dtype=object)}


@pytest.mark.parametrize("model", ["Counts", "ArrowCounts"])
def test_a_job_and_a_server_fail_only_the_rows_that_would_change(tmp_path, model):
    lines = jsonl({"id": id} for id in ("good", "fraction", "odd"))
    put(tmp_path / "in/a.jsonl", lines)
    job = echo_job(tmp_path, backend__class=f"{__name__}:{model}", limits__max_failure_rate=1)
    run(job)
    assert errors(tmp_path / "out") == {"fraction": "model_error", "odd": "model_error"}
    assert rows(tmp_path / "out")["good"]["count"] == 4
    assert "4.9" in rows(tmp_path / "out")["fraction"]["error_message"]

    service = load_service(build_job(job))
    good, *bad = service.answer(service.dialect.parse(lines, "application/jsonlines"))
    assert (json.loads(good), [error.cause for error in bad]) == ({"count": 4}, ["model_error"] * 2)


class Bytes(ArrowCounts):
    input_schema = pa.schema([("pair", PAIR)])
    columns = pa.schema([("data", pa.binary()), ("pair", PAIR)])

    def __call__(self, batch):
        return {"data": np.array([b"a\0b"] * len(batch)), "pair": batch["pair"]}


def test_an_arrow_class_reads_some_keys_of_a_struct_and_answers_any_bytes(tmp_path):
    put(tmp_path / "in/a.jsonl", jsonl([{"id": "a", "pair": {"a": 1, "b": 2, "c": 3}}]))
    run(echo_job(tmp_path, backend__class=f"{__name__}:Bytes"))
    row = rows(tmp_path / "out")["a"]
    assert (row["data"], row["pair"]) == (b"a\0b", {"a": 1, "b": 2})


@pytest.mark.parametrize(
    ("type", "good", "stored", "bad"),
    [
        ("float32", ["0.5", 0.5], 0.5, ["1e39", 1e39, True]),
        ("float32", ["-inf"], -math.inf, ["-1e39"]),
        ("float64", [2**53], 2**53, ["1e999", 2**53 + 1]),
        ("int8", ["-1", -1.0], -1, ["0xFF", 255, "1.5"]),
        ("list<int32>", [[1.0]], [1], [[1.5], "1"]),
        ("timestamp[s]", ["2024-01-02 12:00:00"], NOON, ["2024-01-02 12:00:00.5", 5]),
    ],
)
def test_a_kept_field_is_not_changed_to_fit(tmp_path, type, good, stored, bad):
    put(tmp_path / "in/a.jsonl", jsonl({"id": n, "k": k} for n, k in enumerate(good + bad)))
    run(echo_job(tmp_path, input__keep={"k": type}, limits__max_failure_rate=1))
    kept = [row["error"] or row["input_k"] for _, row in sorted(rows(tmp_path / "out").items())]
    assert kept == [stored] * len(good) + ["invalid_record"] * len(bad)


def test_a_later_file_is_not_forced_into_the_kept_types_of_an_output(tmp_path):
    def write(id, **fields):
        record = {"id": id, "at": date(2024, 1, 2), "pair": {"a": 1}} | fields
        pq.write_table(pa.Table.from_pylist([record]), tmp_path / f"in/{id}.parquet")

    (tmp_path / "in").mkdir()
    job = echo_job(tmp_path, input__keep=["at", "pair"], limits__max_failure_rate=1)
    write("first")
    run(job)
    write("time", at=NOON)
    write("key", pair={"a": 1, "b": 2})
    run(job)
    assert errors(tmp_path / "out") == {"time": "invalid_record", "key": "invalid_record"}


class Talkative:
    def __call__(self, batch):
        word = {"start": 0, "end": 1, "text": "a", "probability": 0.5}
        return [{"segments": [{"text": "a", "words": [word], "seek": 0}]} for _ in batch]


class Masks:
    def __call__(self, batch):
        found = {"label": "a", "score": 1, "box": np.arange(4), "mask": [0]}
        return [{"detections": [found]} for _ in batch]


@pytest.mark.parametrize(
    ("task", "model", "column", "keys"),
    [
        ("transcribe", "Talkative", "segments", "probability, seek"),
        ("detect", "Masks", "detections", "mask"),
    ],
)
def test_extra_keys_in_a_tasks_structs_are_ignored_with_one_warning(
    tmp_path, caplog, monkeypatch, task, model, column, keys
):
    monkeypatch.setattr(logging.getLogger("shardwork.inference"), "handlers", [caplog.handler])
    monkeypatch.setattr(logging.getLogger("shardwork.inference"), "propagate", False)
    for name in "abc":
        file, data = ("wav", wav()) if task == "transcribe" else ("jpg", photo())
        put(tmp_path / f"in/{name}.{file}", data)
    assert not run(listener_job(tmp_path, task=task, backend__class=f"{__name__}:{model}")).failed
    assert [len(row[column]) for row in rows(tmp_path / "out").values()] == [1, 1, 1]
    (warning,) = [message for message in caplog.messages if column in message]
    assert f"no field for {keys}," in warning


class Unprintable(Exception):
    def __str__(self):
        raise AttributeError("no message")


class Raises(Counts):
    def __call__(self, batch):
        if any(record["id"] == "bad" for record in batch):
            raise Unprintable
        return [{"count": 1}] * len(batch)


def test_an_exception_that_cannot_be_printed_fails_only_its_row(tmp_path):
    lines = jsonl([{"id": "good"}, {"id": "bad"}])
    put(tmp_path / "in/a.jsonl", lines)
    job = echo_job(tmp_path, backend__class=f"{__name__}:Raises", limits__max_failure_rate=1)
    assert run(job).examples["model_error"].count("Unprintable") == 1
    assert errors(tmp_path / "out") == {"bad": "model_error"}

    service = load_service(build_job(job))
    good, bad = service.answer(service.dialect.parse(lines, "application/jsonlines"))
    assert (json.loads(good), bad.cause) == ({"count": 1}, "model_error")
