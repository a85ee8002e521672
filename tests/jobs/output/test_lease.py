"""One run at a time, in every store, with no trust in clocks."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from shardwork.connectors.errors import FatalError
from shardwork.connectors.stores.client import Stores
from shardwork.jobs.output import lease
from shardwork.jobs.output.lease import Lease
from shardwork.jobs.output.state import Output


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(lease, "RENEW_SECONDS", 0.2)
    monkeypatch.setattr(lease, "TRUST_SECONDS", 0.4)


def test_of_several_that_start_together_one_holds(store):
    output, all_decided = Output(Stores(), f"{store.uri}/out"), threading.Barrier(4, timeout=60)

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


def test_a_silent_run_on_another_machine_is_cleared(store, monkeypatch):
    monkeypatch.setattr(lease, "SILENCE_SECONDS", 1)
    owner = {"host": "gone", "machine": "gone", "pid": 1}
    store.put("out/_shardwork/runs/old/claim", json.dumps(owner).encode())
    store.put("out/_shardwork/runs/old/staged", b"part")
    with Lease(Output(Stores(), f"{store.uri}/out")):
        assert not [key for key in store.keys() if "/old/" in key]  # noqa: SIM118


def test_a_run_that_was_paused_finds_its_lease_gone(local, monkeypatch):
    monkeypatch.setattr(lease, "SILENCE_SECONDS", 1)
    output = Output(Stores(), f"{local.uri}/out")
    paused = Lease(output)
    paused._released.set()  # no renewals
    with paused:
        paused.check()
        with Lease(output) as successor:
            with pytest.raises(FatalError, match="taken over"):
                paused.check()
            successor.check()
