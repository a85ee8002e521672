"""Choosing what `export` writes, NeMo manifests, and `status --watch`."""

import json
import subprocess
import sys

import pyarrow.dataset as ds
import pytest

from tests.jobs.worker.test_steps import calls
from tests.support.harness import (
    changed,
    echo_job,
    invoke,
    job_file,
    jsonl,
    numbered,
    put,
    run,
    started,
    wait_for,
)
from tests.support.loopback import ROOT
from tests.support.servers import require


@pytest.fixture
def out(tmp_path):
    job = calls(tmp_path, (1, 8, 9), input__keep="note", limits__max_failure_rate=1)
    (tmp_path / "in/9.wav").unlink()
    run(job)
    return tmp_path / "out"


def exported(out, *flags, name="rows.jsonl"):
    result = invoke("export", out, out.parent / name, "--overwrite", *flags)
    assert result.returncode == 0, result.stderr
    return list(map(json.loads, (out.parent / name).read_text().splitlines()))


def test_where_columns_and_explode(out):
    assert exported(out, "--where", "duration > 0.5", "--columns", "id") == [{"id": "8"}]
    (row,) = exported(out, "--where", "id = '8'")
    segments = exported(out, "--explode", "segments", "--where", "id = '8'")
    assert [one["text"] for one in segments] == [one["text"] for one in row["segments"]]
    words = exported(out, "--explode", "words", "--columns", "id, start,text")
    expected = [word["text"] for one in row["segments"] for word in one["words"]]
    assert [word["text"] for word in words if word["id"] == "8"] == expected != []
    assert list(words[0]) == ["id", "start", "text"]
    invoke("export", out, out.parent / "srt", "--format", "srt", "--where", "id = '1'")
    assert [path.name for path in (out.parent / "srt").iterdir()] == ["1.srt"]


def test_partitions_replace_those_of_an_earlier_export(out):
    for where, ids in (("true", [1, 8, 9]), ("error IS NULL", [1, 8])):
        flags = "--partition-by", "id", "--where", where, "--columns", "text", "--overwrite"
        assert invoke("export", out, out.parent / "by", *flags).returncode == 0
        table = ds.dataset(out.parent / "by", partitioning="hive").to_table()
        assert (table.column_names, sorted(table["id"].to_pylist())) == (["text", "id"], ids)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--where", "duraton > 1"], "duration"),
        (["--where", "true; DROP TABLE a"], "--where"),
        (["--where", "id IN (FROM read_csv('/etc/passwd'))"], "disabled"),
        (["--columns", "txet"], "no column 'txet'"),
        (["--explode", "detections"], "has no detections"),
        (["--partition-by", "id", "--format", "csv"], "--format parquet"),
    ],
)
def test_a_mistake_writes_nothing(out, flags, words):
    result = invoke("export", out, out.parent / "a.jsonl", *flags)
    assert (result.returncode, words in result.stderr) == (2, True), result.stderr
    assert not (out.parent / "a.jsonl").exists()


@pytest.mark.parametrize("keep", [[], ["audio", "at"]])
def test_a_nemo_line_says_where_its_audio_is(tmp_path, keep):
    job = calls(tmp_path, (8,), input__offset="at", input__keep=keep, input__on_change="by_id")
    records = [{"id": 1, "audio": "8.wav", "at": 0.3}]
    put(tmp_path / "in/m.jsonl", jsonl(records))
    run(job)
    (line,) = exported(tmp_path / "out", "--format", "nemo", "--columns", "id")
    assert (line["audio_filepath"], line["id"]) == (f"{tmp_path}/in/8.wav", "1")
    assert (line["offset"], line["duration"]) == (0.3, 0.5)
    put(tmp_path / "in/m.jsonl", b"\n" + jsonl(records))
    assert len(exported(tmp_path / "out", "--format", "nemo")) == bool(keep)


def test_nemos_own_reader_loads_the_manifest(out):
    reader = require(ROOT / ".tools/nemo/nemo/collections/common/parts/preprocessing/manifest.py")
    lines = exported(out, "--format", "nemo", name="train.json")
    program = (
        "import json, runpy, sys; read = runpy.run_path(sys.argv[1])['item_iter']; "
        "print(json.dumps([[i['audio_file'], i['duration'], i['text']] "
        "for i in read(sys.argv[2])]))"
    )
    command = [sys.executable, "-c", program, reader, out.parent / "train.json"]
    printed = subprocess.check_output(command, cwd=ROOT / ".tools/nemo")
    found = json.loads(printed.splitlines()[-1])
    assert [one[:2] for one in found] == [[f"{out.parent}/in/{n}.wav", n / 10] for n in (1, 8)]
    assert [one[2] for one in found] == [line["text"] for line in lines]


def test_watch_follows_a_run_to_its_end(tmp_path):
    put(tmp_path / "in/a.jsonl", numbered(60))
    job = echo_job(tmp_path, resources={"unit_rows": 4, "workers": 1, "executor": "local"})
    job = changed(job, backend__options={"seconds": 0.3})
    with started("run", job_file(tmp_path, job)):
        wait_for(lambda: list(tmp_path.glob("out/part-*")))
        result = invoke("status", tmp_path / "out", "--watch")
    first, *_, last = result.stdout.splitlines()
    assert "/60 rows, 0 failed, " in first
    assert " rows/s, 0:0" in first
    assert last.startswith("Complete: 60 rows")
