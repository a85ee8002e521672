"""Corpora that are listed, cut and run at the same time."""

import gzip
import io
import tempfile
import threading
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardwork import Stopped
from shardwork.connectors import formats, listing
from shardwork.connectors.errors import FatalError
from shardwork.connectors.formats import compression
from shardwork.connectors.stores import local, walk
from shardwork.connectors.stores.client import Stores
from shardwork.jobs.commands.status import status
from shardwork.jobs.monitoring.timing import Timing
from shardwork.jobs.planning import planner, units
from shardwork.jobs.planning.fingerprints import Fingerprints, Seen
from shardwork.jobs.worker import preprocess
from tests.support.harness import (
    changed,
    echo_job,
    journal,
    jsonl,
    listener_job,
    numbered,
    put,
    rows,
    run,
    wait_for,
    wav,
)


@pytest.fixture
def in_small_steps(monkeypatch):
    monkeypatch.setattr(local, "_PAGE_FILES", 3)
    monkeypatch.setattr(listing, "BATCH_FILES", 3)
    monkeypatch.setattr(planner, "SEGMENT_PIECES", 3)
    monkeypatch.setattr(planner, "_START_SECONDS", 0)
    monkeypatch.setattr(units, "_SAMPLE_PIECES", 2)


@pytest.fixture
def job(tmp_path, in_small_steps):
    for number in range(20):
        put(tmp_path / f"in/{number:02}.jsonl", numbered(2, f"{number}-"))
    return echo_job(tmp_path, resources__unit_rows=2, backend__options__journal=f"{tmp_path}/seen")


def before_page(monkeypatch, number, act):
    """Calls `act` before that page of the input is listed."""
    page, pages = Stores.page, []

    def watched(stores, prefix, *arguments):
        if "/in/" in prefix:
            pages.append(prefix)
            if len(pages) == number:
                act()
        return page(stores, prefix, *arguments)

    monkeypatch.setattr(Stores, "page", watched)


def refuse(*arguments):
    raise FatalError("no more")


def test_parts_land_before_the_listing_ends_also_on_a_rerun(job, tmp_path, monkeypatch):
    out = tmp_path / "out"
    for _ in range(2):
        with monkeypatch.context() as patch:
            before_page(patch, 4, lambda: wait_for((out / "part-00000-000000.parquet").exists, 20))
            assert run(job).complete
        assert len(rows(out)) == 40
        (out / "part-00000-000000.parquet").unlink()


