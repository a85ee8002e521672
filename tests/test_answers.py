"""A model that fails on one row costs that row only."""

import json

import pytest

from shardwork.jobs import infer
from tests.harness import echo_job, errors, numbered, put, rows, run


@pytest.mark.parametrize(
    ("action", "cause", "words"),
    [
        ("raise", "model_error", "ValueError: told to fail"),
        ("exit", "model_error", "SystemExit"),
        ("wrong type", "model_error", "'seen' is not string"),
        ("undeclared", "model_error", "['extra']"),
        ("no dict", "model_error", "must be a dict"),
        ("oom", "unavailable", "MemoryError"),
    ],
)
def test_neighbours_are_unharmed(tmp_path, monkeypatch, action, cause, words):
    monkeypatch.setattr(infer, "backoff", lambda tries: 0)
    put(tmp_path / "in/a.jsonl", numbered(40, **{action: [0, 17]}))
    run(echo_job(tmp_path, resources__unit_rows=40))
    landed = rows(tmp_path / "out")
    assert errors(tmp_path / "out") == {"0": cause, "17": cause}
    assert words in landed["17"]["error_message"]
    answered = {id: json.loads(row["seen"])["id"] for id, row in landed.items() if row["seen"]}
    assert answered == {str(n): str(n) for n in range(40) if n not in (0, 17)}


def test_too_few_answers_are_never_matched_to_rows(tmp_path):
    put(tmp_path / "in/a.jsonl", numbered(4))
    summary = run(echo_job(tmp_path, backend__class="tests.models:Short"))
    assert summary.causes == {"model_error": 4}
    assert "must return a list of 1" in summary.examples["model_error"]
