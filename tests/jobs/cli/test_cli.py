"""The commands, and what they print."""

import json
import os
import pty
import re
import subprocess
import sys
from contextlib import suppress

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
    run,
)

JOB = "task: transcribe\ninput: in\noutput: out\n"


@pytest.mark.parametrize(("mistyped", "status"), [(False, 0), (True, 2)])
def test_help_and_mistakes_import_nothing_heavy(tmp_path, mistyped, status):
    arguments = ["run", put(tmp_path / "job.yaml", JOB + "typo: 1")] if mistyped else ["--help"]
    result = cli(*arguments, env={**os.environ, "PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert result.returncode == status
    assert "pydantic" in imported
    assert not imported & {"ray", "torch", "transformers", "pyarrow", "numpy", "boto3", "av"}


def test_the_version():
    result = invoke("--version")
    assert (result.returncode, result.stdout) == (0, f"shardwork {shardwork.__version__}\n")


def test_a_missing_extra_is_named(tmp_path):
    program = "import sys; sys.modules['boto3'] = None; import shardwork.__main__"
    command = [sys.executable, "-c", program, "status", "s3://bucket/out"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 2
    assert 'pip install ".[s3]"' in result.stderr


def test_status_and_failures(tmp_path):
    hostile = "[red]a\tb\n\x1b[2J"
    put(tmp_path / "in/a.jsonl", numbered(3) + jsonl([{"id": hostile, "do": "raise"}]) + b"{\n")
    out = tmp_path / "my out"
    run(echo_job(tmp_path, output=str(out), limits__max_failure_rate=1))

    summary = json.loads(invoke("status", out, "--json").stdout)
    assert [summary[key] for key in ("rows", "succeeded", "failed", "processed")] == [5, 3, 2, 0]
    assert (summary["causes"], summary["complete"]) == (
        {"model_error": 1, "invalid_record": 1},
        True,
    )
    text = invoke("status", out).stdout
    assert f"shardwork retry '{out}'" in text
    assert "\x1b" not in text

    listed = [line.split("\t") for line in invoke("failures", out).stdout.splitlines()]
    assert listed[0][:2] == [r"[red]a\tb\n\x1b[2J", "model_error"]
    assert len(listed) == 2
    chosen = json.loads(invoke("failures", out, "--cause", "model_error", "--json").stdout)
    assert [row["id"] for row in chosen["failures"]] == [hostile]

    for arguments in (["status", tmp_path], ["retry", tmp_path], ["failures", out, "--cause", "x"]):
        result = invoke(*arguments)
        assert (result.returncode, result.stdout) == (2, "")
        assert "Traceback" not in result.stderr


def test_a_terminal_gets_a_bar_and_a_summary_and_none_of_rays_chatter(tmp_path, executor):
    put(tmp_path / "in/a.jsonl", numbered(64, **{"raise": range(0, 64, 4)}))
    job = echo_job(tmp_path, backend__options__seconds=0.2, resources__unit_rows=8)
    job["resources"]["executor"] = executor
    ours, theirs = pty.openpty()
    environment = {**os.environ, "TERM": "xterm", "COLUMNS": "120"}
    command = [*SHARDWORK, "run", job_file(tmp_path, job)]
    with subprocess.Popen(command, stdout=theirs, stderr=theirs, env=environment) as process:
        os.close(theirs)
        shown = b""
        with suppress(OSError):
            while chunk := os.read(ours, 4096):
                shown += chunk
    os.close(ours)
    screen = shown.decode()
    assert process.returncode == 3
    assert re.search(r"━.* \d+/64 rows, \d+ failed, [\d.]+ rows/s, 0:\d\d:\d\d left", screen)
    assert "16 model_error, such as 0: ValueError" in screen
    assert "above limits.max_failure_rate" in screen
    assert not re.search("INFO|Traceback|pid=", screen)
    with open(re.search(r"Log: (\S+)", screen)[1]) as log:
        assert ("Started a local Ray" if executor == "ray" else "Traceback") in log.read()