def test_an_output_is_not_complete_until_a_listing_has_ended(job, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        before_page(patch, 4, refuse)
        with pytest.raises(Stopped, match="no more") as stopped:
            run(job)
    assert (stopped.value.summary.rows, stopped.value.summary.pending) == (18, 0)
    assert not run(job, retry=True).complete
    assert run(job).complete
    assert len(rows(tmp_path / "out")) == len(journal(tmp_path / "seen")) == 40


def test_changes_are_settled_while_new_files_run(job, tmp_path):
    run(job)
    put(tmp_path / "in/19.jsonl", numbered(3, "new-"))
    put(tmp_path / "in/00a.jsonl", numbered(1, "early-"))
    (tmp_path / "in/07.jsonl").unlink()
    summary = run(changed(job, input__on_change="replace"))
    assert (summary.rows, summary.processed, summary.complete) == (42, 4, True)
    assert summary.removed == [f"{tmp_path}/in/07.jsonl"]
    assert len(rows(tmp_path / "out")) == status(str(tmp_path / "out")).rows == 42


def test_limit_does_not_wait_for_the_listing(job, tmp_path, monkeypatch):
    released = threading.Event()
    with monkeypatch.context() as patch:
        before_page(patch, 3, lambda: released.wait(60))
        summary = run(job, limit=3)
        released.set()
    assert (summary.rows, summary.complete, summary.pending <= 9) == (3, False, True)
    assert run(job).rows == len(journal(tmp_path / "seen")) == 40


def huge(name, count):
    texts = [f"{number:040}" for number in range(count)]
    if name.endswith(".parquet"):
        file = io.BytesIO()
        pq.write_table(pa.table({"id": texts}), file, compression="none", use_dictionary=False)
        return file.getvalue()
    data = "\n".join(["id", *texts]).encode() if ".csv" in name else jsonl({"id": t} for t in texts)
    return gzip.compress(data, 0) if name.endswith(".gz") else data


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz", "a.csv", "a.parquet"])
def test_a_file_that_was_half_cut_is_cut_on(tmp_path, in_small_steps, monkeypatch, name):
    put(tmp_path / "in" / name, huge(name, 30_000))
    job, cut = echo_job(tmp_path, resources__unit_rows=1000), formats.cut
    with monkeypatch.context() as patch:
        patch.setattr(
            formats,
            "cut",
            lambda s, rest, *a: (refuse if rest.first_row > 5000 or rest.start > 3e5 else cut)(
                s, rest, *a
            ),
        )
        with pytest.raises(Stopped, match="no more") as stopped:
            run(job)
    assert 0 < stopped.value.summary.rows < 30_000
    assert run(job).complete
    assert sorted(map(int, rows(tmp_path / "out"))) == list(range(30_000))


@pytest.mark.parametrize("name", ["a.jsonl.gz", "a.parquet"])
def test_a_worker_passes_over_a_file_once_however_many_units_it_has(tmp_path, monkeypatch, name):
    size, read, fetched = (
        put(tmp_path / "in" / name, huge(name, 100_000)).stat().st_size,
        Stores.read,
        [],
    )

    def counted(stores, uri, *arguments):
        data = read(stores, uri, *arguments)
        fetched.append(len(data) * uri.endswith(name))
        return data

    monkeypatch.setattr(Stores, "read", counted)
    monkeypatch.setattr(compression, "CHUNK_BYTES", 1 << 14)
    assert run(echo_job(tmp_path, resources__unit_rows=2000)).succeeded == 100_000
    # Read from its start for each of the 50 units, it would be fetched 25 times.
    assert sum(fetched) < 6 * size


def test_many_small_record_files_are_not_opened_by_the_driver(tmp_path, monkeypatch):
    for number in range(300):
        put(tmp_path / f"in/{number}.jsonl", numbered(number % 3, f"{number}-"))
    opened, cut = [], formats.cut
    monkeypatch.setattr(formats, "cut", lambda *arguments: opened.append(1) or cut(*arguments))
    assert (run(echo_job(tmp_path)).rows, len(opened)) == (300, 1)


@pytest.mark.parametrize("kind", ["s3", "gcs"])
def test_large_folders_are_listed_apart_and_each_file_comes_once(request, monkeypatch, kind):
    store = request.getfixturevalue(kind)
    keys = [
        f"in/{folder}{number}%20+é.wav" for folder in ("", "a/", "a/b/", "c d/") for number in "123"
    ]
    for key in keys:
        store.put(key, wav())
    page, asked = Stores.page, []

    def cut_short(stores, prefix, token=None, shallow=False):
        asked.append(prefix)
        found = page(stores, prefix, token, shallow)
        splits = not shallow and walk._splits_well(prefix, found) and "/in/" in prefix
        return found._replace(token="more") if splits else found

    monkeypatch.setattr(Stores, "page", cut_short)
    run(listener_job(store.uri))
    assert sorted(f"in/{row['id']}" for row in store.rows("out") if not row["error"]) == sorted(
        keys
    )
    assert {f"{store.uri}/in/a/b/", f"{store.uri}/in/c d/"} <= set(asked)


def test_a_local_page_that_fails_is_listed_again(tmp_path, in_small_steps, monkeypatch):
    names = [
        put(tmp_path / f"{folder}/{number}", "").as_uri() for folder in "ab" for number in range(4)
    ]
    entry, failures = local._entry, ["b/1"]

    def flaky(path):
        if failures and path.endswith(failures[0]):
            raise OSError(5, failures.pop())
        return entry(path)

    monkeypatch.setattr(local, "_entry", flaky)
    assert [file.uri for file in Stores().list(f"file://{tmp_path}/")] == names
    assert not failures


@given(
    st.dictionaries(st.text(), st.text(max_size=1)), st.dictionaries(st.text(), st.text(max_size=1))
)
def test_fingerprints_compare_as_the_names_do(planned, listed):
    listed |= dict(list(planned.items())[::3]) | dict.fromkeys(list(planned)[1::3], "")
    known = Fingerprints(planned.items())
    assert known.see(list(listed), list(listed.values())) == [
        Seen.UNKNOWN if uri not in planned else Seen.SAME if planned[uri] == now else Seen.CHANGED
        for uri, now in listed.items()
    ]
    assert known.all_seen == (planned.keys() <= listed.keys())


LINES = st.sampled_from(
    [
        *('{"id": "a", "k": 1}', '{"id": "é\\n", "k": "2", "n": 123456789012345678901234567890}'),
        *('{"id": 7, "k": null}\r', '{"id": 18446744073709551616}', ' {"id": "b", "k": [1.10]}'),
        *(
            '{"id": 1.10}',
            '{"id": ""}',
            '{"id": true}',
            '{"id": "\\ud800"}',
            '{"id": "c", "k": NaN}',
        ),
        *('{"id": "d", "do": "raise"}', '\ufeff{"id": "e"}', "", "[]", '{"id": "f"} {"id": "g"}'),
    ]
)


@settings(max_examples=40)
@given(
    st.lists(LINES, min_size=1, max_size=8),
    st.sampled_from([["k"], {"k": "int64"}]),
    st.sampled_from(["id", None]),
    st.booleans(),
)
def test_sound_lines_give_what_any_line_does(lines, keep, id, packed):
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        data = "\n".join(['{"id": "first"}', *(line for line in lines for _ in "12")]).encode()
        put(Path(folder, "in/a.jsonl" + ".gz" * packed), gzip.compress(data) if packed else data)
        job, landed = echo_job(folder, input__keep=keep, input__id=id, resources__unit_rows=2), []
        for _ in range(2):
            run(job, overwrite=True)
            landed.append(pq.read_table(f"{folder}/out").drop_columns("processed_at"))
            patch.setattr(preprocess, "encode_sound", lambda work, order: None)
        assert landed[0] == landed[1]


@pytest.mark.parametrize(
    ("timing", "starved", "stage"),
    [
        (Timing(answering=90, writing=5, waiting=5), 0, "model"),
        (Timing(answering=60, waiting=40), 0, "reading"),
        (Timing(answering=60, waiting=40), 0.9, "listing"),
        (Timing(answering=30, reading=60, waiting=10), 0, "reading"),
        (Timing(answering=30, writing=60, waiting=10), 0, "writing"),
        (Timing(answering=10, reading=10, waiting=80), 0, "scheduling"),
    ],
)
def test_the_stage_that_limits(timing, starved, stage):
    assert timing.limit(False, starved) == stage


def test_a_limit_that_ends_the_listing_early_leaves_the_output_incomplete(
    job, tmp_path, monkeypatch
):
    run(changed(job, input__uri=f"{tmp_path}/in/0[0-2].jsonl"))
    (tmp_path / "out/part-00000-000000.parquet").unlink()
    released = threading.Event()
    before_page(monkeypatch, 2, lambda: released.wait(60))
    summary = run(job, limit=6)
    released.set()
    assert (summary.rows, summary.complete) == (6, False)


def test_a_kept_type_fits_files_that_are_listed_late(tmp_path, in_small_steps):
    (tmp_path / "in").mkdir()
    for number in range(9):
        table = pa.table({"id": [number], "k": [1.5 if number == 8 else 1]})
        pq.write_table(table, tmp_path / f"in/{number}.parquet")
    assert run(echo_job(tmp_path, input__keep=["k"])).succeeded == 9
