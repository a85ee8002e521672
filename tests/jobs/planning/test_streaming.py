"""Corpora that are listed, split and run at the same time."""

import gzip
import io
import itertools
import os
import threading

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from shardwork import Stopped
from shardwork.connectors.errors import FatalError
from shardwork.connectors.stores.local import LocalDriver
from shardwork.connectors.stores.walk import has_large_folders
from shardwork.jobs.commands.status import status
from shardwork.jobs.output.format import segment_file
from tests.support.drivers import Intercept
from tests.support.harness import (
    InProcessExecutor,
    changed,
    echo_job,
    journal,
    jsonl,
    listener_job,
    numbered,
    put,
    rows,
    run,
    tuned,
    wait_for,
    wav,
)


def in_small_steps(handle=lambda call: call.proceed(), pause=0):
    """Stores that list and plan three files at a time, and pass each call to `handle`."""
    return tuned(
        connect=Intercept(handle, connect=lambda scheme: LocalDriver(page_size=3)),
        listing_batch_files=3,
        listing_pause_seconds=pause,
        segment_splits=3,
        sample_splits=2,
    )


def before_page(number, act):
    """As `in_small_steps`, and calls `act` before that page of the input is listed."""
    pages = itertools.count(1)

    def handle(call):
        if call.method == "page" and "/in/" in call.uri and next(pages) == number:
            act()
        return call.proceed()

    return in_small_steps(handle)


def refuse():
    raise FatalError("no more")


@pytest.fixture
def job(tmp_path):
    for number in range(20):
        put(tmp_path / f"in/{number:02}.jsonl", numbered(2, f"{number}-"))
    return echo_job(tmp_path, resources__unit_rows=2, backend__options__journal=f"{tmp_path}/seen")


def test_parts_are_committed_before_the_listing_ends_also_on_a_rerun(job, tmp_path):
    first_part = tmp_path / "out/part-00000-000000.parquet"
    for _ in range(2):
        assert run(job, before_page(4, lambda: wait_for(first_part.exists, 20))).complete
        assert len(rows(tmp_path / "out")) == 40
        first_part.unlink()


def test_an_output_is_not_complete_until_a_listing_has_ended(job, tmp_path):
    with pytest.raises(Stopped, match="no more") as stopped:
        run(job, before_page(4, refuse))
    assert (stopped.value.summary.rows, stopped.value.summary.pending) == (18, 0)
    assert not run(job, in_small_steps(), retry=True).complete
    assert run(job, in_small_steps()).complete
    assert len(rows(tmp_path / "out")) == len(journal(tmp_path / "seen")) == 40


def test_changes_are_applied_while_new_files_run(job, tmp_path):
    run(job, in_small_steps())
    put(tmp_path / "in/19.jsonl", numbered(3, "new-"))
    put(tmp_path / "in/00a.jsonl", numbered(1, "early-"))
    (tmp_path / "in/07.jsonl").unlink()
    summary = run(changed(job, input__on_change="replace"), in_small_steps())
    assert (summary.rows, summary.processed, summary.complete) == (42, 4, True)
    assert summary.removed == [f"{tmp_path}/in/07.jsonl"]
    assert len(rows(tmp_path / "out")) == status(str(tmp_path / "out")).rows == 42


def test_limit_does_not_wait_for_the_listing(job, tmp_path):
    released = threading.Event()
    summary = run(job, before_page(3, lambda: released.wait(60)), limit=3)
    released.set()
    assert (summary.rows, summary.complete, summary.pending <= 9) == (3, False, True)
    assert run(job, in_small_steps()).rows == len(journal(tmp_path / "seen")) == 40


def huge(name, count):
    texts = [f"{number:040}" for number in range(count)]
    if name.endswith(".parquet"):
        file = io.BytesIO()
        pq.write_table(pa.table({"id": texts}), file, compression="none", use_dictionary=False)
        return file.getvalue()
    data = "\n".join(["id", *texts]).encode() if ".csv" in name else jsonl({"id": t} for t in texts)
    return gzip.compress(data, 0) if name.endswith(".gz") else data


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz", "a.csv", "a.parquet"])
def test_a_file_that_was_half_split_is_split_further(tmp_path, name):
    put(tmp_path / "in" / name, huge(name, 30_000))
    job = echo_job(tmp_path, resources__unit_rows=1000)

    def refuse_the_third_segment(call):
        if call.method == "promote" and call.arguments[0].endswith(segment_file(2)):
            refuse()
        return call.proceed()

    with pytest.raises(Stopped, match="no more") as stopped:
        run(job, in_small_steps(refuse_the_third_segment))
    assert 0 < stopped.value.summary.rows < 30_000
    assert stopped.value.summary.pending == 0
    assert run(job, in_small_steps()).complete
    assert sorted(map(int, rows(tmp_path / "out"))) == list(range(30_000))


@pytest.mark.parametrize("name", ["a.jsonl.gz", "a.parquet"])
def test_a_worker_reads_a_file_once_however_many_units_it_has(tmp_path, name):
    size = put(tmp_path / "in" / name, huge(name, 100_000)).stat().st_size
    fetched = []

    def count_bytes(call):
        result = call.proceed()
        if call.method == "read" and call.uri.endswith(name):
            fetched.append(len(result))
        return result

    stores = tuned(connect=Intercept(count_bytes), decompress_chunk_bytes=1 << 14)
    assert run(echo_job(tmp_path, resources__unit_rows=2000), stores).succeeded == 100_000
    # Read from its start for each of the 50 units, it would be fetched 25 times.
    assert size <= sum(fetched) < 6 * size


