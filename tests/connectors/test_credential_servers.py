"""A token or metadata server that fails is an outage. One that refuses, or none, is an error."""

import json
import os
import subprocess
import sys
import threading
import time

import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from shardwork.connectors.errors import FatalError, StoreError
from shardwork.connectors.stores.access import Access
from shardwork.connectors.stores.client import Stores, connect_driver
from shardwork.connectors.threads import thread_map
from tests.support import gates
from tests.support.gates import PAGE, Gate, Reply, as_json

NOWHERE = "http://127.0.0.1:9"
OBJECT = Reply(200, b"data", (("ETag", '"1"'),))


@pytest.fixture
def server(monkeypatch):
    """The credential server. Every address that an SDK could ask is on loopback."""
    with Gate() as gate:
        for name in ("http_proxy", "https_proxy"):
            monkeypatch.setenv(name, NOWHERE)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        for name in ("AWS_EC2_METADATA_SERVICE_ENDPOINT", "AWS_ENDPOINT_URL_STS"):
            monkeypatch.setenv(name, gate.url)
        for name in ("GCE_METADATA_HOST", "GCE_METADATA_IP"):
            monkeypatch.setenv(name, gate.url.removeprefix("http://"))
        yield gate


@pytest.fixture
def store(server, monkeypatch):
    """A store with one object, and no credentials in the environment."""
    with Gate(answer=lambda request: OBJECT) as gate:
        for name in ("AWS_ENDPOINT_URL", "API_ENDPOINT_OVERRIDE"):
            monkeypatch.setenv(name, gate.url)
        for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "STORAGE_EMULATOR_HOST"):
            monkeypatch.delenv(name)
        yield gate


@pytest.fixture
def ec2(store, server, monkeypatch):
    monkeypatch.delenv("AWS_EC2_METADATA_DISABLED")
    return server


def instance(credentials):
    def answer(request):
        if request.method == "PUT":
            return Reply(200, b"token")
        return Reply(200, b"role") if request.path.endswith("/") else credentials

    return answer


def check_outage(server, failing, well, uri, **settings):
    """The same stores report a transient error, and then read once the server is back."""
    stores = Stores(**settings).with_attempts(1)
    server.answer = failing
    with pytest.raises(StoreError) as raised:
        stores.read(uri)
    assert raised.value.cause == "unavailable"
    server.answer = well
    assert stores.read(uri) == b"data"


def always(reply):
    return lambda request: reply


WELL = instance(as_json(gates.aws_credentials("KEY")))


@pytest.mark.parametrize("failing", [always(Reply(503)), always(None), instance(Reply(429))])
def test_an_instances_metadata_server_that_fails_is_an_outage(ec2, failing):
    check_outage(ec2, failing, WELL, "s3://bucket/a")


@pytest.mark.parametrize(
    "answer",
    [
        always(Reply(404)),
        always(PAGE),
        instance(as_json({"Code": "AssumeRoleUnauthorizedAccess", "Message": "No"})),
        lambda request: None if request.method == "PUT" else Reply(401),
        None,
    ],
    ids=["no role", "a portal", "an untrusted role", "past the hop limit", "no server"],
)
def test_a_machine_with_no_role_is_told_at_once(ec2, monkeypatch, answer):
    ec2.answer = answer
    if answer is None:
        monkeypatch.setenv("AWS_EC2_METADATA_SERVICE_ENDPOINT", NOWHERE)
    with pytest.raises(FatalError, match="Unable to locate credentials"):
        Stores().read("s3://bucket/a")


@pytest.mark.parametrize("method", ["read", "stat"])
def test_credentials_that_expire_during_an_outage_are_renewed_after_it(ec2, store, method):
    stores = Stores().with_attempts(1)
    ec2.answer = instance(as_json(gates.aws_credentials("OLD", seconds=-1)))
    stores.read("s3://bucket/a")
    expired = gates.s3_error(400, "ExpiredToken")
    store.answer = lambda request: expired if request.access_key == "OLD" else OBJECT
    ec2.answer = always(Reply(404))
    for _ in range(2):
        with pytest.raises(StoreError) as raised:
            getattr(stores, method)("s3://bucket/a")
        assert raised.value.cause == "unavailable"
    ec2.answer = WELL
    assert stores.read("s3://bucket/a") == b"data"


def test_a_containers_credential_server_fails_or_refuses(server, store, monkeypatch):
    monkeypatch.setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", f"{server.url}/credentials")
    monkeypatch.setattr("botocore.utils.ContainerMetadataFetcher.SLEEP_TIME", 0)
    check_outage(server, always(Reply(500)), WELL, "s3://bucket/a")
    server.answer = always(Reply(403))
    with pytest.raises(FatalError, match="Check the AWS credentials"):
        Stores().read("s3://bucket/a")


@pytest.mark.parametrize("reply", [gates.sts_error(400, "Throttling"), Reply(502), PAGE, None])
def test_sts_that_fails_is_an_outage(server, store, monkeypatch, reply):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "testing")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "testing")
    storage = {"s3://": Access(role_arn="arn:aws:iam::123456789012:role/reader")}
    well = always(gates.assumed_role("ROLE"))
    check_outage(server, always(reply), well, "s3://bucket/a", storage=storage)


