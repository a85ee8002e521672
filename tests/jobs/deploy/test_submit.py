"""`submit` against heads that it must refuse. Real clusters are in test_clusters.py."""

import json
import os
import socket
from http.server import BaseHTTPRequestHandler

import pytest

from shardwork.jobs.deploy import submit
from tests.support.harness import cli, echo_job, job_file
from tests.support.servers import WebServer


class OldHead(BaseHTTPRequestHandler):
    def do_GET(self):
        allowed = self.headers["Authorization"] == "Bearer right"
        self.send_response(200 if allowed else 401)
        self.end_headers()
        self.wfile.write(json.dumps({"ray_version": "2.9.3"} if allowed else {}).encode())

    def log_message(self, *arguments):
        pass


@pytest.mark.parametrize(
    ("token", "words"),
    [("right", "runs Ray 2.9.3, and Shardwork needs 2.53.0"), ("wrong", "needs its token")],
)
def test_an_old_cluster_and_a_wrong_token_are_refused(tmp_path, token, words):
    path, environment = job_file(tmp_path, echo_job(tmp_path)), {"RAY_AUTH_TOKEN": token}
    with WebServer(OldHead) as head:
        address = f"http://127.0.0.1:{head.server_port}"
        result = cli("submit", path, "--address", address, env=os.environ | environment)
    assert (result.returncode, words in result.stderr) == (2, True), result.stderr


def test_a_silent_head_is_not_waited_for(monkeypatch):
    monkeypatch.setattr(submit, "_REQUEST_SECONDS", 0.2)
    monkeypatch.setattr(submit.logging, "disable", lambda level: None)
    with (
        socket.create_server(("127.0.0.1", 0)) as head,
        pytest.raises(submit.SetupError, match="timed out"),
    ):
        submit.SubmittedJob(f"http://127.0.0.1:{head.getsockname()[1]}")
