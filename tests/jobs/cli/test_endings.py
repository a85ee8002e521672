"""A command's message and exit status where a stream or a disk fails it."""

import json
import os
import resource
import subprocess
from functools import partial

import pytest

import shardwork
from tests.support.harness import (
    SHARDWORK,
    cli,
    echo_job,
    invoke,
    job_file,
    jsonl,
    numbered,
    put,
    rows,
    run,
)

CHATTY = """
import sys
from tests.support.models import Echo
if sys.argv[1:]:
    print("imported by the driver " * 10_000, flush=True)
"""


def redirected(redirection, *arguments):
    """Runs a command. Descriptor 0 is a pipe that nobody reads."""
    reader, broken_pipe = os.pipe()
    os.close(reader)
    command = ["sh", "-c", f'exec "$@" {redirection}', "sh", *SHARDWORK, *map(str, arguments)]
    with open(broken_pipe, "wb") as stdin:
        return subprocess.run(command, stdin=stdin, capture_output=True, text=True, timeout=400)


def with_files_up_to(size, *arguments):
    limit = partial(resource.setrlimit, resource.RLIMIT_FSIZE, (size, size))
    environment = {**os.environ, "PYTHONDONTWRITEBYTECODE": "1"}
    return cli(*arguments, "--json", preexec_fn=limit, env=environment)


@pytest.mark.slow
@pytest.mark.parametrize("redirection", ["2>&-", "2>/dev/full", "2>&0"])
def test_a_run_needs_no_stderr(tmp_path, redirection):
    put(tmp_path / "in/a.jsonl", numbered(4, **{"raise": [0, 1]}))
    result = redirected(redirection, "run", job_file(tmp_path, echo_job(tmp_path)), "--json")
    assert (result.returncode, json.loads(result.stdout)["succeeded"]) == (3, 2)


@pytest.mark.slow
def test_a_run_needs_no_stream_at_all(tmp_path, executor):
    put(tmp_path / "in/a.jsonl", numbered(4))
    path = job_file(tmp_path, echo_job(tmp_path, resources__executor=executor))
    assert redirected("<&- >&- 2>&-", "run", path).returncode == 0
    assert len(rows(tmp_path / "out")) == 4


@pytest.mark.parametrize(
    ("redirection", "complaint"),
    [
        ("1>&-", ""),
        ("1>&0", ""),
        ("1>/dev/full", "Cannot write to standard output: No space left on device.\n"),
    ],
)
def test_a_summary_that_cannot_be_printed_changes_no_error(tmp_path, redirection, complaint):
    result = redirected(redirection, "run", put(tmp_path / "job.yaml", "typo: 1"), "--json")
    assert result.returncode == 2
    assert result.stderr == invoke("run", tmp_path / "job.yaml").stderr + complaint


@pytest.mark.slow
@pytest.mark.parametrize("command", ["status", "failures"])
def test_a_reader_may_leave_but_a_full_disk_is_a_failure(tmp_path, command):
    put(tmp_path / "in/a.jsonl", "broken\n" * 2000)
    run(echo_job(tmp_path, limits__max_failure_rate=1))
    left, full = (redirected(to, command, tmp_path / "out") for to in ("1>&0", "1>/dev/full"))
    assert (left.returncode, left.stderr) == (0, "")
    assert (full.returncode, full.stderr.count("\n"), "No space" in full.stderr) == (1, 1, True)


@pytest.mark.slow
def test_with_no_room_for_any_file_a_run_names_the_temporary_folder(tmp_path):
    put(tmp_path / "in/a.jsonl", numbered(4))
    result = with_files_up_to(0, "run", job_file(tmp_path, echo_job(tmp_path)))
    assert (result.returncode, "Set TMPDIR" in result.stderr) == (1, True)
    assert result.stderr == json.loads(result.stdout)["error"] + "\n"


@pytest.mark.slow
def test_a_full_log_is_ignored_and_a_full_output_leaves_its_rows_pending(tmp_path, monkeypatch):
    records = ({"id": row, "text": os.urandom(100_000 * (row == 2)).hex()} for row in range(4))
    put(tmp_path / "in/a.jsonl", jsonl(records))
    put(tmp_path / "chatty.py", CHATTY)
    resources = {"unit_rows": 1, "workers": 1}
    job = echo_job(tmp_path, backend__class="chatty:Echo", resources=resources)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    result = with_files_up_to(64_000, "run", job_file(tmp_path, job))
    summary = json.loads(result.stdout)
    assert (result.returncode, "Traceback" in result.stderr) == (1, False)
    assert "File too large" in summary["error"]
    assert (summary["failed"], summary["rows"] > 0, summary["pending"] > 0) == (0, True, True)


def test_an_error_of_the_system_is_plain(tmp_path, monkeypatch):
    put(tmp_path / "in/a.jsonl", numbered(4))
    path = job_file(tmp_path, echo_job(tmp_path))
    (tmp_path / "gone").mkdir()
    monkeypatch.chdir(tmp_path / "gone")
    (tmp_path / "gone").rmdir()
    result = invoke("run", path, "--json")
    assert (result.returncode, result.stderr) == (1, json.loads(result.stdout)["error"] + "\n")
    with pytest.raises(shardwork.Stopped, match="No such file"):
        shardwork.run(path)
