"""The `storage` setting, against stores that refuse any request which lacks what it asks for."""

import json
from itertools import count

import fsspec
import pytest
import yaml

import shardwork
from shardwork import Stopped
from shardwork.connectors.errors import SetupError, StoreError
from shardwork.connectors.stores.access import Access
from shardwork.connectors.stores.client import Stores
from shardwork.jobs.commands.export.export import export
from shardwork.jobs.commands.prepare import preparation
from shardwork.jobs.commands.report.report import report
from shardwork.jobs.commands.status import status
from shardwork.jobs.commands.verify.verify import verify
from shardwork.jobs.config.job import build_backend
from shardwork.jobs.config.load import build_job
from shardwork.jobs.config.stores import stores_for
from shardwork.jobs.executors.requirements import NodeRequirements
from shardwork.jobs.output.reader import open_output
from tests.support import gates
from tests.support.gates import Gate, Reply, s3_error
from tests.support.harness import (
    changed,
    copied,
    echo_job,
    files,
    jsonl,
    listener_job,
    numbered,
    put,
    rows,
    run,
    tuned,
    wav,
)

ROLE = "arn:aws:iam::123456789012:role/reader"
KEY = "arn:aws:kms:us-east-1:123456789012:key/results"


def stores_with(storage):
    return stores_for(build_job(echo_job("unused", storage=storage)), tuned()).with_attempts(1)


def is_allowed(request):
    """The bucket's policy, by its first folder."""
    path = request.query.get("prefix") or request.path.split("/", 2)[-1]
    folder = path.partition("/")[0]
    if folder == "public":
        return not request.access_key
    if folder == "paid":
        return request.headers["x-amz-request-payer"] == "requester"
    if folder == "theirs":
        return request.access_key.startswith("ROLE")
    is_new_object = request.method in ("PUT", "POST") and "uploadId" not in request.query
    if folder == "sealed" and is_new_object:
        return request.headers["x-amz-server-side-encryption-aws-kms-key-id"] == KEY
    return request.access_key == "testing"


@pytest.fixture
def sts(monkeypatch):
    with Gate(answer=lambda request: gates.assumed_role("ROLE")) as gate:
        monkeypatch.setenv("AWS_ENDPOINT_URL_STS", gate.url)
        yield gate


@pytest.fixture
def guarded(s3, sts, moto_server, monkeypatch):
    """The `s3` bucket under `is_allowed`. Its `storage` is the setting that passes."""

    def answer(request):
        return request.forward() if is_allowed(request) else s3_error(403, "AccessDenied")

    with Gate(moto_server, answer) as gate:
        monkeypatch.setenv("AWS_ENDPOINT_URL", gate.url)
        gate.storage = {
            s3.uri: {"role_arn": ROLE},
            f"{s3.uri}/public/": {"anonymous": True},
            f"{s3.uri}/paid/": {"requester_pays": True},
            f"{s3.uri}/sealed/": {"kms_key": KEY},
        }
        yield gate


def manifest_job(s3, guarded):
    """A job that needs every kind of entry."""
    s3.put("paid/a.wav", wav())
    s3.put("theirs/b.wav", wav())
    manifest = jsonl({"audio": f"../{key}"} for key in ("paid/a.wav", "theirs/b.wav"))
    s3.put("public/m.jsonl", manifest, ACL="public-read")
    places = {"input": {"uri": f"{s3.uri}/public", "media": "audio"}, "output": f"{s3.uri}/sealed"}
    return listener_job(s3.uri, storage=guarded.storage, **places)


def test_each_prefix_is_reached_its_own_way(s3, guarded):
    assert run(manifest_job(s3, guarded)).succeeded == len(s3.rows("sealed")) == 2
    assert all(map(is_allowed, guarded.requests))
    for key in filter(lambda key: key.startswith("sealed/"), s3.keys()):
        assert s3.client.head_object(Bucket=s3.name, Key=key)["SSEKMSKeyId"] == KEY


@pytest.mark.slow
def test_worker_processes_have_the_setting(s3, guarded, executor):
    job = changed(manifest_job(s3, guarded), resources={"executor": executor, "workers": 1})
    assert shardwork.run(job).succeeded == 2
    assert all(map(is_allowed, guarded.requests))


@pytest.mark.slow
def test_a_backend_and_a_node_get_the_setting(s3, guarded):
    job = build_job(manifest_job(s3, guarded))
    stores = stores_for(job, Stores())
    on_node = copied(NodeRequirements.of(job, stores, f"{job.output}/claim", []))
    for given in (build_backend(job).context.stores, on_node.stores):
        assert given.read(f"{s3.uri}/paid/a.wav") == wav()


