"""`shardwork.run` leaves the program that calls it as it was."""

import io
import logging
import os
import re
import subprocess
import sys
from contextlib import ExitStack

import pytest

from shardwork.jobs.monitoring.progress import Progress
from tests.support.harness import echo_job, numbered, put, rows
from tests.support.hosts import PROGRESS, process_state

TWO_THREADS = """
import logging, pathlib, signal, threading, shardwork, shardwork.jobs.driver.run
from tests.support.harness import wait_for
from tests.support.hosts import process_state

logging.basicConfig(filename={folder!r} + "/host.log")
signal.signal(signal.SIGTERM, lambda *_: None)
before = process_state()
threads = []
for job in {jobs!r}:
    threads.append(threading.Thread(target=shardwork.run, args=[job]))
    threads[-1].start()
    wait_for(pathlib.Path(job["backend"]["options"]["journal"]).exists, 200)
for job, thread in zip({jobs!r}, threads):
    pathlib.Path(job["backend"]["options"]["gate"]).touch()
    thread.join()
after = process_state()
assert after == before, [(before[key], after[key]) for key in after if after[key] != before[key]]
"""


@pytest.mark.slow
def test_a_run_outlasts_the_thread_of_an_earlier_one_and_both_leave_no_trace(tmp_path, executor):
    jobs = []
    for base in (tmp_path / "first", tmp_path / "second"):
        put(base / "in/a.jsonl", numbered(20))
        options = {"journal": f"{base}/seen", "gate": f"{base}/gate"}
        resources = {"executor": executor, "workers": 1, "cpus_per_worker": 1, "unit_rows": 5}
        jobs.append(echo_job(base, backend__options=options, resources=resources))
    program = TWO_THREADS.format(folder=str(tmp_path), jobs=jobs)
    host = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (host.returncode, host.stdout) == (0, ""), host.stderr
    assert [line for line in host.stderr.splitlines() if not re.match(PROGRESS, line)] == []
    assert [len(rows(job["output"])) for job in jobs] == [20, 20]
    assert (tmp_path / "host.log").read_text() == ""


@pytest.mark.slow
@pytest.mark.parametrize("redirection", ["<&- >&- 2>&-", "2>/dev/full", "2>&1"])
def test_a_program_whose_streams_are_unusable_gets_its_rows(tmp_path, redirection):
    put(tmp_path / "in/a.jsonl", numbered(5))
    program = f"import shardwork; shardwork.run({echo_job(tmp_path)!r})"
    reader, broken_pipe = os.pipe()
    os.close(reader)
    command = ["sh", "-c", f'exec "$@" {redirection}', "sh", sys.executable, "-c", program]
    status = subprocess.call(command, stdout=broken_pipe)
    os.close(broken_pipe)
    assert (status, len(rows(tmp_path / "out"))) == (0, 5)


class TestLogging:
    log = logging.getLogger("shardwork.somewhere")

    @pytest.fixture
    def host_log(self):
        handler = logging.StreamHandler(io.StringIO())
        logging.root.addHandler(handler)
        yield handler.stream
        logging.root.removeHandler(handler)

    def test_overlapping_runs_show_a_message_once_and_restore_the_logger(self):
        before, screen = process_state(), io.StringIO()
        first = ExitStack()
        first.enter_context(Progress(screen))
        with Progress(screen):
            self.log.info("Both.")
            first.close()
            self.log.info("The second.")
        self.log.info("Neither.")
        assert screen.getvalue() == "Both.\nThe second.\n"
        assert process_state()["loggers"] == before["loggers"]

    def test_the_programs_handlers_get_the_levels_that_it_asked_for(self, host_log):
        with Progress(screen := io.StringIO()):
            self.log.info("News.")
            for attempt in range(3):
                self.log.warning("An outage. Attempt %d.", attempt)
        assert screen.getvalue() == "News.\nAn outage. Attempt 0.\n"
        assert host_log.getvalue() == "An outage. Attempt 0.\n"

    def test_what_the_program_prints_is_not_printed_again(self, host_log):
        with Progress(host_log):
            self.log.info("News.")
            self.log.warning("An outage.")
        assert host_log.getvalue() == "News.\nAn outage.\n"

    def test_the_programs_own_settings_for_the_logger_hold(self, host_log, caplog, monkeypatch):
        caplog.set_level(logging.ERROR, "shardwork")
        monkeypatch.setattr(logging.getLogger("shardwork"), "propagate", False)
        before = process_state()
        with Progress(screen := io.StringIO()):
            self.log.warning("An outage.")
            self.log.error("Worse.")
        assert (screen.getvalue(), host_log.getvalue()) == ("Worse.\n", "")
        assert process_state()["loggers"] == before["loggers"]
