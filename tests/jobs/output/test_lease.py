"""One run at a time, in every store, with no trust in clocks."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from shardwork.connectors.errors import FatalError, StoreError
from shardwork.jobs.output.format import HEARTBEAT
from shardwork.jobs.output.lease import Lease
from shardwork.jobs.output.state import OutputFolder
from tests.support.drivers import Intercept
from tests.support.harness import tuned


def output_in(store, **tuning):
    return OutputFolder(tuned(lease_renew_seconds=0.2, **tuning), f"{store.uri}/out")


def test_of_several_that_start_together_one_holds(store):
    output, all_decided = output_in(store), threading.Barrier(4, timeout=60)

    def contend(_):
        try:
            with Lease(output):
                all_decided.wait()
                return "held"
        except FatalError as error:
            all_decided.wait()
            return str(error)[:22]

    with ThreadPoolExecutor(4) as pool:
        assert sorted(pool.map(contend, range(4))) == ["Another run is working"] * 3 + ["held"]
    assert not store.keys()


def test_a_silent_run_on_another_machine_is_cleared(store):
    owner = {"host": "gone", "machine": "gone", "pid": 1}
    store.put("out/_shardwork/runs/old/claim", json.dumps(owner).encode())
    store.put("out/_shardwork/runs/old/staged", b"part")
    with Lease(output_in(store, lease_silence_seconds=0.5)):
        assert not [key for key in store.keys() if "/old/" in key]  # noqa: SIM118


def test_a_run_that_was_paused_finds_its_lease_gone(local):
    this_thread = threading.current_thread()

    def drop_background_heartbeats(call):
        if call.uri.endswith(HEARTBEAT) and threading.current_thread() is not this_thread:
            raise StoreError("denied", "paused")
        return call.proceed()

    with Lease(output_in(local, connect=Intercept(drop_background_heartbeats))) as paused:
        paused.check()
        with Lease(output_in(local, lease_silence_seconds=0.5)) as successor:
            with pytest.raises(FatalError, match="taken over"):
                paused.check()
            successor.check()