@pytest.mark.parametrize("folder", ["public", "paid", "theirs"])
def test_the_fast_reader_follows_the_setting(s3, guarded, folder):
    s3.put(f"{folder}/a", b"data", ACL="public-read")
    stores = stores_with(guarded.storage)
    assert {stores.read(f"{s3.uri}/{folder}/a") for _ in range(12)} == {b"data"}
    assert all(map(is_allowed, guarded.requests))
    assert "Boto3" not in guarded.requests[-1].headers["User-Agent"]


@pytest.mark.slow
def test_a_large_upload_has_the_key(s3, guarded, tmp_path):
    stores_with(guarded.storage).upload(put(tmp_path / "a", bytes(9 << 20)), f"{s3.uri}/sealed/a")
    assert any("uploadId" in request.query for request in guarded.requests)
    assert s3.client.head_object(Bucket=s3.name, Key="sealed/a")["SSEKMSKeyId"] == KEY


def test_a_role_is_assumed_again_before_it_expires(s3, guarded, sts):
    numbers = count()
    sts.answer = lambda request: gates.assumed_role(f"ROLE{next(numbers)}", seconds=60)
    stores = stores_with(guarded.storage)
    for _ in range(2):
        stores.write(f"{s3.uri}/theirs/a", b"")
    assert len({request.access_key for request in guarded.requests}) == 2
    assert {request.access_key for request in sts.requests} == {"testing"}


@pytest.mark.slow
def test_a_role_that_is_refused_stops_the_run_and_blames_no_row(s3, guarded, sts):
    sts.answer = lambda request: gates.sts_error(403, "AccessDenied")
    with pytest.raises(Stopped, match=r"role/reader cannot be assumed.*`storage`"):
        run(manifest_job(s3, guarded))
    assert not [row for row in s3.rows("sealed") if row["error"]]


def test_a_denial_names_the_setting(s3, guarded, tmp_path):
    s3.put("paid/a.jsonl", numbered(1))
    with pytest.raises(Stopped, match=r"AccessDenied.*`requester_pays`.*`storage`"):
        run(echo_job(tmp_path, input__uri=f"{s3.uri}/paid"))


@pytest.mark.slow
def test_a_public_bucket_needs_no_credentials_and_the_error_says_how(
    s3, guarded, tmp_path, monkeypatch
):
    s3.put("public/a.jsonl", numbered(2), ACL="public-read")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    job = echo_job(tmp_path, input__uri=f"{s3.uri}/public")
    with pytest.raises(Stopped, match=r"Unable to locate.*`anonymous: true`.*`storage`"):
        run(job)
    assert run(changed(job, storage={"s3://": {"anonymous": True}})).succeeded == 2


@pytest.mark.parametrize("payer", [True, pytest.param("mine", marks=pytest.mark.slow)])
def test_gcs_bills_a_project(gcs, gcs_server, monkeypatch, payer):
    def answer(request):
        if request.query.get("userProject") == "mine":
            return request.forward()
        message = "Bucket is a requester pays bucket but no user project provided."
        return gates.as_json({"error": {"code": 400, "message": message}}, 400)

    gcs.put("in/a.jsonl", numbered(2))
    monkeypatch.setenv("GOOGLE_CLOUD_PROJECT", "mine" if payer is True else "other")
    with Gate(gcs_server, answer) as gate:
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", gate.url)
        with pytest.raises(Stopped, match=r"`requester_pays`.*`storage`"):
            run(echo_job(gcs.uri))
        assert run(echo_job(gcs.uri, storage={"gcs://": {"requester_pays": payer}})).rows == 2


@pytest.fixture
def site():
    """A web server that wants a header."""

    def answer(request):
        return Reply(200, numbered(2)) if request.headers["X-Tenant"] == "hunter22" else Reply(403)

    with Gate(answer=answer) as gate:
        gate.storage = {gate.url: {"options": {"headers": {"X-Tenant": "hunter22"}}}}
        yield gate


def test_options_reach_fsspec_and_are_not_stored(site, tmp_path):
    job = echo_job(tmp_path, input__uri=f"{site.url}/a.jsonl")
    with pytest.raises(Stopped, match=r"`options`.*`storage`"):
        run(job)
    # Not every option is JSON.
    site.storage[site.url]["options"]["trace_request_ctx"] = {"hunter22"}
    job = changed(job, storage=site.storage)
    summary = run(job)
    assert summary.succeeded == len(rows(tmp_path / "out")) == 2
    assert "hunter22" not in f"{summary} {files(tmp_path / 'out')} {build_job(job)!r}"
    assert open_output(f"{tmp_path}/out").stores.storage[f"{site.url}/"] == Access()


