"""Outputs that the release of format 1 wrote, in each state that it can leave one.

A case's `case.json` has its job, and what the release itself reported and went on to write.
"""

import gzip
import io
import json
import os
import shutil
from contextlib import ExitStack
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from typer.testing import CliRunner

from shardwork import TooManyFailures
from shardwork.jobs.cli import app
from shardwork.jobs.commands import status
from tests.support import batch_services, endpoints, servers
from tests.support.harness import changed, files, rows, run, tuned

GOLDEN = Path(__file__).parent / "format1"
CASES = sorted(path.parent.name for path in GOLDEN.glob("*/case.json"))
# Its next run finishes deleting it, as the user had asked.
OVERWRITTEN = "killed_overwriting"


def quick_takeover():
    """A killed run's lease is still there."""
    return tuned(lease_silence_seconds=0.3, lease_renew_seconds=0.15)


@pytest.fixture
def restore(tmp_path, monkeypatch, request):
    """Makes a copy of a case the current directory, with its buckets and services beside it."""

    def bucket(name, scheme):
        request.getfixturevalue({"s3": "s3", "gs": "gcs"}[scheme])
        found = (servers.S3Bucket if scheme == "s3" else servers.GcsBucket)("golden")
        stack.callback(found.remove)
        for path, data in files(GOLDEN / name / scheme).items():
            found.put(str(path.relative_to(GOLDEN / name / scheme)), data)
        return found

    def restored(name):
        case = json.loads((GOLDEN / name / "case.json").read_text())
        shutil.copytree(GOLDEN / name / "files", tmp_path, dirs_exist_ok=True)
        monkeypatch.chdir(tmp_path)
        monkeypatch.syspath_prepend(GOLDEN)
        for path, mtime in case["mtimes"].items():
            os.utime(path, ns=(mtime, mtime))
        service = None
        if name == "in_s3":
            bucket(name, "s3")
        elif name == "endpoint":
            service = endpoints.SageMaker()
        elif name.startswith("sagemaker"):
            service = batch_services.Transform(bucket(name, "s3"))
        elif name == "vertex_batch":
            service = batch_services.Prediction(bucket(name, "gs"))
        if service:
            case["service"] = stack.enter_context(service)
            service.jobs = dict(case["cloud_jobs"])
            case["job"] = changed(case["job"], backend__endpoint_url=service.url)
        return case

    with ExitStack() as stack:
        yield restored


def command(*arguments):
    return json.loads(CliRunner().invoke(app, [*arguments, "--json"]).stdout)


def comparable(found):
    """Without the time, the wording of messages, and the last digits of a model's scores."""
    found = json.loads(json.dumps(found, default=lambda value: None))
    for row in found:
        row["error_message"] = row["error_message"] is not None
        row["confidence"] = row.get("confidence") and pytest.approx(row["confidence"], abs=0.01)
        if "media" in row:
            row["media"] = None
    return sorted(found, key=lambda row: row["id"])


def stored_rows(case, step):
    return comparable([row | {"processed_at": None} for row in case[step]["rows"]])


def retry(job):
    """A broken file fails again, which may be all that the retry ran."""
    try:
        return run(job, retry=True)
    except TooManyFailures as error:
        return error.summary


def model_calls():
    calls = Path("calls.log")
    return set(calls.read_text().split()) if calls.exists() else set()


def test_every_state_has_a_case():
    assert len(CASES) == 19


@pytest.mark.parametrize("name", [name for name in CASES if name != OVERWRITTEN])
def test_it_is_read_as_the_release_read_it(restore, name):
    case = restore(name)
    before = files("out")

    status = command("status", "/proc/self/cwd/out")
    assert {key: status[key] for key in case["status"]} == case["status"]
    assert command("failures", "out")["failed"] == case["status"]["failed"]
    assert [fault["kind"] for fault in command("verify", "out")["faults"]] == case["faults"]
    assert command("export", "out", "all.parquet")["rows"] == case["status"]["rows"]
    assert {row["id"]: row for row in pq.read_table("all.parquet").to_pylist()} == rows("out")
    assert command("report", "out", "--to", "page.html")["rows"] == case["status"]["rows"]
    assert files("out") == before


@pytest.mark.parametrize("name", CASES)
def test_it_is_finished_and_retried_with_no_row_run_again(restore, name):
    case = restore(name)
    kept = {id: row for id, row in rows("out").items() if name != OVERWRITTEN}
    kept = {row["id"]: kept[row["id"]] for row in case["resumed"]["rows"] if row["id"] in kept}

    summary = run(case["job"], quick_takeover())
    finished = rows("out")
    assert (summary.complete, summary.processed) == (True, case["resumed"]["processed"])
    assert comparable(list(finished.values())) == stored_rows(case, "resumed")
    # Parts of an open batch are made again from the answers that the service has stored.
    assert case["cloud_jobs"] or kept.items() <= finished.items()
    assert not model_calls() & kept.keys()
    assert command("verify", "out")["ok"]
    if name == "endpoint":
        assert not {request.json["id"] for request in case["service"].requests} & kept.keys()
    if case["cloud_jobs"]:
        assert (case["service"].jobs, case["service"].staged) == (case["cloud_jobs"], [])

    Path("calls.log").write_text("")
    Path("fixed").touch()
    succeeded = {id: row for id, row in finished.items() if not row["error"]}
    assert retry(case["job"]).processed == case["retried"]["processed"]
    assert comparable(list(rows("out").values())) == stored_rows(case, "retried")
    assert succeeded.items() <= rows("out").items()
    assert not model_calls() & succeeded.keys()
    assert command("verify", "out")["ok"]


@pytest.mark.parametrize("name", ["complete", "limited", "transcribe", "from_prepared"])
def test_it_is_retried_from_its_stored_settings_alone(restore, name):
    case = restore(name)
    Path("fixed").touch()
    summary = retry(status.job_to_retry("out", []).model_dump())
    assert summary.processed == case["status"]["failed"] > 0
    assert "model_error" not in summary.causes


def test_todays_code_writes_what_the_release_wrote(restore):
    """So format 1 has one meaning, and the release can still open a newer output."""
    case = restore("complete")
    old = files("out")
    shutil.rmtree("out")
    run(case["job"])
    new = files("out")

    def layout(value):
        if isinstance(value, dict):
            return {key: layout(inner) for key, inner in value.items()}
        return type(value).__name__.replace("int", "float")

    for path, data in old.items():
        if path.suffix == ".gz":
            assert gzip.decompress(new[path]) == gzip.decompress(data)
        elif path.suffix == ".parquet":
            schemas = [pq.read_schema(io.BytesIO(part)) for part in (data, new[path])]
            assert schemas[0].equals(schemas[1])
            assert schemas[0].metadata.keys() == schemas[1].metadata.keys()
        elif path.name == "job.json":
            was, now = json.loads(data), json.loads(new[path])
            assert list(was) == list(now)
            assert was["settings"].items() <= now["settings"].items()
            assert set(was["defaulted"]) <= set(now["defaulted"])
        elif path.name == "summary.json":
            assert json.loads(data).keys() <= json.loads(new[path]).keys()
        elif path.suffix == ".json":
            assert layout(json.loads(new[path])) == layout(json.loads(data))
