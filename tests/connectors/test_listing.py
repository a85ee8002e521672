"""Which files a job reads, in every kind of store."""

import errno
import os

import pytest

from shardwork import JobError
from shardwork.connectors.errors import StoreError
from shardwork.connectors.stores.client import Stores
from shardwork.connectors.stores.local import LocalDriver
from tests.support.drivers import Intercept
from tests.support.harness import (
    changed,
    echo_job,
    errors,
    listener_job,
    numbered,
    put,
    rows,
    run,
    tuned,
    wav,
)


def ids(store, job):
    run(job, overwrite=True)
    written = store.rows("out")
    assert not [row["error_message"] for row in written if row["error"]]
    return sorted(row["id"] for row in written)


@pytest.mark.parametrize("name", ["lost+found", ".Trash-0", "private"])
def test_only_a_disks_own_folders_may_be_unreadable(tmp_path, monkeypatch, name):
    put(tmp_path / "in/a.jsonl", numbered(1))
    (tmp_path / "in" / name).mkdir()
    scandir = os.scandir

    # Permissions would not stop root, as which the tests may run.
    def denying(path):
        if str(path).endswith(name):
            raise PermissionError(errno.EACCES, "Permission denied", path)
        return scandir(path)

    monkeypatch.setattr(os, "scandir", denying)
    listing = Stores().list(f"file://{tmp_path}/in/")
    if name == "private":
        with pytest.raises(StoreError, match="denied"):
            list(listing)
    else:
        assert [entry.uri for entry in listing] == [f"file://{tmp_path}/in/a.jsonl"]


def test_keys_are_exact(store):
    keys = ["00%3A00.wav", "take#2.wav", "trip data/a.wav", "why?.wav", "x; y/b.wav", "中+文.WAV"]
    for key in keys:
        store.put(f"in/{key}", wav())
    assert ids(store, listener_job(store.uri)) == keys
    assert {row["source"] for row in store.rows("out")} == {f"{store.uri}/in/{key}" for key in keys}


def test_a_name_that_exists_is_not_a_glob(store):
    store.put("in/bird[1].wav", wav(0.1))
    store.put("in/bird1.wav", wav(0.2))
    job = listener_job(store.uri, input=f"{store.uri}/in/bird[1].wav")
    assert ids(store, job) == ["bird[1].wav"]
    assert store.rows("out")[0]["samples"] == 1600
    assert ids(store, changed(job, input=f"{store.uri}/in/bird[0-9].wav")) == ["bird1.wav"]


def test_a_glob_works_below_a_folder_with_brackets(store):
    store.put("calls [2026]/a.wav", wav())
    store.put("calls 2/b.wav", wav())
    assert ids(store, listener_job(store.uri, input=f"{store.uri}/calls [2026]/*.wav")) == ["a.wav"]


@pytest.mark.parametrize("kind", ["s3", "gcs"])
def test_folder_markers_are_not_files(request, kind):
    store = request.getfixturevalue(kind)
    for marker in ("in", "in/", "in/sub/", "in/other", "out/"):
        store.put(marker, b"")
    for key in ("in/sub/a.wav", "in/other/b.wav", "inside/c.wav"):
        store.put(key, wav())
    assert ids(store, listener_job(store.uri)) == ["other/b.wav", "sub/a.wav"]


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["in/*.wav"], ["a.wav"]),
        (["in/**/*.wav"], ["a.wav", "x/b.wav", "x/y/c.wav"]),
        (["in/x*"], ["x/b.wav", "x/y/c.wav"]),
        (["in/*"], ["a.wav", "x/b.wav", "x/y/c.wav"]),
        (["in/*.bin"], ["d.bin"]),
        (["in/x", "in/x/y/c.wav", "in/x/"], ["b.wav", "y/c.wav"]),
        (["in/x/y", "in/a.wav"], ["a.wav", "x/y/c.wav"]),
    ],
)
def test_globs_and_lists(local, names, expected):
    for key in ("a.wav", "x/b.wav", "x/y/c.wav", "d.bin", "notes.txt", "x/.hidden.wav"):
        local.put(f"in/{key}", wav())
    job = listener_job(local.uri, input=[f"{local.uri}/{name}" for name in names])
    assert ids(local, job) == expected


