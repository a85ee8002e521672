"""`verify` finds each kind of damage, and after `--repair` a run completes the output."""

import json
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from shardwork.jobs.commands.prepare import preparation
from shardwork.jobs.commands.verify.text import verify_lines
from shardwork.jobs.commands.verify.verify import verify
from tests.jobs.planning.test_streaming import huge
from tests.support.harness import (
    changed,
    cli,
    echo_job,
    job_file,
    listener_job,
    numbered,
    put,
    rows,
    run,
    wav,
)


@pytest.fixture
def job(tmp_path):
    put(tmp_path / "in/a.jsonl", numbered(20, **{"raise": [3]}))
    job = echo_job(tmp_path, resources__unit_rows=5, limits__max_failure_rate=1)
    run(job)
    return job


def faults(output, **options):
    return [(fault.kind, fault.file) for fault in verify(str(output), **options).faults]


def flip_a_bit(part):
    data = bytearray(part.read_bytes())
    data[pq.read_metadata(part).row_group(0).column(1).data_page_offset - 3] ^= 1
    part.write_bytes(data)


def from_another_output(part):
    other = part.parents[1] / "other"
    run(
        echo_job(
            part.parents[1], output=str(other), resources__unit_rows=5, limits__max_failure_rate=1
        )
    )
    shutil.copy(other / part.name, part)


def rewritten(change):
    return lambda part: pq.write_table(change(pq.read_table(part)), part)


FIRST, SECOND = "part-00000-000000.parquet", "part-00000-000001.parquet"
DAMAGE = {
    "deleted": (lambda part: part.unlink(), "missing", FIRST),
    "truncated": (lambda part: put(part, part.read_bytes()[:-20]), "unreadable", FIRST),
    "emptied": (lambda part: put(part, ""), "unreadable", FIRST),
    "flipped": (flip_a_bit, "unreadable", FIRST),
    "copied beside": (
        lambda part: shutil.copy(part, part.with_name("copy.parquet")),
        "stray",
        "copy.parquet",
    ),
    "copied as a new unit": (
        lambda part: shutil.copy(part, part.with_name("part-00009-000000.parquet")),
        "stray",
        "part-00009-000000.parquet",
    ),
    "copied over": (lambda part: shutil.copy(part, part.with_name(SECOND)), "rows", SECOND),
    "foreign": (from_another_output, "foreign", FIRST),
    "other columns": (rewritten(lambda table: table.drop_columns("tag")), "schema", FIRST),
    "a row less": (rewritten(lambda table: table[1:]), "rows", FIRST),
    "a row twice": (rewritten(lambda table: pa.concat_tables([table, table[:1]])), "rows", FIRST),
}


@pytest.mark.parametrize("name", DAMAGE)
def test_damage_is_found_and_repaired(job, tmp_path, name):
    out, (damage, kind, file) = tmp_path / "out", DAMAGE[name]
    assert faults(out) == []
    damage(out / FIRST)
    assert faults(out) == [(kind, file)]
    assert faults(out, quick=True) == ([] if name == "a row less" else [(kind, file)])
    assert faults(out, repair=True) == [(kind, file)]
    assert (out / "_SUCCESS").exists() == (kind == "stray")
    assert len(list(out.glob(".set-aside/*/*"))) == (name != "deleted")
    assert run(job).processed == (0 if kind == "stray" else 5)
    assert (faults(out), len(rows(out))) == ([], 20)


def test_a_valid_output_is_reported_as_ok(job, tmp_path):
    assert next(verify_lines(verify(f"{tmp_path}/out"))).startswith("OK: 20 rows in 4 valid files")


def test_in_every_store(store):
    store.put("in/a.wav", wav())
    store.put("in/b.wav", b"broken")
    run(listener_job(store.uri, limits__max_failure_rate=1))
    assert faults(f"{store.uri}/out") == []
    store.put(f"out/{FIRST}", b"PAR1")
    assert faults(f"{store.uri}/out", repair=True) == [("unreadable", FIRST)]
    assert (
        run(listener_job(store.uri, limits__max_failure_rate=1)).rows == len(store.rows("out")) == 2
    )


@pytest.mark.parametrize("name", ["a.jsonl.gz", "a.csv", "a.parquet"])
@pytest.mark.parametrize("truncated", [False, True])
def test_valid_outputs_of_each_format_pass(tmp_path, name, truncated):
    data = huge(name, 50)
    put(tmp_path / "in" / name, data[: len(data) // 2] if truncated else data)
    job = echo_job(tmp_path, resources__unit_rows=7, limits__max_failure_rate=1)
    run(job)
    run(preparation(str(job_file(tmp_path, job)), f"{tmp_path}/packed", []).model_dump())
    run(changed(job, input__uri=f"{tmp_path}/packed", output=f"{tmp_path}/later"))
    for output in ("out", "packed", "later"):
        assert faults(tmp_path / output) == faults(tmp_path / output, quick=True) == []


def test_the_corpus_is_compared_and_repeated_ids_are_named(job, tmp_path):
    put(tmp_path / "in/b.jsonl", numbered(2))
    assert faults(tmp_path / "out") == [("corpus", None)]
    run(job, limit=21)
    assert [kind for kind, _ in faults(tmp_path / "out")] == ["unfinished"]
    run(job)
    (tmp_path / "in/b.jsonl").unlink()
    result = cli("verify", tmp_path / "out", "--json")
    printed = json.loads(result.stdout)
    assert (result.returncode, printed["repeated_ids"], len(printed["warnings"])) == (0, 2, 3)
    put(tmp_path / "in/a.jsonl", numbered(21))
    result = cli("verify", tmp_path / "out")
    assert (result.returncode, "a.jsonl has changed" in result.stdout) == (1, True)


def test_a_corrupt_recording_does_not_hide_the_rows_after_it(tmp_path):
    (tmp_path / "in").mkdir()
    pq.write_table(pa.table({"audio": [wav(), b"broken", wav()]}), tmp_path / "in/a.parquet")
    job = listener_job(tmp_path, input__media="audio", limits__max_failure_rate=1)
    run(changed(job, resources__unit_rows=3))
    rewritten(lambda table: table[:2])(tmp_path / "out" / FIRST)
    assert faults(tmp_path / "out") == [("rows", FIRST)]
