"""Fast paths around boto3 for the two requests that a corpus makes by the million."""

import logging
import os
import re
import sys
import threading
from collections import Counter
from typing import Any, NamedTuple
from urllib.parse import quote
from xml.etree import ElementTree

from shardwork.connectors.stores.driver import garbled_reply

_PLAIN_SIGNATURE = re.compile(rb"AWS4-HMAC-SHA256 Credential=[^,]*/([\w-]+)/s3/aws4_request")
# A small job never loads the second client.
_READS_BEFORE_PROBE = 8
_MAX_PROBES = 3
# obstore hangs in a process that was forked after it had run, which only this one cannot be.
_SAFE_PROCESS = None if "obstore" in sys.modules else os.getpid()

_log = logging.getLogger(__name__)


def parse_contents(
    response_dict: dict[str, Any], customized_response_dict: dict[str, Any], **_: object
) -> None:
    """Parse the objects of a listing and remove them, since boto3's parser is ten times slower.

    Raises StoreError for a reply that is no listing, which boto3 would take for an empty one.
    """
    if response_dict["status_code"] != 200:
        return
    try:
        root = ElementTree.fromstring(response_dict["body"])
    except ElementTree.ParseError:
        raise garbled_reply() from None
    if not root.tag.endswith("ListBucketResult"):
        raise garbled_reply()
    namespace = root.tag.removesuffix("ListBucketResult")
    contents, key, size, etag = (namespace + name for name in ("Contents", "Key", "Size", "ETag"))
    customized_response_dict["Contents"] = [
        {
            "Key": node.findtext(key),
            "Size": int(node.findtext(size, 0)),
            "ETag": node.findtext(etag, ""),
        }
        for node in root.findall(contents)
    ]
    root[:] = [child for child in root if child.tag != contents]
    response_dict["body"] = ElementTree.tostring(root)


def _is_safe() -> bool:
    return os.getpid() == _SAFE_PROCESS


class _Route(NamedTuple):
    """A client for one bucket, and what it was made with."""

    store: Any
    base: str
    region: str
    credentials: Any


class DirectReader:
    """Reads with obstore, at a third of boto3's CPU and outside the GIL, where that is proven safe.

    boto3 finds the address, the region and the credentials, and makes every read that fails here.
    """

    def __init__(self, client: Any, credentials: Any, *, requester_pays: bool) -> None:
        """Read as `client` does. Without `credentials`, requests are not signed."""
        self._credentials = credentials
        self._requester_pays = requester_pays
        self._routes: dict[str, _Route] = {}
        self._failing: set[str] = set()
        self._reads = Counter[str]()
        self._lock = threading.Lock()
        self._sent = threading.local()
        client.meta.events.register("before-send.s3.GetObject", self._record_request)

    def learn(self, bucket: str, key: str, etag: str | None) -> None:
        """Try the bucket's route, just after boto3 has read this object in this thread."""
        self._failing.discard(bucket)
        with self._lock:
            self._reads[bucket] += 1
            probes, is_between = divmod(self._reads[bucket], _READS_BEFORE_PROBE)
        if bucket in self._routes or is_between or probes > _MAX_PROBES or not _is_safe():
            return
        sent = self._sent.request
        path = "/" + quote(key, "/~")
        signed = _PLAIN_SIGNATURE.match(sent.headers.get("Authorization", b""))
        if not ((signed or not self._credentials) and etag and sent.url.endswith(path)):
            return
        # The region matters only to a signature.
        region = signed[1].decode() if signed else "us-east-1"
        try:
            route = self._connect(bucket, sent.url.removesuffix(path), region)
            if route.store.get(key, options={"range": (0, 1)}).meta["e_tag"] == etag:
                self._routes[bucket] = route
        except Exception as error:
            _log.debug("s3://%s is read through boto3. %r", bucket, type(error))

    def read(self, bucket: str, key: str, start: int, length: int | None) -> bytes | None:
        """Read a range. None if boto3 must do it, as after any error or unusual reply."""
        route = self._routes.get(bucket)
        # obstore would drop a slash at either end.
        if not route or bucket in self._failing or key.strip("/") != key or not _is_safe():
            return None
        if route.credentials != self._current_credentials():
            route = self._routes[bucket] = self._connect(bucket, route.base, route.region)
        wanted = {"offset": start} if length is None else (start, start + length)
        try:
            reply = route.store.get(key, options={"range": wanted})
            return None if "Content-Encoding" in reply.attributes else bytes(reply.bytes())
        except Exception:
            # A store that throttles is not sent each request twice.
            self._failing.add(bucket)
            return None

    def _current_credentials(self) -> Any:
        return self._credentials and self._credentials.get_frozen_credentials()

    def _connect(self, bucket: str, base: str, region: str) -> _Route:
        from obstore.store import S3Store

        frozen = self._current_credentials()
        config: Any = {
            "endpoint": base,
            # obstore prefers this one, which it would take from the environment.
            "aws_endpoint_url_s3": base,
            # That is, `base` names the bucket already, in its host or in its path.
            "virtual_hosted_style_request": True,
            "region": region,
            "request_payer": self._requester_pays,
            "skip_signature": not frozen,
        }
        if frozen:
            config |= {"access_key_id": frozen.access_key, "secret_access_key": frozen.secret_key}
            if frozen.token:
                config["session_token"] = frozen.token
        store = S3Store(
            bucket,
            config=config,
            client_options={"allow_http": True, "connect_timeout": "10s", "timeout": "30s"},
            retry_config={"max_retries": 0},
        )
        return _Route(store, base, region, frozen)

    def _record_request(self, request: Any, **_: object) -> None:
        self._sent.request = request
