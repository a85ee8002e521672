"""Which model wrote an output's rows: its files, its code, and the rows of each version."""

import json
import os
import re
import shutil
import sys
from collections import Counter

import pytest

from shardwork import JobError, Stopped
from shardwork.connectors.stores.client import connect_driver
from shardwork.connectors.stores.local import LocalDriver
from shardwork.jobs.commands.status import job_to_retry, status
from shardwork.jobs.config.load import build_job
from shardwork.jobs.deploy.job_export import export_job
from shardwork.jobs.deploy.serve import load_service
from shardwork.jobs.output.state import OutputFolder
from shardwork.jobs.output.versions import rows_by_version
from tests.support.harness import (
    InProcessExecutor,
    changed,
    cli,
    echo_job,
    files,
    invoke,
    job_file,
    numbered,
    put,
    rows,
    run,
    tuned,
    wav,
)


@pytest.fixture(autouse=True)
def corpus(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    put(tmp_path / "in/a.jsonl", numbered(12))


def reader_job(base, weights, **settings):
    backend = {"class": "tests.support.file_models:Reader", "files": {"weights": str(weights)}}
    return echo_job(base, backend=backend, resources__unit_rows=4, **settings)


def answers(base, column="read"):
    return Counter(row[column] for row in rows(base / "out").values())


def versions(base):
    return json.loads(invoke("status", base / "out", "--json").stdout)["versions"]


def as_the_release_stored_it(base):
    path = base / "out/_shardwork/job.json"
    stored = json.loads(path.read_text())
    stored.pop("files", None)
    del stored["settings"]["backend (code)"]
    path.write_text(json.dumps(stored))
    (base / "out/_shardwork/versions.json").unlink(missing_ok=True)


@pytest.mark.parametrize("given", ["model", "model/sub/w.txt"])
def test_other_files_are_refused_like_another_setting(tmp_path, store, given):
    store.put("model/sub/w.txt", b"one")
    job = reader_job(tmp_path, f"{store.uri}/{given}")
    run(job, limit=5)
    store.put("model/sub/w.txt", b"two")
    with pytest.raises(JobError, match=r"backend\.files\.weights: its files have changed"):
        run(job)
    run(job, allow_change=True)
    assert answers(tmp_path) == {"one": 5, "two": 7}
    assert all(path.endswith(given.rpartition("/")[2]) for path in answers(tmp_path, "path"))
    assert list(versions(tmp_path).values()) == [5, 7]
    assert run(job).complete


def test_other_bytes_of_the_same_size_and_time_are_noticed(tmp_path):
    weights = put(tmp_path / "w", "one")
    run(reader_job(tmp_path, weights))
    before = weights.stat()
    weights.write_text("two")
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(JobError, match="its files have changed"):
        run(reader_job(tmp_path, weights))


def test_files_that_are_touched_moved_or_uploaded_are_the_same_model(tmp_path, s3):
    put(tmp_path / "model/w", "one")
    run(reader_job(tmp_path, tmp_path / "model"), limit=2)
    os.utime(tmp_path / "model/w", (1, 1))
    put(tmp_path / "model/.lock", "")
    run(reader_job(tmp_path, tmp_path / "model"), limit=4)
    shutil.move(tmp_path / "model", tmp_path / "moved")
    run(reader_job(tmp_path, tmp_path / "moved"), limit=8)
    s3.put("copy/w", b"one")
    assert run(reader_job(tmp_path, f"{s3.uri}/copy")).complete
    assert list(versions(tmp_path).values()) == [12]


def test_a_finished_output_needs_no_model_and_an_unfinished_one_names_what_is_missing(tmp_path):
    weights = put(tmp_path / "w", "one")
    run(reader_job(tmp_path, weights))
    weights.unlink()
    assert run(reader_job(tmp_path, weights)).complete
    put(tmp_path / "in/b.jsonl", numbered(1, "b"))
    with pytest.raises(JobError, match=r"backend\.files\.weights: there is no file"):
        run(reader_job(tmp_path, weights))
    weights.write_text("two")
    with pytest.raises(JobError, match="its files have changed"):
        run(reader_job(tmp_path, weights))


def test_an_output_with_no_record_resumes_and_is_pinned_from_then_on(tmp_path):
    weights = put(tmp_path / "w", "one")
    run(reader_job(tmp_path, weights), limit=2)
    as_the_release_stored_it(tmp_path)
    assert not run(reader_job(tmp_path, weights), limit=6).warnings
    assert list(versions(tmp_path).values()) == [6]
    weights.write_text("two")
    with pytest.raises(JobError, match="its files have changed"):
        run(reader_job(tmp_path, weights))


def test_a_worker_loads_no_other_bytes_than_were_pinned(tmp_path, store):
    class Late(InProcessExecutor):
        def run(self, *arguments):
            store.put("w", b"two")
            shutil.rmtree(tmp_path / "cache", ignore_errors=True)
            return super().run(*arguments)

    store.put("w", b"one")
    with pytest.raises(Stopped, match="has changed since the run began"):
        run(reader_job(tmp_path, f"{store.uri}/w"), executor=Late())
    assert not rows(tmp_path / "out")


def test_files_that_change_while_they_are_loaded_stop_the_run(tmp_path):
    job = reader_job(tmp_path, put(tmp_path / "w", "one"), backend__options={"rewrites": True})
    with pytest.raises(Stopped, match="has changed since the run began"):
        run(job)


def test_files_are_fetched_once_per_machine(tmp_path, s3):
    reads = []

    def counting(scheme):
        driver = connect_driver(scheme)
        if scheme == "s3":
            read = driver.read
            driver.read = lambda uri, *where: reads.append(uri) or read(uri, *where)
        return driver

    s3.put("w.txt", b"one")
    job = reader_job(tmp_path, f"{s3.uri}/w.txt")
    run(job, tuned(counting), limit=4)
    run(job, tuned(counting), overwrite=True)
    assert (answers(tmp_path), len(reads)) == ({"one": 12}, 1)


def test_a_relative_path_is_anchored(tmp_path, monkeypatch):
    put(tmp_path / "w", "one")
    monkeypatch.chdir(tmp_path)
    job = reader_job(tmp_path, "w")
    run(job)
    assert job_to_retry("out", []).backend.files == {"weights": f"file://{tmp_path}/w"}
    sent = export_job(str(job_file(tmp_path, job)), [], with_secrets=True)
    assert sent.settings["backend"]["files"] == {"weights": f"{tmp_path}/w"}


def test_a_served_class_gets_its_files(tmp_path, s3):
    s3.put("w.txt", b"one")
    service = load_service(build_job(reader_job(tmp_path, f"{s3.uri}/w.txt")))
    (answer,) = service.answer(service.dialect.parse(b'{"id": 1}', "application/json"))
    assert json.loads(answer)["read"] == "one"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"backend__files": "w"}, "write it as a mapping"),
        ({"backend__files": {"a.b": "w"}}, "name of a keyword argument"),
        ({"backend__files__weights": ""}, "needs a path"),
        ({"backend__options": {"weights": 1}}, "in backend.options too"),
        ({"backend__files__more": __file__}, r"backend\.files do not fit.*'more'"),
    ],
)
def test_a_mistake_in_the_files_is_named(tmp_path, settings, message):
    result = invoke("plan", job_file(tmp_path, reader_job(tmp_path, __file__, **settings)))
    assert result.returncode == 2
    assert re.search(message, result.stderr)


