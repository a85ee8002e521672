"""No reply of a store, and no driver that has been taken over, costs an output a row."""

import itertools
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import product

import pytest

from shardwork import Stopped
from shardwork.connectors.errors import StoreError
from shardwork.connectors.stores.driver import ListingPage
from shardwork.jobs.commands.status import status
from shardwork.jobs.commands.verify.verify import verify
from shardwork.jobs.output.format import HEARTBEAT
from shardwork.jobs.output.lease import Lease
from shardwork.jobs.output.state import OutputFolder
from tests.support.drivers import Intercept
from tests.support.gates import Gate, Reply
from tests.support.harness import changed, echo_job, files, numbered, put, rows, run, tuned


def absent(call):
    """The reply of a store that has nothing."""
    if call.method == "page":
        return ListingPage([])
    if call.method == "stat":
        return None
    raise StoreError("missing", "404")


@pytest.fixture
def second_night(tmp_path):
    """A job with 20 rows written, whose input has since been replaced by 5 others."""
    job = echo_job(tmp_path, resources__unit_rows=10)
    first = put(tmp_path / "in/a.jsonl", numbered(20, "a"))
    run(job)
    first.unlink()
    put(tmp_path / "in/b.jsonl", numbered(5, "b"))
    return job


def is_question_about_the_output(call):
    is_question = call.method in ("page", "stat", "read")
    return is_question and "/out/" in call.uri and "/runs/" not in call.uri


def test_any_one_absent_reply_changes_nothing(tmp_path, second_night):
    out = tmp_path / "out"
    saved, first_rows = files(out), rows(out)
    for wrong in itertools.count():
        asked = itertools.count()

        def lie(call, wrong=wrong, asked=asked):
            is_lie = is_question_about_the_output(call) and next(asked) == wrong
            return absent(call) if is_lie else call.proceed()

        assert run(second_night, tuned(Intercept(lie))).rows == 25
        assert first_rows.items() <= rows(out).items()
        if next(asked) <= wrong:
            break
        for path in files(out):
            path.unlink()
        for path, data in saved.items():
            put(path, data)
    assert wrong > 20


@pytest.mark.parametrize("name", ["job.json", "part-", "plan/", "_shardwork/", "/out/"])
@pytest.mark.parametrize("methods", [["read"], ["read", "stat"], ["page"]])
def test_a_store_that_keeps_denying_a_file_deletes_no_part(tmp_path, second_night, name, methods):
    before = rows(tmp_path / "out")

    def lie(call):
        is_lie = is_question_about_the_output(call) and name in call.uri and call.method in methods
        return absent(call) if is_lie else call.proceed()

    with suppress(Stopped):
        assert run(second_night, tuned(Intercept(lie), backoff_scale=0)).rows == 25
    assert before.items() <= rows(tmp_path / "out").items()
    assert run(second_night).rows == 25


# The GCS emulator ignores a deletion's preconditions. The next test checks that they are sent.
@pytest.mark.parametrize(
    ("kind", "overwrite"), [*product(["local", "s3"], [False, True]), ("gcs", False)]
)
def test_no_late_change_of_a_driver_that_was_taken_over_arrives(request, kind, overwrite):
    """Each of its changes in turn is held up on its way to the store, while a successor runs."""
    store = request.getfixturevalue(kind)
    store.put("in/a.jsonl", numbered(12))
    job = echo_job(store.uri, resources__unit_rows=6)
    held = ["plan/", "part-00000-000000"] if overwrite else ["job.json", "plan/"]
    for number, name in enumerate(held):
        job = changed(job, output=f"{store.uri}/out{number}")
        if overwrite:
            run(job)
        awake = threading.Event()
        awake.set()
        after = {}

        def stored(number=number):
            keys = [key for key in store.keys() if key.startswith(f"out{number}/")]  # noqa: SIM118
            return {key: store.get(key) for key in keys if "/runs/" not in key}

        def hold(call, name=name, awake=awake, after=after, job=job):
            awake.wait()
            target = call.arguments[0] if call.method == "promote" else call.uri
            is_change = (
                call.method == "delete" if overwrite else call.method in ("write", "promote")
            )
            if is_change and name in target and not after:
                awake.clear()
                try:
                    run(
                        changed(job, resources__unit_rows=4),
                        tuned(lease_silence_seconds=0.5, lease_renew_seconds=0.2),
                    )
                    after.update(stored())
                finally:
                    awake.set()
            return call.proceed()

        with pytest.raises(Stopped, match="taken over"):
            run(job, tuned(Intercept(hold), lease_renew_seconds=0.2), overwrite=overwrite)
        assert after
        assert stored() == after
        assert len(store.rows(f"out{number}")) == 12


def test_gcs_is_told_which_generation_to_delete(gcs, gcs_server, monkeypatch):
    gcs.put("a", b"new")
    asked = []

    def refuse_deletes(request):
        if request.method != "DELETE":
            return request.forward()
        asked.append(request.query.get("ifGenerationMatch"))
        return Reply(412, b"{}")

    with Gate(gcs_server, answer=refuse_deletes) as gate:
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", gate.url)
        stores = tuned()
        version = stores.stat(f"{gcs.uri}/a").version
        stores.delete(f"{gcs.uri}/a", version)
    assert asked == [version.partition(":")[2]]
    assert gcs.get("a") == b"new"


def test_threads_that_commit_renew_the_lease_one_at_a_time(local):
    """GCS refuses a second write to a name within a second, which is scaled to 0.1 s here."""
    last_write, refused = [0.0], []
    is_down = threading.Event()

    def limit_writes(call):
        if call.method == "write" and call.uri.endswith(HEARTBEAT):
            if is_down.is_set():
                raise StoreError("unavailable", "503")
            if time.monotonic() - last_write[0] < 0.1:
                refused.append(call)
                raise StoreError("unavailable", "429")
            last_write[0] = time.monotonic()
        return call.proceed()

    stores = tuned(Intercept(limit_writes), lease_renew_seconds=0.2)
    with Lease(OutputFolder(stores, f"{local.uri}/out")) as lease, ThreadPoolExecutor(32) as pool:
        is_down.set()
        time.sleep(0.5)
        checks = [pool.submit(lease.check) for _ in range(32)]
        time.sleep(0.3)
        is_down.clear()
        for check in checks:
            check.result()
    assert len(refused) <= 2


def test_repair_keeps_the_rows_of_a_file_that_is_gone(tmp_path):
    job = echo_job(tmp_path, limits__max_failure_rate=1)
    gone = put(tmp_path / "in/a.jsonl", numbered(12, "a"))
    put(tmp_path / "in/b.jsonl", numbered(3, "b"))
    run(job, limit=5)
    gone.unlink()
    assert run(job).causes.keys() == {"missing"}
    before = rows(tmp_path / "out")
    result = verify(str(tmp_path / "out"), repair=True)
    assert (result.faults, result.repaired) == ([], [])
    assert rows(tmp_path / "out") == before
    assert {f"a{row}" for row in range(5)} <= before.keys()


@pytest.mark.parametrize("name", ["tallies.json", "effort.json", "last-run.json"])
@pytest.mark.parametrize("damage", ["", "{", "[]", '{"a": 1}', "wrong types"])
def test_a_damaged_cache_is_made_anew(tmp_path, second_night, name, damage):
    path = tmp_path / "out/_shardwork" / name
    if damage == "wrong types":
        damage = json.dumps(json.loads(path.read_text(), parse_int=lambda number: "many"))
    path.write_text(damage)
    assert status(str(tmp_path / "out")).rows == 20
    assert run(second_night).rows == run(second_night).rows == 25