@pytest.mark.slow
def test_a_web_identity_fails_or_is_refused(server, store, monkeypatch, tmp_path):
    (tmp_path / "token").write_text("dummy-token")
    monkeypatch.setenv("AWS_WEB_IDENTITY_TOKEN_FILE", f"{tmp_path}/token")
    monkeypatch.setenv("AWS_ROLE_ARN", "arn:aws:iam::123456789012:role/pod")
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    role = gates.assumed_role("ROLE")
    role = role._replace(body=role.body.replace(b"AssumeRole", b"AssumeRoleWithWebIdentity"))
    check_outage(server, always(Reply(503)), always(role), "s3://bucket/a")
    server.answer = always(gates.sts_error(400, "InvalidIdentityToken"))
    with pytest.raises(FatalError, match="InvalidIdentityToken"):
        Stores().read("s3://bucket/a")


def test_a_slow_connection_is_made_once_and_holds_up_no_other_store(tmp_path):
    attempts, began, may_fail = [], threading.Event(), threading.Event()

    def connect(scheme):
        if scheme == "file":
            return connect_driver(scheme)
        attempts.append(scheme)
        began.set()
        assert may_fail.wait(20)
        raise StoreError("unavailable", "down")

    def use(uri):
        if uri.startswith("s3"):
            with pytest.raises(StoreError, match="down"):
                stores.stat(uri)
        else:
            began.wait()
            stores.stat(uri)
            time.sleep(0.2)
            may_fail.set()

    stores = Stores(connect=connect).with_attempts(1)
    list(thread_map(use, [*["s3://bucket/a"] * 8, f"file://{tmp_path}"]))
    assert len(attempts) < 8


TOKEN = as_json({"access_token": "dummy", "expires_in": 3600})


@pytest.fixture(scope="module")
def private_key():
    key = rsa.generate_private_key(65537, 2048)
    form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    return key.private_bytes(*form, serialization.NoEncryption()).decode()


@pytest.fixture(params=["service_account", "external_account"])
def google(request, server, store, private_key, tmp_path, monkeypatch):
    (tmp_path / "subject").write_text("dummy")
    account = {
        "type": request.param,
        "client_email": "dummy@testing.invalid",
        "private_key": private_key,
        "token_uri": server.url,
        "token_url": server.url,
        "audience": "dummy",
        "subject_token_type": "urn:ietf:params:oauth:token-type:jwt",
        "credential_source": {"file": f"{tmp_path}/subject"},
    }
    (tmp_path / "account.json").write_text(json.dumps(account))
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", f"{tmp_path}/account.json")
    monkeypatch.setenv("GOOGLE_CLOUD_PROJECT", "testing")
    return server


@pytest.mark.parametrize("reply", [PAGE._replace(status=502), Reply(502), PAGE, None])
def test_googles_token_server_that_fails_is_an_outage(google, reply):
    check_outage(google, always(reply), always(TOKEN), "gs://bucket/a")


def test_a_google_account_that_is_refused_is_told_at_once(google):
    google.answer = always(as_json({"error": "invalid_grant", "error_description": "No"}, 400))
    with pytest.raises(FatalError, match=r"invalid_grant.*Check the Google credentials"):
        Stores().read("gs://bucket/a")


def test_a_public_gcs_bucket_needs_no_credentials_and_the_error_says_how(store):
    with pytest.raises(FatalError, match=r"`anonymous: true`.*`storage`"):
        Stores().read("gs://bucket/a")
    assert Stores(storage={"gs://": Access(anonymous=True)}).read("gs://bucket/a") == b"data"
    assert "Authorization" not in store.requests[-1].headers


@pytest.mark.slow
@pytest.mark.parametrize(
    ("failing", "status", "expected"),
    [("/", 503, "StoreError"), ("/token", 502, "StoreError"), ("/token", 404, "FatalError")],
)
def test_googles_metadata_server_fails_or_has_no_account(server, store, failing, status, expected):
    """In a new process, since google-auth reads the server's address when it is imported."""

    def answer(request):
        path = request.path.partition("?")[0]
        if path.endswith(failing):
            return Reply(status)
        if path.endswith("/default/"):
            return as_json({"email": "dummy@testing.invalid", "scopes": []})
        return Reply(200, b"", (("Metadata-Flavor", "Google"), ("Content-Type", "text/plain")))

    server.answer = answer
    program = "from shardwork.connectors.stores.client import Stores as S\n"
    program += "S().with_attempts(1).read('gs://bucket/a')"
    environment = {name: value for name, value in os.environ.items() if name != "NO_GCE_CHECK"}
    done = subprocess.run(
        [sys.executable, "-c", program], env=environment, capture_output=True, text=True
    )
    assert done.stderr.rpartition("shardwork.connectors.errors.")[2].startswith(expected)