@pytest.mark.slow
def test_real_workers_get_the_pinned_files(tmp_path, s3, executor):
    s3.put("model/w", b"one")
    job = reader_job(tmp_path, f"{s3.uri}/model", resources__executor=executor)
    result = cli("run", job_file(tmp_path, job))
    assert result.returncode == 0, result.stderr
    assert answers(tmp_path) == {"one": 12}


MODULE = """import pyarrow as pa
from own_words import WORD
class Model:
    def __call__(self, batch):
        return [{"text": WORD}] * len(batch)
"""


def test_edited_code_is_recorded_and_warned_of(tmp_path, monkeypatch):
    def warnings(limit):
        for name in ("own_model", "own_words", "own_rules"):
            sys.modules.pop(name, None)
        return run(job, limit=limit).warnings

    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    for number in range(5):
        put(tmp_path / f"clips/{number}.wav", wav())
    put(tmp_path / "own_model.py", MODULE)
    put(tmp_path / "own_words.py", "WORD = 'one'")
    put(tmp_path / "own_rules.py", "def tidy(text): return text")
    job = {"task": "transcribe", "input": "clips", "output": "out", "clean": "own_rules:tidy"}
    job["backend"] = {"class": "own_model:Model"}
    assert warnings(1) == []
    put(tmp_path / "own_model.py", f"# A comment.\n{MODULE}")
    assert warnings(2) == []
    put(tmp_path / "own_words.py", "WORD = 'two'")
    assert [text[:37] for text in warnings(3)] == ["The code of backend.class has been ed"]
    put(tmp_path / "own_rules.py", "def tidy(text): return text.upper()")
    assert [text[:22] for text in warnings(4)] == ["The code of clean has "]
    assert warnings(5) == []
    assert answers(tmp_path, "text") == {"one": 2, "two": 1, "TWO": 2}
    assert list(versions(tmp_path).values()) == [2, 3]
    changes = json.loads((tmp_path / "out/_shardwork/job.json").read_text())["changes"]
    assert [list(one["settings"]) for one in changes] == [["backend (code)"], ["clean (code)"]]


