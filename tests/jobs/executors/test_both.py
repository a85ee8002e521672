"""The two executors give the same output, and each finishes what the other has begun."""

import gzip
import tempfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import ray
from hypothesis import given, settings
from hypothesis import strategies as st

import shardwork
from tests.support.harness import changed, echo_job, invoke, journal, jsonl, numbered, put, rows

pytestmark = pytest.mark.ray

RECORDS = st.lists(
    st.fixed_dictionaries(
        {"id": st.text("aé,\n1", max_size=3), "do": st.sampled_from([None, None, "raise"])},
        optional={"k": st.sampled_from(["1", "x", None])},
    ),
    min_size=8,
    max_size=40,
)
ODD_LINES = st.lists(st.sampled_from([b"", b"{", b"[]", b'{"id": 1.10}', b"\xff"]), min_size=1)


@pytest.fixture(scope="module", autouse=True)
def running_ray():
    ray.init("local", num_cpus=2, include_dashboard=False)
    yield
    ray.shutdown()


@pytest.mark.slow
@pytest.mark.parametrize("model", ["Echo", "ArrowEcho"])
@settings(max_examples=4)
@given(
    plain=RECORDS,
    odd=ODD_LINES,
    packed=RECORDS,
    typed=RECORDS,
    keep=st.sampled_from([{"k": "int64"}, ["k"]]),
    unit_rows=st.sampled_from([None, 7]),
)
def test_both_give_the_same_rows(model, plain, odd, packed, typed, keep, unit_rows):
    with tempfile.TemporaryDirectory() as folder:
        put(Path(folder, "in/a.jsonl"), jsonl(plain) + b"\n".join([*odd, jsonl(plain)]))
        put(Path(folder, "in/b.jsonl.gz"), gzip.compress(jsonl(packed)))
        pq.write_table(pa.Table.from_pylist(typed), f"{folder}/in/c.parquet")
        job = echo_job(
            folder,
            input__keep=keep,
            backend__class=f"tests.support.models:{model}",
            resources__unit_rows=unit_rows,
            limits__max_failure_rate=1,
        )
        outputs = []
        for executor in ("local", "ray"):
            out = f"{folder}/{executor}"
            assert shardwork.run(changed(job, output=out, resources__executor=executor)).complete
            outputs.append(pq.read_table(out).drop_columns("processed_at").sort_by("source"))
    assert outputs[0] == outputs[1]
    assert len(outputs[0]) == 2 * len(plain) + sum(map(bool, odd)) + len(packed) + len(typed)


def test_each_finishes_what_the_other_has_begun(tmp_path, capsys):
    put(tmp_path / "in/a.jsonl", numbered(3000))
    job = echo_job(tmp_path, backend__options__journal=f"{tmp_path}/seen")
    for executor, limit in [("local", 5), ("auto", 1500), ("local", None)]:
        shardwork.run(changed(job, resources__executor=executor), limit=limit)
        expected = executor.replace("auto", "ray, since Ray is running")
        assert capsys.readouterr().err.startswith(f"Executor: {expected}")
    assert len(rows(tmp_path / "out")) == len(journal(tmp_path / "seen")) == 3000
    assert invoke("verify", tmp_path / "out").returncode == 0