def test_hidden_files_other_kinds_and_outputs_are_skipped(tmp_path):
    put(tmp_path / "in/a.jsonl", numbered(3))
    for name in ("._a.jsonl", ".cache/b.jsonl", "_temporary/0/a.jsonl", "README.md"):
        put(tmp_path / "in" / name, "x")
    job = echo_job(tmp_path, output=f"{tmp_path}/in/results")
    assert run(job).passed_over == {"hidden": 3, "other_kind": 1}
    again = run(job)
    assert (again.rows, again.processed) == (3, 0)
    assert again.passed_over["output"] > 0


@pytest.mark.parametrize("names", [["in", "in/*.bin", "in/*"], ["in/*.bin", "in", "in/*"]])
def test_a_file_that_several_names_match_counts_once(tmp_path, names):
    for name in ("a.wav", "b.bin", "notes.txt"):
        put(tmp_path / "in" / name, wav())
    summary = run(listener_job(tmp_path, input=[f"{tmp_path}/{name}" for name in names]))
    assert (summary.rows, summary.passed_over) == (2, {"other_kind": 1})


def test_a_local_listing_continues_after_a_page_that_failed(tmp_path):
    names = [put(tmp_path / f"{number}", "").as_uri() for number in range(7)]

    def fail_second_call(call):
        if len(driver.calls) == 2:
            raise StoreError("unavailable", "down")
        return call.proceed()

    driver = Intercept(fail_second_call, connect=lambda scheme: LocalDriver(page_size=3))
    stores = tuned(connect=driver, backoff_scale=0)
    assert [file.uri for file in stores.list(f"file://{tmp_path}/")] == names
    assert [call.method for call in driver.calls] == ["page"] * 4


def test_one_job_can_read_the_output_of_another(tmp_path):
    put(tmp_path / "in/a.jsonl", numbered(3))
    run(echo_job(tmp_path))
    run(echo_job(tmp_path, input__uri=f"{tmp_path}/out", output=f"{tmp_path}/next"))
    assert rows(tmp_path / "next").keys() == {"0", "1", "2"}


def test_links_and_names_that_are_not_utf8(tmp_path):
    put(tmp_path / "elsewhere/a.wav", wav())
    put(tmp_path / "in" / os.fsdecode(b"caf\xe9.wav"), wav())
    (tmp_path / "in/linked").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "in/loop").symlink_to(tmp_path / "in")
    put(tmp_path / "in/2026/b.wav", wav())
    (tmp_path / "in/latest").symlink_to("2026")
    (tmp_path / "in/gone.wav").symlink_to(tmp_path / "nothing")
    os.mkfifo(tmp_path / "in/pipe.wav")
    run(listener_job(tmp_path, limits__max_failure_rate=1))
    assert rows(tmp_path / "out").keys() == {
        "caf\\udce9.wav",
        "linked/a.wav",
        "gone.wav",
        "2026/b.wav",
    }
    assert errors(tmp_path / "out") == {"gone.wav": "missing"}
    assert run(listener_job(tmp_path, limits__max_failure_rate=1)).processed == 0
    (tmp_path / "in" / os.fsdecode(b"caf\xe9.wav")).unlink()
    assert run(listener_job(tmp_path, limits__max_failure_rate=1)).removed == [
        f"{tmp_path}/in/caf\\udce9.wav"
    ]


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("typo", "does not exist"),
        ("in", "Skipped: 1 file with an unsupported extension"),
        ("in/a.csv", "input.media"),
    ],
)
def test_matching_nothing_is_an_error(store, name, words):
    store.put("in/a.csv", b"audio\n")
    with pytest.raises(JobError, match=words):
        run(listener_job(store.uri, input=f"{store.uri}/{name}"))
    assert store.keys() == ["in/a.csv"]


def test_a_listing_follows_its_pages(s3):
    for number in range(1005):
        s3.put(f"in/{number:04}", b"")
    assert len(list(Stores().list(f"{s3.uri}/in/"))) == 1005
