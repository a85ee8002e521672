"""`on_change: by_id`: a manifest that is written anew runs only its new ids."""

import csv
import io
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardwork
from shardwork import JobError
from shardwork.jobs.commands.plan.estimate import EstimateOptions, estimate
from shardwork.jobs.commands.verify.verify import verify
from shardwork.jobs.config.load import build_job
from tests.support.harness import (
    changed,
    echo_job,
    errors,
    journal,
    jsonl,
    put,
    rows,
    run,
    runtime,
    tuned,
)
from tests.support.tars import tar


@pytest.fixture
def job(tmp_path):
    settings = {"resources__unit_rows": 4, "limits__max_failure_rate": 1}
    job = echo_job(tmp_path, input__on_change="by_id", **settings)
    return changed(job, backend__options={"journal": str(tmp_path / "seen")})


def write(base, ids, name="m.jsonl", **actions):
    does = {id: action for action, some in actions.items() for id in some}
    records = [{"id": str(id), "do": does.get(id, "")} for id in ids]
    random.Random(len(records)).shuffle(records)
    data = jsonl(records)
    if name.endswith("parquet"):
        pq.write_table(pa.Table.from_pylist(records), file := io.BytesIO(), row_group_size=3)
        data = file.getvalue()
    elif name.endswith("csv"):
        csv.writer(text := io.StringIO()).writerows([["id", "do"], *map(dict.values, records)])
        data = text.getvalue()
    put(base / "in" / name, data)


def seen(base):
    return sorted(int(id) for _, id in journal(base / "seen"))


@pytest.mark.parametrize("name", ["m.jsonl", "m.csv", "m.parquet"])
def test_only_new_ids_run_and_those_that_are_gone_stay(job, tmp_path, name):
    stores = tuned(compared_rows=5, jsonl_sample_bytes=64)
    for ids in (range(10), range(3, 25), range(26), range(26)):
        write(tmp_path, ids, name)
        before = rows(tmp_path / "out")
        summary = run(job, stores)
        assert summary.complete
        assert before.items() <= rows(tmp_path / "out").items()
        assert verify(job["output"]).ok
    assert (summary.processed, seen(tmp_path)) == (0, list(range(26)))


def test_tars_by_their_keys(job, tmp_path):
    job = changed(job, input__id="__key__", backend__options={})
    for keys, new in (("ab", 2), ("cba", 1)):
        put(tmp_path / "in/a.tar", tar({f"{key}.txt": "" for key in keys}))
        assert run(job).processed == new


def test_an_id_may_move_to_another_file_while_work_is_left(job, tmp_path):
    write(tmp_path, range(20), "monday.jsonl")
    run(job, limit=6)
    (tmp_path / "in/monday.jsonl").unlink()
    write(tmp_path, range(24), "tuesday.jsonl")
    assert estimate(build_job(job), EstimateOptions(1), runtime()).rows == 18
    assert len(rows(tmp_path / "out")) == run(job, limit=9).rows - 3
    assert run(job).complete
    assert rows(tmp_path / "out").keys() == set(map(str, range(24)))
    assert verify(job["output"]).ok


def test_a_failed_id_waits_for_a_retry_which_finds_its_record(job, tmp_path):
    write(tmp_path, range(10), **{"raise": [2, 7, 9]})
    run(job)
    before = rows(tmp_path / "out")
    write(tmp_path, [*range(9), 10], **{"raise": [7]})
    assert run(job).processed == 1
    assert errors(tmp_path / "out").keys() == {"2", "7", "9"}
    write(tmp_path, [*range(9), 10, 11], **{"raise": [7]})
    summary = run(job, retry=True)
    assert (summary.processed, errors(tmp_path / "out").keys()) == (2, {"7", "9"})
    assert "1 failed row" in summary.warnings[0]
    assert rows(tmp_path / "out")["2"]["source"] == before["2"]["source"]
    assert run(job).processed == 1
    assert verify(job["output"]).ok


def test_a_record_without_an_id_is_one_failure_until_it_is_mended(job, tmp_path):
    for ids, rest, failed in (
        ("ab", "{}\n{\n", 2),
        ("abc", "{}\n{\n", 2),
        ("abcd", "{\n", 1),
        ("abcde", "", 0),
    ):
        put(tmp_path / "in/m.jsonl", jsonl({"id": id} for id in ids) + rest.encode())
        summary = run(job)
        assert (summary.succeeded, summary.failed) == (len(ids), failed)
        assert verify(job["output"]).ok


def test_a_repeated_id_runs_for_each_record_only_while_it_is_new(job, tmp_path):
    write(tmp_path, [1])
    run(job)
    write(tmp_path, [1, 1, 2, 2])
    run(job)
    assert seen(tmp_path) == [1, 2, 2]


def test_a_lost_part_of_an_earlier_version_is_done_again(job, tmp_path):
    write(tmp_path, range(8))
    run(job)
    write(tmp_path, range(10))
    run(job)
    put(min((tmp_path / "out").glob("part-*")), "damaged")
    assert verify(job["output"], repair=True).repaired
    assert run(job).processed == 4
    assert len(rows(tmp_path / "out")) == 10


def test_a_file_cannot_be_replaced_once_its_ids_may_be_of_another(job, tmp_path):
    for ids in (range(3), range(5)):
        write(tmp_path, ids)
        run(job)
    write(tmp_path, range(4, 6))
    with pytest.raises(JobError, match=r"Keep to input\.on_change: by_id"):
        run(changed(job, input__on_change="replace"))
    assert len(rows(tmp_path / "out")) == 5


def test_a_retry_does_not_guess_among_the_records_of_one_id(job, tmp_path):
    records = [{"id": 1, "do": "raise"}, {"id": 1}]
    put(tmp_path / "in/m.jsonl", jsonl(records))
    run(job)
    put(tmp_path / "in/m.jsonl", jsonl(records[::-1]))
    assert run(job, retry=True).failed == 1


def test_it_needs_an_id(job):
    with pytest.raises(JobError, match=r"needs input\.id"):
        shardwork.run(changed(job, input__id=None))
