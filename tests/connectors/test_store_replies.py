"""Stores as they really reply: garbled, unordered, without a length, or only to exact URLs."""

import re
import tracemalloc
from urllib.parse import quote

import fsspec as fsspec_package
import pytest
from fsspec.spec import AbstractFileSystem

from shardwork.connectors.errors import StoreError
from shardwork.connectors.media import fetch
from shardwork.connectors.stores.outage import OutageProbe
from shardwork.connectors.uris import resolve
from tests.support import gates
from tests.support.gates import PAGE, Gate, Reply, s3_error
from tests.support.harness import changed, echo_job, numbered, run, tuned

CALLS = {
    "list": lambda stores, uri: list(stores.list(uri)),
    "stat": lambda stores, uri: stores.stat(uri),
    "read": lambda stores, uri: stores.read(uri),
    "write": lambda stores, uri: stores.write(uri, b"new"),
    "move": lambda stores, uri: stores.move(uri, uri + "-moved"),
    "delete": lambda stores, uri: stores.delete(uri),
}


def cut_short(request):
    whole = request.forward()
    headers = (*whole.headers, ("Content-Length", len(whole.body)))
    return Reply(whole.status, whole.body[: len(whole.body) // 2], headers)


def cut_short_with_no_length(request):
    reply = cut_short(request)
    return reply._replace(headers=(*reply.headers, ("Content-Length", None)))


WRONG_REPLIES = [
    (lambda request: PAGE, CALLS),
    (lambda request: PAGE._replace(body=b"<!DOCTYPE html><p>Back<br>soon"), CALLS),
    (lambda request: PAGE._replace(headers=(*PAGE.headers, ("ETag", '"page"'))), CALLS),
    (lambda request: PAGE._replace(headers=()), ["list", "stat", "write", "move"]),
    (lambda request: Reply(200), ["list", "stat", "write", "move"]),
    (lambda request: gates.as_json({"status": "down"}), ["list", "stat", "write", "move"]),
    (cut_short, ["list", "read"]),
    (cut_short_with_no_length, ["list"]),
]


@pytest.mark.parametrize(
    ("kind", "server", "variable"),
    [("s3", "moto_server", "AWS_ENDPOINT_URL"), ("gcs", "gcs_server", "STORAGE_EMULATOR_HOST")],
)
def test_a_reply_that_is_not_the_stores_is_transient(request, monkeypatch, kind, server, variable):
    store = request.getfixturevalue(kind)
    store.put("a", b"data")
    with Gate(request.getfixturevalue(server)) as gate:
        monkeypatch.setenv(variable, gate.url)
        stores = tuned().with_attempts(1)
        outcomes = {}
        for number, (gate.answer, names) in enumerate(WRONG_REPLIES):
            for name in names:
                try:
                    outcomes[number, name] = CALLS[name](stores, f"{store.uri}/a")
                except StoreError as error:
                    outcomes[number, name] = error.cause
    assert {case: got for case, got in outcomes.items() if got != "unavailable"} == {}


def test_a_listing_that_loses_its_token_is_transient(monkeypatch):
    body = b"<ListBucketResult><IsTruncated>true</IsTruncated></ListBucketResult>"
    with Gate(answer=lambda request: Reply(200, body)) as gate:
        monkeypatch.setenv("AWS_ENDPOINT_URL", gate.url)
        with pytest.raises(StoreError, match="cut short"):
            tuned().with_attempts(1).page("s3://bucket/")


def test_an_object_that_is_a_web_page_is_read(s3):
    s3.put("page", PAGE.body, ContentType="text/html")
    assert tuned().read(f"{s3.uri}/page") == PAGE.body
    assert tuned().stat(f"{s3.uri}/page").size == len(PAGE.body)


def test_a_directory_bucket_works_as_input_and_output(s3, moto_server, monkeypatch):
    """It wants a session, lists only prefixes that end in a slash, and does not sort."""
    suffix = "--use1-az4--x-s3"

    def answer(request):
        if "session" in request.query:
            session = re.search(b"<Credentials>.*</Credentials>", gates.assumed_role("A").body)
            return Reply(200, b"<CreateSessionResult>%s</CreateSessionResult>" % session[0])
        if not (request.query.get("prefix") or "/").endswith("/"):
            return s3_error(400, "InvalidRequest")
        if source := request.headers["x-amz-copy-source"]:
            request.headers.replace_header("x-amz-copy-source", source.replace(suffix, ""))
        path = request.path.replace(suffix, "").replace("list-type=2", "list-type=2&max-keys=3")
        reply = request._replace(path=path).forward()
        objects = re.findall(b"<Contents>.*?</Contents>", reply.body, re.DOTALL)
        body = re.sub(b"<Contents>.*?</Contents>", lambda _: objects.pop(), reply.body, flags=re.S)
        return reply._replace(body=body)

    for name in ("a1", "a2", "a3", "b"):
        s3.put(f"in/{name}.jsonl", numbered(1, name))
    with Gate(moto_server, answer) as gate:
        monkeypatch.setenv("AWS_ENDPOINT_URL", gate.url)
        base = s3.uri + suffix
        job = echo_job(base, input__uri=f"{base}/in/a*", resources__unit_rows=1)
        assert run(job, tuned(segment_splits=1)).rows == 3
        again = run(changed(job, input__uri=f"{base}/in"))
    assert (again.processed, again.complete) == (1, True)
    assert sorted(row["id"] for row in s3.rows("out")) == ["a10", "a20", "a30", "b0"]


def fetched(location, **tuning):
    stores = tuned(**tuning)
    media = fetch(stores, OutageProbe(stores, list), location)
    if isinstance(media, Exception):
        raise media
    with media.open() as file:
        return file.read()


@pytest.mark.parametrize("path", ["/a%40b%3A%28c%29%7e.wav?sig=x%40%3A%28%2F%2b%3D&at=1//2", "/b"])
def test_a_signed_url_is_sent_byte_for_byte(path):
    signed = "/a%40b%3A%28c%29%7e.wav?sig=x%40%3A%28%2F%2b%3D&at=1//2"

    def answer(request):
        if request.path == "/b":
            return Reply(302, headers=(("Location", signed),))
        return Reply(200, b"sound") if request.path == signed else Reply(403)

    with Gate(answer=answer) as site:
        assert fetched(resolve(path[1:], f"{site.url}/m.jsonl"), media_head_bytes=2) == b"sound"


def test_what_no_url_may_hold_is_escaped():
    with Gate(answer=lambda request: Reply(200, request.path.encode())) as site:
        assert fetched(f"{site.url}/é 100%.wav") == quote("/é 100%.wav").encode()


@pytest.mark.parametrize("has_ranges", [False, True])
def test_a_large_reply_with_no_length_is_fetched(has_ranges):
    data = bytes(range(251)) * 1000

    def answer(request):
        no_length = ("Content-Length", None)
        if not (has_ranges and request.headers["Range"]):
            return Reply(200, data, (no_length,))
        start, _, last = request.headers["Range"].removeprefix("bytes=").partition("-")
        part = data[int(start) : int(last or len(data)) + 1]
        span = f"bytes {start}-{int(start) + len(part) - 1}/{len(data)}"
        return Reply(206, part, (no_length, ("Content-Range", span)))

    with Gate(answer=answer) as site:
        assert fetched(f"{site.url}/a.wav", media_head_bytes=999, range_bytes=100_000) == data
        for length in (None, 2 * len(data)):
            assert tuned().read(f"{site.url}/a.wav", 7, length) == data[7:]


@pytest.mark.parametrize("call", ["stat", "read"])
def test_a_web_page_in_place_of_a_data_file_is_transient(call):
    stores = tuned().with_attempts(1)
    with Gate(answer=lambda request: PAGE) as site:
        with pytest.raises(StoreError, match="a web page") as raised:
            CALLS[call](stores, f"{site.url}/a.jsonl")
        assert raised.value.cause == "unavailable"
        assert CALLS[call](stores, f"{site.url}/article")
        site.answer = lambda request: PAGE._replace(body=numbered(1))
        assert CALLS[call](stores, f"{site.url}/a.jsonl")


class Tree(AbstractFileSystem):
    """A store of `folders` folders with 500 files each. `failing` ones fail once."""

    protocol = "tree"
    folders = 0
    failing = ()

    def ls(self, path, detail=True):
        if path == "root":
            return [{"name": f"root/{n}", "type": "directory"} for n in range(self.folders)]
        if path in self.failing:
            self.failing.remove(path)
            raise ConnectionResetError
        return [{"name": f"{path}/{n}", "type": "file", "size": 1} for n in range(500)]


@pytest.fixture
def tree(monkeypatch):
    fsspec_package.register_implementation("tree", Tree, clobber=True)
    return lambda name, value: monkeypatch.setattr(Tree, name, value)


def test_an_fsspec_listing_holds_only_the_folders_that_it_is_in(tree):
    def peak_bytes(folders):
        tree("folders", folders)
        tracemalloc.start()
        try:
            assert sum(1 for _ in tuned().list("tree://root/")) == 500 * folders
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak_bytes(1)
    assert peak_bytes(40) < 2 * peak_bytes(5)


def test_an_fsspec_folder_that_fails_is_listed_again_and_in_order(tree):
    tree("folders", 12)
    tree("failing", ["root/1", "root/7"])
    expected = sorted(f"tree://root/{folder}/{n}" for folder in range(12) for n in range(500))
    assert [entry.uri for entry in tuned().list("tree://root/")] == expected
    assert not Tree.failing
