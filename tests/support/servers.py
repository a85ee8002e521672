"""Real stores on loopback, filled and read through their own SDKs."""

import http.client
import io
import os
import random
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
import urllib.error
import urllib.request
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import boto3
import pyarrow.parquet as pq
import pytest

_PORTS = range(11000, 20000)
_ports_given = set()


def require(program):
    """The path of a program or a file. Without it a test is skipped, or fails in CI."""
    path = program if isinstance(program, Path) and program.is_file() else shutil.which(program)
    if not path:
        reason = f"{program} is not installed; run .ci/tools"
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
    return Path(path)


def free_port():
    """A free port that no test process has been given before.

    The port 10000 above it is free too, because SeaweedFS opens both.
    """
    process = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
    processes = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1"))
    while True:
        port = random.SystemRandom().choice(_PORTS[process % processes :: processes])
        if port in _ports_given:
            continue
        _ports_given.add(port)
        with suppress(OSError), socket.socket() as low, socket.socket() as high:
            low.bind(("127.0.0.1", port))
            high.bind(("127.0.0.1", port + 10000))
            return port


@contextmanager
def serving(command, port, **options):
    url = f"http://127.0.0.1:{port}"
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    process = subprocess.Popen(command, start_new_session=True, **quiet | options)
    try:
        deadline = time.monotonic() + 90
        while True:
            assert process.poll() is None, f"{command[0]} exited"
            assert time.monotonic() < deadline, f"{command[0]} did not start"
            try:
                urllib.request.urlopen(url, timeout=5).close()
                break
            except urllib.error.HTTPError:
                break
            except OSError:
                time.sleep(0.05)
        yield url
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def script(name):
    return str(Path(sys.executable).with_name(name))


def moto():
    port = free_port()
    return serving([script("moto_server"), "-H", "127.0.0.1", "-p", str(port)], port)


def gcs():
    port = free_port()
    options = ["start", "--host", "127.0.0.1", "--port", str(port), "--in-memory"]
    return serving([script("gcp-storage-emulator"), *options], port)


def seaweedfs(folder):
    port = free_port()
    options = {
        "dir": folder,
        "ip": "127.0.0.1",
        "ip.bind": "127.0.0.1",
        "master.telemetry": "false",
        "master.peers": "none",
        "master.volumeSizeLimitMB": 64,
        "master.port": free_port(),
        "volume.max": 50,
        "volume.port": free_port(),
        "filer.port": free_port(),
        "s3": "true",
        "s3.port": port,
        "s3.port.iceberg": 0,
    }
    # At times it spins, and would starve the test.
    return serving(
        ["nice", "-n15", "weed", "server", *(f"-{k}={v}" for k, v in options.items())], port
    )


class _Place:
    def rows(self, prefix):
        """The rows of an output, read without Shardwork."""
        keys = [key for key in self.keys() if key.startswith(f"{prefix}/part-")]
        return [row for key in keys for row in pq.read_table(io.BytesIO(self.get(key))).to_pylist()]


class Folder(_Place):
    def __init__(self, path, scheme):
        self.path, self.uri = path, f"{scheme}://{path}"

    def put(self, key, data):
        (self.path / key).parent.mkdir(parents=True, exist_ok=True)
        (self.path / key).write_bytes(data)

    def get(self, key):
        return (self.path / key).read_bytes()

    def keys(self):
        return [str(p.relative_to(self.path)) for p in self.path.rglob("*") if p.is_file()]


class S3Bucket(_Place):
    def __init__(self, name):
        self.name, self.uri = name, f"s3://{name}"
        self.client = boto3.Session().client("s3", endpoint_url=os.environ["AWS_ENDPOINT_URL"])
        self.client.create_bucket(Bucket=name)

    def put(self, key, data, **options):
        self.client.put_object(Bucket=self.name, Key=key, Body=data, **options)

    def get(self, key):
        return self.client.get_object(Bucket=self.name, Key=key)["Body"].read()

    def keys(self):
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=self.name)
        return [found["Key"] for page in pages for found in page.get("Contents", [])]

    def remove(self):
        for key in self.keys():
            self.client.delete_object(Bucket=self.name, Key=key)
        self.client.delete_bucket(Bucket=self.name)


class GcsBucket(_Place):
    def __init__(self, name):
        from google.cloud import storage

        self.uri = f"gs://{name}"
        self.bucket = storage.Client(project="testing").create_bucket(name)

    def put(self, key, data):
        self.bucket.blob(key).upload_from_string(data, "application/octet-stream")

    def get(self, key):
        return self.bucket.blob(key).download_as_bytes()

    def keys(self):
        return [blob.name for blob in self.bucket.list_blobs()]

    def remove(self):
        self.bucket.delete(force=True)


class WebServer(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, handler):
        super().__init__(("127.0.0.1", 0), handler)
        self.url = f"http://127.0.0.1:{self.server_port}"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()


class FaultyProxy(WebServer):
    """`fault(method, path)` gives None to pass a request on, "reset", or (status, S3 code)."""

    def __init__(self, upstream):
        super().__init__(_Relay)
        self.upstream = upstream.removeprefix("http://")
        self.fault = lambda method, path: None

    def handle_error(self, request, client_address):
        """A client may be killed in the middle of a request."""


class _Relay(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def relay(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        fault = self.server.fault(self.command, self.path)
        if fault == "reset":
            self.close_connection = True
            return
        if fault:
            status, data = fault[0], f"<Error><Code>{fault[1]}</Code></Error>".encode()
            headers = [("Content-Length", len(data))]
        else:
            connection = http.client.HTTPConnection(self.server.upstream, timeout=30)
            sent = {name: value for name, value in self.headers.items() if name != "Expect"}
            connection.request(self.command, self.path, body, sent)
            reply = connection.getresponse()
            status, headers, data = reply.status, reply.getheaders(), reply.read()
            connection.close()
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data)

    do_GET = do_PUT = do_HEAD = do_POST = do_DELETE = relay

    def log_message(self, *arguments):
        pass
