"""S3 gives the same bytes and errors through obstore as through boto3 alone."""

import gzip
import os
import subprocess
import sys

import boto3
import pytest

from shardwork.connectors.errors import StoreError
from tests.support.harness import tuned

KEYS = ["a b+c.wav", "a%20b%2Bc.wav", "é?#&.wav", "x//y", "/x/y", "x/y", "x/./y", "x/y/", "tab\t"]


@pytest.fixture
def boto_reads(monkeypatch):
    """The keys that boto3 is asked to get."""
    keys, session = [], boto3.Session

    def watched():
        made = session()
        made.events.register("provide-client-params.s3.GetObject", note)
        return made

    def note(params, **_):
        keys.append(params["Key"])

    monkeypatch.setattr(boto3, "Session", watched)
    return keys


def warmed_up(s3):
    s3.put("first", b"first")
    stores = tuned().with_attempts(1)
    for _ in range(30):
        assert stores.read(f"{s3.uri}/first") == b"first"
    return stores


@pytest.mark.parametrize("installed", [True, False])
def test_every_key_gives_its_own_bytes(s3, boto_reads, monkeypatch, installed):
    if not installed:
        monkeypatch.setitem(sys.modules, "obstore.store", None)
    stores = warmed_up(s3)
    assert len(boto_reads) == (8 if installed else 30)
    for key in KEYS:
        s3.put(key, key.encode() + b"!!")
    for key in KEYS:
        assert stores.read(f"{s3.uri}/first", 1, 2) == b"ir"
        assert stores.read(f"{s3.uri}/{key}", 0, 1000) == key.encode() + b"!!"
        assert stores.read(f"{s3.uri}/{key}", 1) == key.encode()[1:] + b"!!"
    assert (KEYS[1] in boto_reads) != installed


def test_an_address_for_s3_alone_is_read_through_obstore(s3, boto_reads, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", os.environ["AWS_ENDPOINT_URL"])
    warmed_up(s3)
    assert len(boto_reads) == 8


def test_what_is_unusual_is_left_to_boto3(s3):
    stores = warmed_up(s3)
    s3.put("empty", b"")
    packed = {"Body": gzip.compress(b"text"), "ContentEncoding": "gzip"}
    boto3.client("s3").put_object(Bucket=s3.uri.removeprefix("s3://"), Key="packed", **packed)
    for key, cause in [("packed", "corrupt"), ("gone", "missing")]:
        with pytest.raises(StoreError) as raised:
            stores.read(f"{s3.uri}/{key}", 0, 100)
        assert raised.value.cause == cause
    assert stores.read(f"{s3.uri}/empty", 0, 100) == stores.read(f"{s3.uri}/first", 5) == b""


def test_an_address_that_the_clients_read_differently_gives_no_other_object(
    s3, moto_server, monkeypatch
):
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", moto_server)
    name = s3.uri.removeprefix("s3://")
    s3.put("key", b"another")
    s3.put(f"{name}/key", b"wanted")
    stores = tuned()
    assert {stores.read(f"{s3.uri}/{name}/key") for _ in range(30)} == {b"wanted"}


def test_a_forked_process_reads_too(s3):
    s3.put("key", b"data")
    program = f"""
import os
from shardwork.connectors.stores.client import Stores
def read():
    stores = Stores()
    assert {{stores.read("{s3.uri}/key") for _ in range(12)}} == {{b"data"}}
read()
if child := os.fork():
    os._exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
read()
os._exit(0)
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=60)
