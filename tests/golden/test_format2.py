"""Partitioned outputs, as the first release that had them wrote them."""

import shutil

import pytest

import shardwork
from tests.golden.format2.write import HERE, job, write_input
from tests.support.harness import changed, run


@pytest.mark.parametrize(("name", "written"), [("complete", 9), ("limited", 4)])
def test_it_is_read_finished_and_retried(tmp_path, name, written):
    write_input(tmp_path)
    output = shardwork.Output(shutil.copytree(HERE / name, tmp_path / "out"))
    before = output.to_arrow().to_pylist()
    assert len(before) == written
    assert {(row["id"][0], row["day"]) for row in before} >= {("0", "2026-01-01"), ("1", "a b")}
    assert run(job(tmp_path)).processed == 9 - written
    fixed = changed(job(tmp_path), backend__options={"fixed": True})
    assert run(fixed, retry=True, allow_change=True).succeeded == 9
    after = output.to_arrow().to_pylist()
    assert all(row in after for row in before if not row["error"])
    assert output.verify().ok
