"""Loopback servers that stand before a store or in a token server's place, and see each request."""

import http.client
import json
from datetime import UTC, datetime, timedelta
from email.message import Message
from http.server import BaseHTTPRequestHandler
from typing import NamedTuple
from urllib.parse import parse_qsl, urlsplit

from tests.support.servers import WebServer


class Reply(NamedTuple):
    status: int
    body: bytes = b""
    headers: tuple = ()
    """Pairs. Content-Length is added, unless it is among them; a value of None leaves it out."""


PAGE = Reply(200, b"<html><body>Back soon</body></html>", (("Content-Type", "text/html"),))


class Request(NamedTuple):
    method: str
    path: str
    headers: Message
    body: bytes
    upstream: str

    @property
    def query(self):
        return dict(parse_qsl(urlsplit(self.path).query, keep_blank_values=True))

    @property
    def access_key(self):
        """The AWS key that has signed it, or an empty string."""
        return self.headers.get("Authorization", "").partition("Credential=")[2].partition("/")[0]

    def forward(self):
        connection = http.client.HTTPConnection(self.upstream, timeout=30)
        sent = {name: value for name, value in self.headers.items() if name != "Expect"}
        connection.request(self.method, self.path, self.body, sent)
        reply = connection.getresponse()
        dropped = {"transfer-encoding", "connection"}
        if self.method != "HEAD":
            dropped.add("content-length")
        headers = tuple(pair for pair in reply.getheaders() if pair[0].lower() not in dropped)
        answer = Reply(reply.status, reply.read(), headers)
        connection.close()
        return answer


class Gate(WebServer):
    """`answer(request)` gives a `Reply`, or None to hang up. By default it asks `upstream`."""

    def __init__(self, upstream="", answer=Request.forward):
        super().__init__(_Handler)
        self.upstream = upstream.removeprefix("http://")
        self.answer = answer
        self.requests = []

    def handle_error(self, request, client_address):
        """A client may hang up once it has the bytes that it wants."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle_any(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        request = Request(self.command, self.path, self.headers, body, self.server.upstream)
        self.server.requests.append(request)
        reply = self.server.answer(request)
        self.close_connection = True
        if reply is None:
            return
        self.send_response_only(reply.status)
        given = {name.title(): value for name, value in reply.headers}
        for name, value in {"Content-Length": len(reply.body), **given}.items():
            if value is not None:
                self.send_header(name, value)
        self.send_header("Connection", "close")
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(reply.body)

    do_GET = do_PUT = do_HEAD = do_POST = do_DELETE = handle_any

    def log_message(self, *arguments):
        pass


def as_json(value, status=200):
    return Reply(status, json.dumps(value).encode(), (("Content-Type", "application/json"),))


def s3_error(status, code):
    return Reply(status, f"<Error><Code>{code}</Code><Message>No</Message></Error>".encode())


def sts_error(status, code):
    return Reply(status, b"<ErrorResponse>%s</ErrorResponse>" % s3_error(status, code).body)


def aws_credentials(key, seconds=3600):
    """Dummy credentials as an instance's or a container's server gives them."""
    expiry = f"{datetime.now(UTC) + timedelta(seconds=seconds):%Y-%m-%dT%H:%M:%SZ}"
    return {"AccessKeyId": key, "SecretAccessKey": "s", "Token": "t", "Expiration": expiry}


def assumed_role(key, seconds=3600):
    """STS's reply to AssumeRole."""
    fields = aws_credentials(key, seconds) | {"SessionToken": "t"}
    inner = "".join(f"<{name}>{value}</{name}>" for name, value in fields.items())
    result = f"<AssumeRoleResult><Credentials>{inner}</Credentials></AssumeRoleResult>"
    return Reply(200, f"<AssumeRoleResponse>{result}</AssumeRoleResponse>".encode())
