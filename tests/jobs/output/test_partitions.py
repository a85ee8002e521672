"""Outputs in Hive folders."""

import json

import duckdb
import pandas as pd
import pyarrow.dataset as ds
import pytest

import shardwork
from shardwork import JobError
from shardwork.jobs.commands.verify.verify import verify
from tests.support.harness import changed, echo_job, invoke, job_file, numbered, put, run

DAYS = {"2026-01-01": "day=2026-01-01", "a b/c": "day=a%20b%2Fc", None: "loose"}


@pytest.fixture
def job(tmp_path):
    for number, folder in enumerate(DAYS.values()):
        for shop in "xy":
            data = numbered(3, f"{number}{shop}", **{"raise": [1] * (shop == "x")})
            put(tmp_path / f"in/shop={shop}/{folder}/a.jsonl", data)
    output = {"uri": f"{tmp_path}/out", "partition_by": ["day"]}
    return echo_job(tmp_path, output=output, limits__max_failure_rate=1)


def test_readers_see_the_partitions_and_skip_the_others(job, tmp_path):
    assert run(job).complete
    out = tmp_path / "out"
    assert json.loads((out / "_shardwork/job.json").read_text())["format"] == 2
    frame = shardwork.Output(out).to_pandas()
    assert frame.groupby("day", dropna=False).size().tolist() == [6, 6, 6]
    wanted = {id for id in frame["id"] if id.startswith("1")}
    for part in out.glob("day=__*/*"):
        part.write_text("Only a reader that does not prune opens this.")
    sql = f"FROM read_parquet('{out}/*/*.parquet', hive_partitioning=true) WHERE day = 'a b/c'"
    assert set(duckdb.sql(sql).df()["id"]) == wanted
    table = ds.dataset(out, partitioning="hive").to_table(filter=ds.field("day") == "a b/c")
    assert set(table["id"].to_pylist()) == wanted
    for part in out.glob("day=__*/*"):
        part.unlink()
    assert set(pd.read_parquet(out, filters=[("day", "=", "a b/c")])["id"]) == wanted


def test_every_command_works_on_it(job, tmp_path):
    out, path = tmp_path / "out", job_file(tmp_path, job)
    run(job, limit=4)
    run(job)
    for command in (
        ["status", path],
        ["failures", out],
        ["verify", out],
        ["report", out],
        ["compare", out, out],
        ["export", out, tmp_path / "a.csv", "--where", "day = 'a b/c'", "--columns", "day"],
    ):
        result = invoke(*command)
        assert result.returncode == 0, result.stderr
    assert (tmp_path / "a.csv").read_text().count("a b/c") == 6
    fixed = changed(job, backend__options={"fixed": True})
    assert run(fixed, retry=True, allow_change=True).failed == 0
    put(next(out.glob("day=2026*/*")), "damaged")
    assert verify(str(out), repair=True).repaired
    put(tmp_path / "in/shop=x/loose/a.jsonl", numbered(1, "new"))
    assert run(changed(fixed, input__on_change="replace")).succeeded == 16
    assert verify(str(out)).ok

    chained = changed(fixed, input={"output": str(out)}, output__uri=f"{tmp_path}/next")
    assert run(chained).succeeded == 16
    assert len(list((tmp_path / "next").glob("day=*"))) == 3
    run(changed(job, output=str(out)), overwrite=True)
    assert not list(out.glob("day=*/*"))


def test_an_output_inside_its_input_is_not_read(job, tmp_path):
    job = changed(job, output__uri=f"{tmp_path}/in/out")
    run(job)
    assert run(job).processed == 0


def test_mistakes(job, tmp_path):
    with pytest.raises(JobError, match=r"lie in no folder dya="):
        run(changed(job, output__partition_by="dya"))
    put(tmp_path / "in/tag=1/a.jsonl", numbered(1, "t"))
    with pytest.raises(JobError, match="a column tag of its own"):
        run(changed(job, output__partition_by="tag"))
    run(job)
    with pytest.raises(JobError, match="was made with"):
        run(changed(job, output__partition_by="shop"), allow_change=True)
