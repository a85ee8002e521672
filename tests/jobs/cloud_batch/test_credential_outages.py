"""A batch service's client waits for a token or metadata server that fails for a while."""

import json

import pytest

from shardwork.connectors.cloud_batch.service import CloudJobSpec, TransientError
from shardwork.connectors.errors import FatalError
from shardwork.jobs.cloud_batch.resubmit import cloud_backend
from shardwork.jobs.config.load import build_job
from tests.support import endpoints, gates
from tests.support.gates import Gate, Reply, as_json
from tests.support.harness import put

ABSENT = CloudJobSpec("absent", "", {}, False, "", 1)


def client_of(service):
    return cloud_backend(build_job(service.job("/job"))).service()


@pytest.fixture
def instance(transform, monkeypatch):
    """EC2's metadata server, on loopback, as the only source of credentials."""
    with Gate() as server, monkeypatch.context() as patch:
        patch.setenv("AWS_EC2_METADATA_SERVICE_ENDPOINT", server.url)
        for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_EC2_METADATA_DISABLED"):
            patch.delenv(name)
        yield server


def giving(key):
    def answer(request):
        is_last_step = request.path.endswith("/role")
        return as_json(gates.aws_credentials(key)) if is_last_step else Reply(200, b"role")

    return answer


def test_a_failing_metadata_server_is_an_outage_at_the_start_and_later(transform, instance):
    client, respond = client_of(transform), transform.respond
    instance.answer = lambda request: Reply(503)
    with pytest.raises(TransientError):
        client.find(ABSENT)
    instance.answer = giving("OLD")
    transform.jobs["one"] = {"TransformJobStatus": "InProgress"}
    assert client.status("one").state == "InProgress"

    expired = endpoints.Reply(400, {"__type": "ExpiredTokenException", "Message": "Expired."})
    transform.respond = lambda request: (
        expired if "=OLD/" in request.headers["Authorization"] else respond(request)
    )
    instance.answer = lambda request: Reply(503)
    for _ in range(2):
        with pytest.raises(TransientError):
            client.status("one")
    instance.answer = giving("NEW")
    assert client.status("one").state == "InProgress"


def test_a_failing_token_server_is_an_outage_and_a_refusal_is_not(
    tmp_path, prediction, monkeypatch
):
    with Gate() as tokens, monkeypatch.context() as patch:
        identity = {
            "type": "external_account",
            "audience": "test",
            "subject_token_type": "urn:ietf:params:oauth:token-type:jwt",
            "token_url": f"{tokens.url}/token",
            "credential_source": {"file": str(put(tmp_path / "subject", "dummy"))},
        }
        path = put(tmp_path / "identity.json", json.dumps(identity))
        patch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(path))
        # google-auth has lookups of its own, which must not leave this machine.
        patch.setenv("https_proxy", "http://127.0.0.1:9")
        client = client_of(prediction)
        tokens.answer = lambda request: Reply(502, b"<html>Bad Gateway</html>")
        with pytest.raises(TransientError, match="token server"):
            client.find(ABSENT)
        tokens.answer = lambda request: as_json({"error": "invalid_grant"}, 400)
        with pytest.raises(FatalError, match="Check the Google credentials"):
            client.find(ABSENT)
        tokens.answer = lambda request: as_json({"access_token": "dummy", "expires_in": 3600})
        assert client.find(ABSENT) is None