def test_many_small_record_files_are_not_opened_by_the_driver(tmp_path):
    for number in range(300):
        put(tmp_path / f"in/{number}.jsonl", numbered(number % 3, f"{number}-"))
    driver, opened = Intercept(), []

    def note_opened_files(work):
        reads = [call for call in driver.calls if call.method == "read"]
        opened.append({call.uri for call in reads if "/in/" in call.uri})

    executor = InProcessExecutor(before_unit=note_opened_files)
    assert run(echo_job(tmp_path), tuned(connect=driver), executor).rows == 300
    # It reads the largest file for the size of a row, and the first few for their fields.
    assert 0 < len(opened[0]) <= 5


@pytest.mark.parametrize("kind", ["s3", "gcs"])
def test_large_folders_are_listed_apart_and_each_file_comes_once(request, kind):
    store = request.getfixturevalue(kind)
    keys = [
        f"in/{folder}{number}%20+é.wav" for folder in ("", "a/", "a/b/", "c d/") for number in "123"
    ]
    for key in keys:
        store.put(key, wav())
    listed = set()

    def pretend_pages_are_full(call):
        page = call.proceed()
        if call.method != "page" or "/in/" not in call.uri:
            return page
        listed.add(call.uri)
        _, shallow = call.arguments
        if not shallow and has_large_folders(call.uri, page, max_folders=8):
            return page._replace(token="more")
        return page

    run(listener_job(store.uri), tuned(connect=Intercept(pretend_pages_are_full)))
    written = [f"in/{row['id']}" for row in store.rows("out") if not row["error"]]
    assert sorted(written) == sorted(keys)
    assert {f"{store.uri}/in/a/b/", f"{store.uri}/in/c d/"} <= listed


def test_a_local_page_that_fails_midway_is_listed_again(tmp_path, monkeypatch):
    names = [
        put(tmp_path / f"{folder}/{number}", "").as_uri() for folder in "ab" for number in range(4)
    ]
    stat, failures = os.stat, ["b/1"]

    def flaky_stat(path, **options):
        if failures and str(path).endswith(failures[0]):
            raise OSError(5, failures.pop())
        return stat(path, **options)

    monkeypatch.setattr(os, "stat", flaky_stat)
    assert [file.uri for file in in_small_steps().list(f"file://{tmp_path}/")] == names
    assert not failures


def test_a_limit_that_ends_the_listing_early_leaves_the_output_incomplete(job, tmp_path):
    run(changed(job, input__uri=f"{tmp_path}/in/0[0-2].jsonl"), in_small_steps())
    (tmp_path / "out/part-00000-000000.parquet").unlink()
    released = threading.Event()
    summary = run(job, before_page(2, lambda: released.wait(60)), limit=6)
    released.set()
    assert (summary.rows, summary.complete) == (6, False)


def test_a_kept_type_fits_files_that_are_listed_late(tmp_path):
    (tmp_path / "in").mkdir()
    for number in range(9):
        table = pa.table({"id": [number], "k": [1.5 if number == 8 else 1]})
        pq.write_table(table, tmp_path / f"in/{number}.parquet")
    assert run(echo_job(tmp_path, input__keep=["k"]), in_small_steps()).succeeded == 9


def test_a_rerun_starts_before_it_has_listed_its_files_or_read_its_plan(tmp_path):
    for number in range(90):
        put(tmp_path / f"in/{number:02}.jsonl", numbered(1, f"{number}-"))
    job = echo_job(tmp_path, resources__unit_rows=1)
    run(job, in_small_steps())
    last = max((tmp_path / "out").glob("part-*"))
    last.unlink()
    listed, segments = [], set()

    def note(call):
        if not last.exists() and call.method == "page" and "/in/" in call.uri:
            listed.append(call)
        # A header is read by range, and a segment's units with the whole file.
        is_whole = call.method == "read" and call.arguments[1] is None
        if not last.exists() and is_whole and "/plan/" in call.uri:
            segments.add(call.uri)
        return call.proceed()

    def check_little_was_read(work):
        assert len(listed) <= 1
        assert len(segments) <= 9

    stores = in_small_steps(note, pause=60)
    summary = run(job, stores, InProcessExecutor(check_little_was_read))
    assert (summary.processed, summary.rows, summary.complete) == (1, 90, True)


@pytest.mark.parametrize("when", ["before", "after"])
def test_a_file_that_changes_around_its_lookup_has_one_row(tmp_path, when):
    for number in range(12):
        put(tmp_path / f"in/{number:02}.wav", wav(0.1))
    job = listener_job(tmp_path, resources__unit_rows=1, input__on_change="replace")
    run(job, in_small_steps())
    for part in sorted((tmp_path / "out").glob("part-*"))[-2:]:
        part.unlink()
    file = tmp_path / "in/11.wav"

    def change_after_the_lookup(call):
        result = call.proceed()
        if call.method == "stat" and call.uri.endswith("11.wav") and file.stat().st_size < 5000:
            put(file, wav(0.2))
        return result

    if when == "before":
        put(file, wav(0.2))
    assert run(job, in_small_steps(change_after_the_lookup)).processed == 2
    assert (len(rows(tmp_path / "out")), rows(tmp_path / "out")["11.wav"]["samples"]) == (12, 3200)
    # A change that came too late for one run is found by the next.
    assert run(job, in_small_steps()).processed == (when == "after")
    assert len(rows(tmp_path / "out")) == 12


def test_a_lookup_leaves_alone_what_the_input_no_longer_names(job, tmp_path):
    run(job, in_small_steps())
    for part in sorted((tmp_path / "out").glob("part-*"))[9:11]:
        part.unlink()
    summary = run(changed(job, input__uri=f"{tmp_path}/in/0*"), in_small_steps())
    assert (summary.processed, summary.pending, summary.complete) == (2, 2, False)
