"""An `input.id` that no record has is refused before anything is paid for."""

import pytest

from shardwork import JobError
from tests.support.harness import echo_job, jsonl, numbered, put, run


@pytest.mark.parametrize(
    ("name", "data"),
    [("a.jsonl", jsonl([{"ticket": {"number": 1}, "body": "a"}])), ("a.csv", "ticket,body\n1,a\n")],
)
def test_a_first_run_names_the_fields_that_exist(tmp_path, name, data):
    put(tmp_path / "in" / name, data)
    with pytest.raises(JobError, match=r"input.id: .* 'ticket.id'.*\['body', 'ticket'"):
        run(echo_job(tmp_path, input__id="ticket.id"))
    assert not list(tmp_path.glob("out/part-*"))


def test_an_id_that_only_later_records_have_is_accepted(tmp_path):
    for number in range(6):
        put(tmp_path / f"in/{number}.jsonl", jsonl([{"text": "a"}] * 100))
    put(tmp_path / "in/6.jsonl", jsonl([{"text": "a"}] * 100) + numbered(1))
    assert run(echo_job(tmp_path)).succeeded == 701


def test_a_resumed_output_only_warns(tmp_path):
    put(tmp_path / "in/a.jsonl", numbered(1))
    run(echo_job(tmp_path))
    put(tmp_path / "in/b.jsonl", jsonl([{"text": "a"}]))
    summary = run(echo_job(tmp_path))
    assert summary.succeeded == 2
    assert "input.id: no field 'id' was seen" in summary.warnings[0]
