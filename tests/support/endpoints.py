"""Loopback servers that follow the services' contracts, each in front of a container."""

import json
import re
import threading
import time
import urllib.error
import urllib.request
from contextlib import suppress
from email.parser import BytesParser
from email.policy import HTTP
from http.server import BaseHTTPRequestHandler
from typing import NamedTuple

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from tests.support.harness import changed, put
from tests.support.servers import WebServer


class Reply(NamedTuple):
    status: int
    body: object = b""
    headers: dict = {}  # noqa: RUF012

    @classmethod
    def of(cls, value):
        return value if isinstance(value, Reply) else cls(200, value)

    @property
    def data(self):
        return self.body if isinstance(self.body, bytes) else json.dumps(self.body).encode()


RESET = Reply(0)
UNFRAMED = {"Content-Length": None, "Connection": "close"}
"""The headers of a reply that only the closing of its connection ends."""


class Request(NamedTuple):
    method: str
    path: str
    headers: object
    body: bytes
    at: float

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def form(self):
        """The name, file name, type and bytes of each field."""
        head = f"Content-Type: {self.headers['Content-Type']}\r\n\r\n".encode()
        return [
            (
                part.get_param("name", header="content-disposition"),
                part.get_filename(),
                part["Content-Type"],
                part.get_payload(decode=True),
            )
            for part in BytesParser(policy=HTTP).parsebytes(head + self.body).iter_parts()
        ]


class Endpoint(WebServer):
    """`answer(request)` gives a Reply, or a JSON value for a success."""

    def __init__(self, answer=lambda request: request.json):
        super().__init__(_Handler)
        self.answer, self.requests = answer, []
        self.in_flight = self.most_in_flight = 0
        self.counting = threading.Lock()

    def respond(self, request):
        self.requests.append(request)
        return Reply.of(self.answer(request))

    def handle_error(self, request, address):
        """A client that is killed leaves broken connections."""

    @property
    def backend(self):
        return {"type": "http", "url": f"{self.url}/predict"}

    def job(self, base, task="predict", **settings):
        given = {"uri": f"{base}/in", "id": "id"} if task == "predict" else f"{base}/in"
        job = {"task": task, "input": given, "output": f"{base}/out", "backend": self.backend}
        return changed(job, **settings)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def serve(self):
        server, body = self.server, self.rfile.read(int(self.headers.get("Content-Length", 0)))
        request = Request(self.command, self.path, self.headers, body, time.monotonic())
        with server.counting:
            server.in_flight += 1
            server.most_in_flight = max(server.most_in_flight, server.in_flight)
        try:
            reply = server.respond(request)
        finally:
            with server.counting:
                server.in_flight -= 1
        if reply is RESET:
            self.close_connection = True
            return
        data = reply.data
        self.send_response(reply.status)
        for name, value in {"Content-Length": len(data), **reply.headers}.items():
            if value is not None:
                self.send_header(name, value)
        self.end_headers()
        with suppress(OSError):
            self.wfile.write(data)

    do_GET = do_POST = do_PUT = do_CONNECT = serve

    def log_message(self, *arguments):
        pass


def forward(url):
    """An `answer` that passes each request on to a real server."""

    def answer(request):
        headers = {name: request.headers[name] for name in ("Content-Type", "Accept")}
        try:
            with urllib.request.urlopen(urllib.request.Request(url, request.body, headers)) as got:
                return Reply(got.status, got.read())
        except urllib.error.HTTPError as error:
            return Reply(error.code, error.read())

    return answer


def aws_error(status, code, message="", **more):
    return Reply(status, {"Message": message, **more}, {"x-amzn-ErrorType": code})


class SageMaker(Endpoint):
    """Hosts one endpoint, `model`. The service's own errors pass, and the container's are 424."""

    def respond(self, request):
        if not request.headers["Authorization"].startswith("AWS4-HMAC-SHA256 "):
            return aws_error(403, "MissingAuthenticationToken")
        if request.path != "/endpoints/model/invocations":
            name = request.path.split("/")[2]
            return aws_error(400, "ValidationError", f"Endpoint {name} of account 1 not found.")
        reply = super().respond(request) if len(request.body) <= 6 << 20 else None
        if not reply:
            return Reply(413)
        if reply.status in (0, 200) or "x-amzn-ErrorType" in reply.headers:
            return reply
        original = {"OriginalStatusCode": reply.status, "OriginalMessage": reply.data.decode()}
        return aws_error(424, "ModelError", "Received an error from primary.", **original)

    @property
    def backend(self):
        return {"type": "sagemaker", "endpoint": "model", "endpoint_url": self.url}


def google_error(code, status, message=""):
    return Reply(code, {"error": {"code": code, "message": message, "status": status}})


class Vertex(Endpoint):
    """Hosts the endpoint 7 and, at /token, the OAuth server of `service_account`."""

    NAME = "/v1/projects/lab/locations/us-central1/endpoints/7"

    def __init__(self, answer=lambda request: {"predictions": request.json["instances"]}):
        super().__init__(answer)
        self.dedicated = self.tokens = None
        self.most_bytes, self.issued, self.lifetime = 1_500_000, 0, 3600

    def service_account(self, folder):
        """The path of a key file. From here on only this server's tokens are accepted."""
        self.tokens = set()
        key = rsa.generate_private_key(65537, 2048).private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.PKCS8,
            serialization.NoEncryption(),
        )
        account = {
            "type": "service_account",
            "project_id": "lab",
            "client_email": "test@example.com",
            "private_key": key.decode(),
            "token_uri": f"{self.url}/token",
        }
        return str(put(folder / "key.json", json.dumps(account)))

    def respond(self, request):
        path = request.path.partition("?")[0]
        if path == "/token":
            self.issued += 1
            self.tokens.add(token := f"ya29.token-{self.issued}")
            return Reply(200, {"access_token": token, "expires_in": self.lifetime})
        token = request.headers.get("Authorization", "").removeprefix("Bearer ")
        if self.tokens is not None and token not in self.tokens:
            return google_error(401, "UNAUTHENTICATED", f"{token} is not valid.")
        if (request.method, path) == ("GET", self.NAME):
            dns = {"dedicatedEndpointDns": self.dedicated} if self.dedicated else {}
            return Reply(200, {"name": self.NAME[4:], **dns})
        if not re.fullmatch(f"{self.NAME}:(predict|rawPredict)", path):
            return google_error(404, "NOT_FOUND", "Endpoint not found.")
        if self.dedicated:
            return google_error(400, "FAILED_PRECONDITION", "This is a dedicated endpoint.")
        if len(request.body) > self.most_bytes:
            return google_error(400, "FAILED_PRECONDITION", "The request exceeds 1.500MB limit.")
        return super().respond(request)

    @property
    def backend(self):
        place = {"project": "lab", "location": "us-central1", "endpoint": 7}
        return {"type": "vertex", **place, "endpoint_url": self.url}
