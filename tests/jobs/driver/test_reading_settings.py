"""While an output has no success, how replies are read may change, and their columns too."""

import pyarrow.parquet as pq
import pytest

from shardwork import JobError, Stopped
from shardwork.connectors.errors import FatalError
from shardwork.connectors.stores.local import LocalDriver
from shardwork.jobs.commands.status import job_to_retry
from tests.support.harness import changed, echo_job, errors, invoke, numbered, put, rows, run, tuned

MAPPING = {"score": {"path": "result.score", "type": "float64"}}


@pytest.fixture
def job(tmp_path, http):
    """One whose rows have all failed, for a path that the replies lack."""
    put(tmp_path / "in/a.jsonl", numbered(6))
    http.answer = lambda request: {"result": {"score": 0.5}}
    job = http.job(tmp_path, backend__response={"score": "score", "label": "label"})
    job = changed(job, limits__max_failure_rate=1, resources__unit_rows=2, input__keep=["do"])
    assert run(job).causes == {"bad_response": 6}
    return job


def is_sound(output):
    schemas = {str(pq.read_schema(part)) for part in output.glob("part-*")}
    return len(schemas) == 1 and invoke("verify", output).returncode == 0


def test_a_run_takes_the_new_mapping_and_keeps_the_failed_rows_for_a_retry(tmp_path, http, job):
    out = tmp_path / "out"
    mended = changed(job, backend__response=MAPPING, backend__keep_response=True)
    sent, before = len(http.requests), rows(out)
    assert run(mended).complete
    assert (len(http.requests), is_sound(out)) == (sent, True)
    assert rows(out)["3"]["error_message"] == before["3"]["error_message"]
    assert run(mended, retry=True).succeeded == 6
    assert ({row["score"] for row in rows(out).values()}, is_sound(out)) == ({0.5}, True)
    with pytest.raises(JobError, match=r"backend\.response"):
        run(job)
    with pytest.raises(JobError, match="columns would change"):
        run(job, allow_change=True)


def test_a_retry_takes_it_too(tmp_path, job):
    overrides = ["backend.response={score: result.score}"]
    run(job_to_retry(f"{tmp_path}/out", overrides).model_dump(), retry=True)
    assert (errors(tmp_path / "out"), is_sound(tmp_path / "out")) == ({}, True)


def test_other_settings_and_the_kept_columns_are_still_held(job):
    with pytest.raises(JobError, match=r"backend\.request\.params") as refusal:
        run(changed(job, backend__response=MAPPING, backend__request__params={"a": 1}))
    assert "backend.response" not in str(refusal.value)
    with pytest.raises(JobError, match="columns would change"):
        run(changed(job, input__keep=[]), allow_change=True)


@pytest.mark.parametrize("goes_back", [False, True])
def test_the_next_run_finishes_a_change_of_columns(tmp_path, job, goes_back):
    class Failing(LocalDriver):
        def promote(self, source, target):
            if target.endswith("1.parquet"):
                raise FatalError("The disk is full.")
            super().promote(source, target)

    mended = changed(job, backend__response=MAPPING)
    with pytest.raises(Stopped):
        run(mended, tuned(lambda scheme: Failing()))
    assert not (tmp_path / "out/_SUCCESS").exists()
    assert run(job if goes_back else mended).failed == 6
    assert is_sound(tmp_path / "out")


def test_a_class_whose_answers_have_all_failed_may_declare_other_columns(tmp_path):
    put(tmp_path / "in/a.jsonl", numbered(2, **{"raise": [0, 1]}))
    job = echo_job(tmp_path, limits__max_failure_rate=1)
    run(job)
    wider = changed(job, backend__class="tests.support.models:Wider", backend__options__fixed=True)
    assert run(wider, retry=True, allow_change=True).succeeded == 2
    assert is_sound(tmp_path / "out")
