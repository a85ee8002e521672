"""What starting Ray leaves behind in the program. `ray.init` is a stand-in here."""

import logging
import os
import signal
import sys
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
import ray
from ray._private import node, ray_constants

from shardwork.jobs.executors.ray.connect import ray_executor
from shardwork.jobs.executors.ray.private_ray import start_private_ray


@pytest.fixture
def terminal(tmp_path):
    return SimpleNamespace(log=str(tmp_path / "log"), captured=False)


@pytest.fixture
def received():
    signals = []
    before = signal.signal(signal.SIGTERM, lambda number, frame: signals.append(number))
    yield signals
    signal.signal(signal.SIGTERM, before)


def take_sigterm(*args, **options):
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(number))


def test_the_program_keeps_its_handlers_and_its_environment(terminal, received, monkeypatch):
    def state():
        handlers = [logging.getLogger(name).handlers[:] for name in ("ray", "ray.data")]
        return handlers, dict(os.environ), dict(vars(node.Node)), ray_constants.ENABLE_RAY_CLUSTER

    monkeypatch.setattr(ray, "init", take_sigterm)
    monkeypatch.setattr(ray_constants, "ENABLE_RAY_CLUSTER", True)
    monkeypatch.delenv("RAY_USAGE_STATS_ENABLED")
    before = state()
    with ray_executor(terminal):
        signal.raise_signal(signal.SIGTERM)
    assert (received, state()) == ([signal.SIGTERM], before)


def test_a_signal_while_ray_starts_reaches_the_program(terminal, received, monkeypatch):
    def init(*args, **options):
        take_sigterm()
        signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(ray, "init", init)
    with pytest.raises(SystemExit), ray_executor(terminal):
        pass
    assert received == [signal.SIGTERM]


def test_a_ray_without_the_private_names_starts_with_a_warning(monkeypatch, caplog):
    started = []
    monkeypatch.setattr(ray, "init", lambda address, **options: started.append(address))
    monkeypatch.delattr(ray_constants, "ENABLE_RAY_CLUSTER")
    monkeypatch.delattr(node, "Node")
    monkeypatch.setattr(logging.getLogger("shardwork"), "propagate", True)
    with ExitStack() as undo:
        start_private_ray(undo, log_to_driver=False)
    assert started == ["local"]
    assert "every network interface" in caplog.text
    assert "metadata addresses" in caplog.text
