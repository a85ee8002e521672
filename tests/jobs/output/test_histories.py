"""Any sequence of added files, changed files and runs that die at any write ends right."""

import itertools
import json
import os
import tempfile
import threading
from collections import Counter
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardwork import ShardworkError
from tests.support.drivers import CHANGES, Intercept
from tests.support.harness import (
    changed,
    echo_job,
    journal,
    jsonl,
    listener_job,
    put,
    rows,
    run,
    tuned,
    wav,
)


class Crash(BaseException):
    pass


FILES = st.sampled_from("abc")
STEPS = st.one_of(
    st.tuples(st.just("write"), FILES, st.integers(0, 7)),
    st.tuples(st.just("delete a part"), st.integers(0, 9), st.none()),
    st.tuples(
        st.sampled_from(["stop", "keep", "replace", "replace", "retry", "overwrite"]),
        st.none() | st.integers(1, 9),
        st.none() | st.integers(0, 24),
    ),
)


def changes_the_output(call):
    """Whether this is a change by the driver, other than to its lease or to a staged part."""
    is_in_runs = "/_shardwork/runs/" in call.uri or call.uri.endswith("/_shardwork/")
    return call.method == "promote" or (call.method in CHANGES and not is_in_runs)


def run_and_die(job, kind, limit, writes, after_each):
    """Run, and die in place of the given change to the store. `None` lets the run end."""
    count, one_at_a_time = itertools.count(), threading.Lock()

    def die_or_proceed(call):
        if not changes_the_output(call):
            return call.proceed()
        with one_at_a_time:
            if writes is not None and next(count) >= writes:
                raise Crash
            call.proceed()
            after_each()
        return None

    options = (
        {"retry": True} if kind == "retry" else {"limit": limit, "overwrite": kind == "overwrite"}
    )
    job = changed(job, input__on_change=kind if kind in ("replace", "keep") else "stop")
    with suppress(Crash, ShardworkError):
        run(job, tuned(connect=Intercept(die_or_proceed)), **options)
    # Wait for a change that another thread began before the crash.
    with one_at_a_time:
        pass


def live_through(base, job, steps, write):
    """`write(name, version, count)` makes a file, and gives its path and what its rows will be."""
    current, paths, out = {}, {}, base / "out"
    written = []
    job = changed(job, limits__max_failure_rate=1)

    def readers_see_no_row_twice():
        found = rows(out)
        if (out / "_SUCCESS").exists():
            # Of each file, a reader has all the rows of one version, or none.
            assert list(out.glob("part-*"))
            by_file = Counter(Path(row["source"]).name[0] for row in found.values())
            assert all((name, count) in written for name, count in by_file.items())
        return found

    for version, (kind, first, second) in enumerate([("write", "a", 5), *steps]):
        if kind == "write":
            paths[first], current[first] = write(first, version, second)
            os.utime(paths[first], (version, version))
            written.append((first, second if job["task"] == "predict" else 1))
        elif kind == "delete a part":
            for part in sorted(out.glob("part-*"))[first : first + 1]:
                (out / "_SUCCESS").unlink(missing_ok=True)
                part.unlink()
        else:
            run_and_die(job, kind, first, second, readers_see_no_row_twice)
    if any(kind == "keep" for kind, *_ in steps):
        # Kept rows are old on purpose, until their files change again.
        for path in paths.values():
            os.utime(path, (99, 99))
    summary = run(changed(job, input__on_change="replace"))
    found = readers_see_no_row_twice()
    assert (summary.complete, summary.rows) == (True, len(found))
    assert summary.failed == sum(bool(row["error"]) for row in found.values())
    assert run(job).processed == 0
    return found, current


@pytest.mark.slow
@settings(max_examples=60)
@given(st.lists(STEPS, max_size=10))
def test_any_history_of_record_files_ends_right(steps):
    check_history_of_record_files(steps)


@pytest.mark.parametrize("writes", range(8))
def test_a_replacement_or_an_overwrite_may_die_at_each_of_its_first_changes(writes):
    begun = [("write", "b", 1), ("write", "c", 1), ("stop", 6, None)]
    check_history_of_record_files([*begun, ("write", "b", 2), ("replace", None, writes)])
    check_history_of_record_files(
        [("stop", None, None), ("overwrite", None, writes), ("retry", None, None)]
    )


def check_history_of_record_files(steps):
    with tempfile.TemporaryDirectory() as folder:
        base = Path(folder)

        def write(name, version, count):
            ids = [f"{name}-{version}-{row}" for row in range(count)]
            records = [{"id": id, "do": "raise" if id.endswith("1") else None} for id in ids]
            return put(base / f"in/{name}.jsonl", jsonl(records)), ids

        job = echo_job(base, resources__unit_rows=3, backend__options__journal=f"{base}/seen")
        found, current = live_through(base, job, steps, write)
        assert found.keys() == set().union(*current.values())
        assert all(json.loads(row["seen"])["id"] == id for id, row in found.items() if row["seen"])
        if not any(
            kind not in ("write", "stop", "replace") or (kind != "write" and last is not None)
            for kind, _, last in steps
        ):
            # With no crash, no good row reaches the model twice, except beside one that raised.
            seen = [id for _, id in journal(base / "seen")]
            assert all(seen.count(id) == 1 for id in seen if int(id.rpartition("-")[2]) > 2)


@settings(max_examples=30)
@given(st.lists(STEPS, max_size=10))
def test_any_history_of_recordings_ends_right(steps):
    with tempfile.TemporaryDirectory() as folder:
        base = Path(folder)

        def write(name, version, count):
            data = wav((version + 1) / 100) if count % 3 else "broken"
            return put(base / f"in/{name}.wav", data), 160 * (version + 1) if count % 3 else None

        found, current = live_through(
            base, listener_job(base, resources__unit_rows=2), steps, write
        )
        assert {id[0]: row["samples"] for id, row in found.items()} == current
