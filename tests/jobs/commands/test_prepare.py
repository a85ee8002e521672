"""`prepare`, and the jobs that read what it wrote."""

import io
import json
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from shardwork import JobError, Stopped
from shardwork.jobs.commands.prepare import preparation
from shardwork.jobs.commands.status import job_to_retry
from tests.support.harness import (
    changed,
    cli,
    echo_job,
    errors,
    job_file,
    jsonl,
    listener_job,
    numbered,
    put,
    rows,
    run,
    wav,
)


def prepare(tmp_path, job, *overrides):
    prepared = preparation(str(job_file(tmp_path, job)), f"{tmp_path}/packed", overrides)
    return run(prepared.model_dump())


def same_through_parts(tmp_path, job):
    """The job gives the same rows from the prepared parts, once the corpus itself is gone."""
    job = changed(job, limits__max_failure_rate=1)
    run(job)
    prepare(tmp_path, job)
    shutil.rmtree(tmp_path / "in")
    run(changed(job, input__uri=f"{tmp_path}/packed", output=f"{tmp_path}/later"))
    direct, later = rows(tmp_path / "out"), rows(tmp_path / "later")
    for row in (*direct.values(), *later.values()):
        del row["processed_at"]
    assert later == direct
    return later


@pytest.fixture
def job(tmp_path):
    for number in range(5):
        put(tmp_path / f"in/day=mon/{number}.wav", wav(0.1 * (number + 1), rate=8000))
    put(tmp_path / "in/broken.wav", "broken")
    return listener_job(tmp_path, input__keep=["day"], limits__max_failure_rate=1)


def test_recordings_keep_their_bytes_ids_sources_and_failures(job, tmp_path):
    later = same_through_parts(tmp_path, job)
    assert (later["broken.wav"]["error"], later["day=mon/0.wav"]["input_day"]) == ("corrupt", "mon")
    assert rows(tmp_path / "packed")["day=mon/0.wav"]["media"] == wav(0.1, rate=8000)
    # One for each worker.
    assert len(list(tmp_path.glob("packed/part-*"))) == 2


def test_slices_of_a_manifest(tmp_path):
    put(tmp_path / "in/a.wav", wav(3, rate=22050))
    slices = [{"n": n, "audio": "a.wav", "at": n, "for": 0.5, "in": "de"} for n in (0, 2, 9)]
    put(tmp_path / "in/m.jsonl", jsonl([*slices, {"n": 5, "audio": "gone.wav"}]) + b"{\n")
    fields = {"media": "audio", "id": "n", "offset": "at", "duration": "for", "language": "in"}
    job = listener_job(tmp_path, input={"uri": f"{tmp_path}/in", "keep": {"at": "int8"}, **fields})
    later = same_through_parts(tmp_path, job)
    assert [later["2"][name] for name in ("samples", "language", "input_at")] == [8000, "de", 2]
    assert sorted(errors(tmp_path / "later").values()) == ["invalid_record"] * 2 + ["missing"]


def test_photos(tmp_path):
    Image.new("RGB", (640, 200)).save(file := io.BytesIO(), "JPEG")
    put(tmp_path / "in/a.jpg", file.getvalue())
    put(tmp_path / "in/cut.jpg", file.getvalue()[:-200])
    job = listener_job(tmp_path, task="detect", backend__class="tests.support.models:Looker")
    assert same_through_parts(tmp_path, job)["a.jpg"]["width"] == 640
    assert errors(tmp_path / "packed") == {"cut.jpg": "corrupt"}


@pytest.mark.parametrize("media", [None, "file"])
def test_records(tmp_path, media):
    put(tmp_path / "in/x.bin", b"\x00bytes")
    put(tmp_path / "in/a.jsonl", jsonl([{"id": "é", "file": "x.bin", "n": 10**30}]) + b"[]\n")
    later = same_through_parts(tmp_path, echo_job(tmp_path, input__media=media))
    assert json.loads(later["é"]["seen"])["n"] == 10**30


def test_a_fixed_file_reaches_the_later_output_once(job, tmp_path):
    later = changed(job, input__uri=f"{tmp_path}/packed")
    prepare(tmp_path, job)
    run(later)
    assert run(job_to_retry(f"{tmp_path}/out", []).model_dump(), retry=True).processed == 1
    put(tmp_path / "in/broken.wav", wav())
    prepare(tmp_path, job, "input.on_change=replace")
    for choice in ("stop", "keep"):
        with pytest.raises(Stopped, match="replace"):
            run(changed(later, input__on_change=choice))
        assert len(rows(tmp_path / "out")) == 6
    assert (
        run(changed(later, input__on_change="replace")).succeeded
        == len(rows(tmp_path / "out"))
        == 6
    )


def test_parts_that_do_not_fit_the_job_are_refused(job, tmp_path):
    prepare(tmp_path, job)
    with pytest.raises(JobError, match="prepared for task: transcribe"):
        run(changed(job, task="detect", input=f"{tmp_path}/packed"))
    with pytest.raises(JobError, match="only input"):
        run(changed(job, input=[f"{tmp_path}/packed", f"{tmp_path}/in"]))


def test_the_command_needs_neither_the_model_nor_its_secrets(tmp_path):
    put(tmp_path / "in/a.jsonl", numbered(3))
    job = echo_job(tmp_path, backend={"type": "http", "url": "${NOT_SET}"})
    result = cli("prepare", job_file(tmp_path, job), tmp_path / "packed", "--json")
    assert json.loads(result.stdout)["succeeded"] == 3, result.stderr


def test_another_preparation_of_the_same_rows_does_not_double_them(job, tmp_path):
    prepare(tmp_path, job)
    shutil.copytree(tmp_path / "packed", tmp_path / "again")
    later = changed(job, input__uri=f"{tmp_path}/packed/**/*.parquet", input__root=str(tmp_path))
    run(later)
    with pytest.raises(Stopped, match="replace"):
        run(changed(later, input__uri=f"{tmp_path}/again"))
    assert len(rows(tmp_path / "out")) == 6


def test_values_that_json_would_change_are_refused(tmp_path):
    (tmp_path / "in").mkdir()
    pq.write_table(pa.table({"id": [1], "blob": [b"\xff"]}), tmp_path / "in/a.parquet")
    with pytest.raises(Stopped, match="has no bytes"):
        prepare(tmp_path, echo_job(tmp_path))
