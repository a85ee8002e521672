"""A model that fails on one row costs that row only."""

import json

import pyarrow as pa
import pytest

from shardwork import Stopped
from shardwork.inference.columns import exact_array
from tests.support.harness import echo_job, errors, numbered, put, rows, run, tuned


@pytest.mark.parametrize(
    ("action", "cause", "words"),
    [
        ("raise", "model_error", "ValueError: told to fail"),
        ("exit", "model_error", "SystemExit"),
        ("cancel", "model_error", "CancelledError"),
        ("wrong type", "model_error", "'seen' is not string"),
        ("undeclared", "model_error", "['extra']"),
        ("no dict", "model_error", "must be a dict"),
        ("oom", "unavailable", "MemoryError"),
    ],
)
def test_neighbours_are_unharmed(tmp_path, action, cause, words):
    put(tmp_path / "in/a.jsonl", numbered(40, **{action: [0, 17]}))
    run(
        echo_job(tmp_path, resources__unit_rows=40, limits__max_failure_rate=0.5),
        stores=tuned(backoff_scale=0),
    )
    written = rows(tmp_path / "out")
    assert errors(tmp_path / "out") == {"0": cause, "17": cause}
    assert words in written["17"]["error_message"]
    answered = {id: json.loads(row["seen"])["id"] for id, row in written.items() if row["seen"]}
    assert answered == {str(n): str(n) for n in range(40) if n not in (0, 17)}


def test_too_few_answers_are_never_matched_to_rows(tmp_path):
    put(tmp_path / "in/a.jsonl", numbered(4))
    job = echo_job(
        tmp_path, backend__class="tests.support.models:Short", limits__max_failure_rate=1
    )
    summary = run(job)
    assert summary.causes == {"model_error": 4}
    assert "must return a list of 1" in summary.examples["model_error"]


def test_a_model_with_no_memory_for_any_row_leaves_them_pending(tmp_path):
    put(tmp_path / "in/a.jsonl", numbered(8, oom=range(8)))
    with pytest.raises(Stopped, match=r"Every row that was tried.*MemoryError"):
        run(echo_job(tmp_path, limits={}, resources__unit_rows=8), stores=tuned(backoff_scale=0))
    assert not rows(tmp_path / "out")


@pytest.mark.parametrize(
    ("value", "type"),
    [
        (1.5, pa.int64()),
        ([1.5], pa.list_(pa.int64())),
        ("abc", pa.list_(pa.string())),
        ([{"n": 0.5}], pa.list_(pa.struct([("n", pa.int32())]))),
    ],
)
def test_a_value_is_never_coerced(value, type):
    with pytest.raises(ValueError, match="got"):
        exact_array([value], type)
