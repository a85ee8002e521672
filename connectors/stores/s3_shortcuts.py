"""Spares boto3's general machinery on the two requests that a corpus makes by the million."""

import re
import threading
from typing import Any, NamedTuple
from urllib.parse import quote
from xml.etree import ElementTree

from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest

_PLAIN_SIGNATURE = re.compile(rb"AWS4-HMAC-SHA256 Credential=[^,]*/([\w-]+)/s3/aws4_request")


def parse_contents(
    response_dict: dict[str, Any], customized_response_dict: dict[str, Any], **_: object
) -> None:
    """Takes the objects out of a listing before boto3 parses the rest, ten times as slowly."""
    if response_dict["status_code"] != 200 or b"<Contents>" not in response_dict["body"]:
        return
    try:
        root = ElementTree.fromstring(response_dict["body"])
    except ElementTree.ParseError:
        return
    space = root.tag.removesuffix("ListBucketResult")
    contents, key, size, etag = (space + name for name in ("Contents", "Key", "Size", "ETag"))
    customized_response_dict["Contents"] = [
        {"Key": one.findtext(key), "Size": int(one.findtext(size, 0)), "ETag": one.findtext(etag)}
        for one in root.findall(contents)
    ]
    root[:] = [child for child in root if child.tag != contents]
    response_dict["body"] = ElementTree.tostring(root)


class _Route(NamedTuple):
    base: str
    region: str


class QuickReads:
    """Repeats the address and signing of a read that boto3 has made, at a quarter of the CPU."""

    def __init__(self, client: Any, credentials: Any) -> None:
        self._http, self._credentials = client._endpoint.http_session, credentials
        self._routes: dict[str, _Route] = {}
        self._sent = threading.local()
        client.meta.events.register("before-send.s3.GetObject", self._note)

    def learn(self, bucket: str, key: str) -> None:
        """After boto3 has read this object in this thread."""
        sent, path = self._sent.request, quote(key, "/~")
        signed = _PLAIN_SIGNATURE.match(sent.headers.get("Authorization", b""))
        if signed and sent.url.endswith(path):
            self._routes[bucket] = _Route(sent.url.removesuffix(path), signed[1].decode())

    def read(self, bucket: str, key: str, span: str) -> bytes | None:
        """None where boto3 has to make the request, as after any answer but the plainest."""
        if not (route := self._routes.get(bucket)):
            return None
        request = AWSRequest("GET", route.base + quote(key, "/~"), {"Range": span})
        signer = S3SigV4Auth(self._credentials.get_frozen_credentials(), "s3", route.region)
        signer.add_auth(request)
        reply = self._http.send(request.prepare())
        if reply.status_code == 206 and "Content-Encoding" not in reply.headers:
            data: bytes = reply.content
            if str(len(data)) == reply.headers.get("Content-Length"):
                return data
        self._routes.pop(bucket, None)
        return None

    def _note(self, request: Any, **_: object) -> None:
        self._sent.request = request
