"""Token and metadata servers that fail for a while are an outage, and a refusal is not."""

import json
from datetime import UTC, datetime, timedelta

import pytest

from shardwork import Stopped
from tests.inference.endpoints.test_endpoint_faults import run
from tests.support.endpoints import Endpoint, Reply
from tests.support.harness import numbered, put

EXPIRY = (datetime.now(UTC) + timedelta(days=1)).strftime("%Y-%m-%dT%H:%M:%SZ")
KEYS = {"AccessKeyId": "AKIA", "SecretAccessKey": "s", "Token": "t", "Expiration": EXPIRY}
ASSUMED = f"""<AssumeRoleWithWebIdentityResponse><AssumeRoleWithWebIdentityResult><Credentials>
<AccessKeyId>AKIA</AccessKeyId><SecretAccessKey>s</SecretAccessKey><SessionToken>t</SessionToken>
<Expiration>{EXPIRY}</Expiration></Credentials></AssumeRoleWithWebIdentityResult>
</AssumeRoleWithWebIdentityResponse>""".encode()


def sts_error(code):
    return Reply(400, f"<ErrorResponse><Error><Code>{code}</Code></Error></ErrorResponse>".encode())


@pytest.fixture
def issuer(tmp_path, monkeypatch):
    """A server of credentials, in an environment that has no others."""
    put(tmp_path / "in/a.jsonl", numbered(2))
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    with Endpoint() as server:
        yield server


def fail_at_first(server, fault, requests, answer):
    server.answer = lambda request: fault if len(server.requests) <= requests else answer(request)


@pytest.fixture
def google_issuer(tmp_path, issuer, vertex, monkeypatch):
    path = vertex.service_account(tmp_path)
    with open(path) as file:
        account = json.load(file) | {"token_uri": f"{issuer.url}/token"}
    monkeypatch.setenv(
        "GOOGLE_APPLICATION_CREDENTIALS", str(put(tmp_path / "k", json.dumps(account)))
    )
    return issuer


@pytest.fixture
def sts(tmp_path, issuer, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL_STS", issuer.url)
    monkeypatch.setenv("AWS_ROLE_ARN", "arn:aws:iam::123456789012:role/worker")
    monkeypatch.setenv("AWS_WEB_IDENTITY_TOKEN_FILE", str(put(tmp_path / "token", "dummy")))
    return issuer


def test_a_gateway_error_from_googles_token_server(tmp_path, vertex, google_issuer):
    fail_at_first(google_issuer, Reply(502, b"<html>Bad Gateway</html>"), 8, vertex.respond)
    assert run(vertex.job(tmp_path)).succeeded == 2


def test_a_google_key_that_is_refused(tmp_path, vertex, google_issuer):
    google_issuer.answer = lambda request: Reply(400, {"error": "invalid_grant"})
    with pytest.raises(Stopped, match=r"Check the Google credentials.*invalid_grant"):
        run(vertex.job(tmp_path))


def test_sts_cannot_reach_the_identity_provider(tmp_path, sagemaker, sts):
    fail_at_first(sts, sts_error("IDPCommunicationError"), 8, lambda request: ASSUMED)
    assert run(sagemaker.job(tmp_path)).succeeded == 2


def test_a_role_that_is_refused(tmp_path, sagemaker, sts):
    sts.answer = lambda request: sts_error("InvalidIdentityToken")
    with pytest.raises(Stopped, match=r"Check the AWS credentials.*InvalidIdentityToken"):
        run(sagemaker.job(tmp_path))


def test_the_instances_metadata_server_fails_at_the_start(tmp_path, sagemaker, issuer, monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_SERVICE_ENDPOINT", issuer.url)
    monkeypatch.delenv("AWS_EC2_METADATA_DISABLED")

    def answer(request):
        return KEYS if request.path.endswith("/worker") else b"worker"

    fail_at_first(issuer, Reply(503), 10, answer)
    assert run(sagemaker.job(tmp_path)).succeeded == 2
