"""Importing the user's module on the driver has a limit."""

import logging
import signal
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from shardwork import Stopped
from shardwork.connectors.errors import FatalError, SetupError
from shardwork.inference.user_code import import_reference
from tests.support.harness import echo_job, listener_job, numbered, put, run, wav

HANGS = "import time\ntry:\n    time.sleep(20)\nexcept Exception:\n    time.sleep(20)\n"


@pytest.fixture
def module(tmp_path, monkeypatch):
    """Writes a module, and returns a reference to its `thing`."""

    def write(source):
        name = f"own_{uuid.uuid4().hex}"
        put(tmp_path / f"{name}.py", f"{source}\nthing = 1")
        return f"{name}:thing"

    monkeypatch.syspath_prepend(tmp_path)
    return write


@pytest.mark.parametrize("setting", ["backend.class", "clean"])
def test_a_run_stops_when_an_import_hangs(tmp_path, module, setting, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("shardwork"), "handlers", [caplog.handler])
    if setting == "clean":
        put(tmp_path / "in/a.wav", wav())
        job = listener_job(tmp_path, clean=module(HANGS), limits__row_timeout=0.4)
    else:
        put(tmp_path / "in/a.jsonl", numbered(1))
        job = echo_job(tmp_path, backend__class=module(HANGS), limits__row_timeout=0.4)
    with pytest.raises(Stopped, match=rf"{setting}: importing own_.* limits\.row_timeout"):
        run(job)
    assert "Waiting for the import of own_" in caplog.text


def test_the_limit_holds_in_any_thread(tmp_path, module):
    with ThreadPoolExecutor() as pool:

        def imported(source):
            return pool.submit(import_reference, "a", module(source), str(tmp_path), 0.4).result()

        assert imported("") == 1
        with pytest.raises(SetupError, match="ZeroDivisionError"):
            imported("1 / 0")
        with pytest.raises(FatalError, match="no progress"):
            imported(HANGS)


def test_a_module_may_install_signal_handlers(tmp_path, module):
    before = {number: signal.getsignal(number) for number in signal.valid_signals()}
    reference = module("import signal\nsignal.signal(signal.SIGUSR1, print)")
    try:
        assert import_reference("a", reference, str(tmp_path), 5) == 1
        after = {number: signal.getsignal(number) for number in before}
        assert after == before | {signal.SIGUSR1: print}
    finally:
        signal.signal(signal.SIGUSR1, before[signal.SIGUSR1])


def test_a_slow_import_that_keeps_loading_modules_is_waited_for(tmp_path, module):
    parts = [module("import time\ntime.sleep(0.15)").partition(":")[0] for _ in range(8)]
    assert import_reference("a", module(f"import {', '.join(parts)}"), str(tmp_path), 0.8) == 1
    assert parts[-1] in sys.modules