def versioned(base, version, **options):
    job = echo_job(base, resources__unit_rows=4, limits__max_failure_rate=1)
    return changed(job, backend__version=version, backend__options={"tag": version, **options})


def test_rows_are_counted_by_version_after_limits_and_retries(tmp_path):
    put(tmp_path / "in/a.jsonl", numbered(12, **{"raise": [1, 7]}))
    assert run(versioned(tmp_path, "v1"), limit=5).versions == {"v1": 5}
    run(versioned(tmp_path, "v2"), limit=10, allow_change=True)
    assert versions(tmp_path) == {"v1": 5, "v2": 5}
    run(versioned(tmp_path, "v3", fixed=True), retry=True, allow_change=True)
    assert versions(tmp_path) == answers(tmp_path, "tag") == {"v1": 4, "v2": 4, "v3": 2}
    run(versioned(tmp_path, "v1"), allow_change=True)
    expected = {"v1": 6, "v2": 4, "v3": 2}
    assert versions(tmp_path) == answers(tmp_path, "tag") == expected
    assert "      4 by v2\n" in invoke("status", tmp_path / "out").stdout

    report = json.loads(invoke("report", tmp_path / "out", "--json").stdout)
    assert report["versions"] == expected
    assert "<bdi>v2</bdi>" in (tmp_path / "out/_shardwork/report.html").read_text()
    put(tmp_path / "out/_shardwork/versions.json", "damaged")
    assert versions(tmp_path) == expected
    as_the_release_stored_it(tmp_path)
    assert versions(tmp_path) == expected

    min((tmp_path / "out").glob("part-*")).unlink()
    run(versioned(tmp_path, "v4", fixed=True), allow_change=True)
    assert versions(tmp_path) == answers(tmp_path, "tag")


def test_counting_by_version_reads_no_part_even_during_a_run(tmp_path):
    class NoParts(LocalDriver):
        def read(self, uri, start, length):
            assert "/part-" not in uri
            return super().read(uri, start, length)

    def count(work):
        uri = f"file://{tmp_path}/out"
        state = OutputFolder(tuned(), uri).load()
        seen.append(rows_by_version(OutputFolder(tuned(lambda scheme: NoParts()), uri), state))

    seen = []
    run(versioned(tmp_path, "v1"), limit=4)
    run(versioned(tmp_path, "v2"), executor=InProcessExecutor(count), allow_change=True)
    before = files(tmp_path / "out")
    count(None)
    assert (seen[0], seen[-1]) == ({"v1": 4}, {"v1": 4, "v2": 8})
    assert status(f"{tmp_path}/out").versions == seen[-1]
    assert files(tmp_path / "out") == before
