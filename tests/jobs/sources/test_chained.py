"""`input: {output: ...}`: one job's output as the next one's corpus."""

import json

import pytest

from shardwork import JobError, Stopped
from shardwork.jobs.commands.verify.verify import verify
from tests.support.harness import (
    changed,
    echo_job,
    errors,
    journal,
    jsonl,
    listener_job,
    numbered,
    put,
    rows,
    run,
    wav,
)
from tests.support.models import Echo


@pytest.fixture
def first(tmp_path):
    put(tmp_path / "in/a.jsonl", numbered(10, **{"raise": [2, 3, 7]}))
    return echo_job(tmp_path, resources__unit_rows=5, limits__max_failure_rate=1)


@pytest.fixture
def second(first, tmp_path):
    job = changed(
        first, input={"output": first["output"], "keep": "tag"}, output=f"{tmp_path}/next"
    )
    return changed(job, resources__unit_rows=2, backend__options={"journal": f"{tmp_path}/seen"})


def keys(output):
    return {id: (row["source"], row["error"]) for id, row in rows(output).items()}


@pytest.mark.parametrize("model", ["Echo", "ArrowEcho"])
def test_ids_and_failures_carry_through_and_a_retry_runs_only_its_rows(
    first, second, tmp_path, model
):
    second = changed(second, backend__class=f"tests.support.models:{model}")
    run(first)
    assert not run(second).passed_over
    assert keys(tmp_path / "next") == keys(tmp_path / "out")
    assert "In the earlier job: " in rows(tmp_path / "next")["2"]["error_message"]
    assert len(journal(tmp_path / "seen")) == 7

    run(first, retry=True)
    assert run(second).processed == 0
    run(changed(first, backend__options={"fixed": True}), retry=True, allow_change=True)
    summary = run(second)
    assert (summary.processed, summary.failed, summary.complete) == (3, 0, True)
    assert sorted(int(id) for _, id in journal(tmp_path / "seen")) == list(range(10))
    assert keys(tmp_path / "next") == keys(tmp_path / "out")
    assert verify(second["output"]).ok


def test_it_follows_an_output_that_is_still_growing(first, second, tmp_path):
    for limit in (3, 4, 8, None):
        run(first, limit=limit)
        run(second, limit=limit and limit - 1)
    assert keys(tmp_path / "next") == keys(tmp_path / "out")
    assert len(journal(tmp_path / "seen")) == 7
    assert json.loads(rows(tmp_path / "next")["0"]["seen"])["id"] == "0"


def test_its_own_failure_is_retried_in_a_part_that_has_changed(first, second, tmp_path):
    class Fussy:
        columns = Echo.columns

        def __call__(self, batch):
            return [{"seen": str(1 / (int(row["id"]) - 4))} for row in batch]

    run(first)
    run(changed(second, backend={"class": Fussy}))
    run(changed(first, backend__options={"fixed": True}), retry=True, allow_change=True)
    run(changed(second, backend={"class": Fussy}))
    assert errors(tmp_path / "next") == {"4": "model_error"}
    assert run(second, retry=True, allow_change=True).processed == 1
    assert keys(tmp_path / "next") == keys(tmp_path / "out")


def test_rows_that_were_replaced_upstream_wait_for_on_change(first, second, tmp_path):
    put(tmp_path / "in/b.jsonl", numbered(2, "b"))
    run(first)
    run(second)
    put(tmp_path / "in/b.jsonl", numbered(3, "c"))
    run(changed(first, input__on_change="replace"))
    before = rows(tmp_path / "next")
    with pytest.raises(Stopped, match="replace"):
        run(second)
    assert rows(tmp_path / "next") == before
    assert run(changed(second, input__on_change="replace")).processed == 3
    assert keys(tmp_path / "next") == keys(tmp_path / "out")
    assert run(second).complete
    run(first, overwrite=True)
    with pytest.raises(JobError, match="overwritten since"):
        run(second)


def test_the_media_of_the_earlier_job_is_read_again(tmp_path):
    put(tmp_path / "in/a.wav", wav(1))
    run(first := listener_job(tmp_path))
    second = changed(first, input={"output": first["output"]}, output=f"{tmp_path}/next")
    run(second)
    assert rows(tmp_path / "next")["a.wav"]["samples"] == 16000

    put(tmp_path / "in/m.jsonl", jsonl([{"path": "a.wav"}]))
    run(changed(first, input__media="path", input__keep="path"), overwrite=True)
    with pytest.raises(JobError, match=r"needs input\.media"):
        run(second, overwrite=True)
    run(changed(second, input__media="input_path"), overwrite=True)
    assert rows(tmp_path / "next")["m.jsonl#0"]["samples"] == 16000