def test_the_setting_may_change_between_runs(tmp_path):
    put(tmp_path / "in/a.jsonl", numbered(4))
    run(echo_job(tmp_path), limit=1)
    run(echo_job(tmp_path, storage={"s3://a.b/": {"anonymous": True}}), limit=2)
    assert run(echo_job(tmp_path, storage={"az://": {"options": {"a": "b"}}})).rows == 4
    assert json.loads((tmp_path / "out/_shardwork/job.json").read_text())["changes"] == []


def test_options_go_to_no_host_whose_name_only_starts_the_same(site):
    storage = {site.url[:-1]: site.storage[site.url]}
    with pytest.raises(StoreError, match="403"):
        stores_with(storage).read(f"{site.url}/a.jsonl")


@pytest.mark.parametrize("kind", [ValueError, PermissionError, ConnectionError])
def test_an_error_does_not_repeat_an_option(kind):
    class Talkative(fsspec.AbstractFileSystem):
        def __init__(self, **options):
            raise kind(f"No luck with {options}")

    fsspec.register_implementation("talkative", Talkative, clobber=True)
    stores = stores_with({"talkative://": {"options": {"login": {"phrase": "hunter22"}}}})
    with pytest.raises(StoreError, match="No luck") as raised:
        stores.read("talkative://host/a")
    assert "hunter22" not in str(raised.value)
    assert (raised.value.cause == "unavailable") == (kind is ConnectionError)


@pytest.mark.slow
def test_a_job_file_stands_for_its_output(s3, guarded, tmp_path):
    put(tmp_path / "in/a.jsonl", numbered(2))
    job = echo_job(tmp_path, output=f"{s3.uri}/theirs/out", storage=guarded.storage)
    run(job)
    with pytest.raises(StoreError, match="`storage`"):
        export(job["output"], f"{tmp_path}/rows.jsonl")
    job_file = put(tmp_path / "job.yaml", yaml.safe_dump(changed(job, input="${NOT_SET}")))
    assert status(str(job_file)).rows == 2
    assert verify(str(job_file)).ok
    assert export(str(job_file), f"{s3.uri}/sealed/rows.jsonl").rows == 2


@pytest.mark.slow
def test_an_output_alone_brings_the_stored_setting(s3, guarded):
    job = manifest_job(s3, guarded)
    run(job)
    assert verify(job["output"]).corpus_checked
    report(job["output"])
    assert all(map(is_allowed, guarded.requests))


def test_prepare_keeps_the_setting(tmp_path):
    job = echo_job(tmp_path, storage={"s3://": {"anonymous": True}})
    job_file = put(tmp_path / "job.yaml", yaml.safe_dump(job))
    assert preparation(str(job_file), "packed", ()).storage["s3://"].anonymous


@pytest.mark.parametrize(
    ("storage", "words"),
    [
        ({"s3://a.b/": {"anonymus": True}}, 'Did you mean storage["s3://a.b/"].anonymous?'),
        ({"s3://a/": True}, 'storage["s3://a/"]: write each entry like'),
        ({"anonymous": True}, "write each entry like"),
        ("s3://a/", "storage: write each entry like"),
        ({"bucket/": {}}, "bucket/ is not the start of a store's URLs"),
        ({"s3://${BUCKET}/": {}}, "no variable or wildcard"),
        ({"s3://a": {}, "s3a://a/": {}}, "the same prefix"),
        ({"gs://a/": {"kms_key": "k"}}, "gs:// takes anonymous, requester_pays"),
        ({"s3://a/": {"options": {"key": "hunter22"}}}, "has options, but s3:// takes"),
        ({"az://": {"anonymous": True}}, "az:// takes options"),
        ({"az://": {"options": "hunter22"}}, 'storage["az://"].options'),
        ({"s3://": {"anonymous": True, "role_arn": ROLE}}, "role_arn needs credentials"),
        ({"s3://": {"role_arn": "reader"}}, 'storage["s3://"].role_arn'),
        ({"s3://": {"requester_pays": "me"}}, "must be true or false"),
        ({"sftp://me:hunter22@host/": {}}, "Put secrets in its options"),
        ({"sftp://me:hunter22@host/": {"option": 1}}, "Did you mean"),
    ],
)
def test_a_mistake_is_named(storage, words):
    with pytest.raises(SetupError) as raised:
        build_job(echo_job("unused", storage=storage))
    assert words in str(raised.value)
    assert "hunter22" not in str(raised.value)
