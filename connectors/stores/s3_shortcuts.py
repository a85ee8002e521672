"""Fast paths around boto3 for the two requests that a corpus makes by the million."""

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
    """Parse the objects of a listing and remove them, since boto3's parser is ten times slower."""
    if response_dict["status_code"] != 200 or b"<Contents>" not in response_dict["body"]:
        return
    try:
        root = ElementTree.fromstring(response_dict["body"])
    except ElementTree.ParseError:
        return
    namespace = root.tag.removesuffix("ListBucketResult")
    contents, key, size, etag = (namespace + name for name in ("Contents", "Key", "Size", "ETag"))
    customized_response_dict["Contents"] = [
        {
            "Key": node.findtext(key),
            "Size": int(node.findtext(size, 0)),
            "ETag": node.findtext(etag),
        }
        for node in root.findall(contents)
    ]
    root[:] = [child for child in root if child.tag != contents]
    response_dict["body"] = ElementTree.tostring(root)


class _BucketRoute(NamedTuple):
    """The base URL and signing region of a bucket's objects."""

    base: str
    region: str


class DirectReader:
    """A reader that reuses the address and signing of a boto3 read, at a quarter of the CPU."""

    def __init__(self, client: Any, credentials: Any) -> None:
        self._http = client._endpoint.http_session
        self._credentials = credentials
        self._routes: dict[str, _BucketRoute] = {}
        self._sent = threading.local()
        client.meta.events.register("before-send.s3.GetObject", self._record_request)

    def learn(self, bucket: str, key: str) -> None:
        """Record the bucket's route, just after boto3 has read this object in this thread."""
        sent = self._sent.request
        path = quote(key, "/~")
        signed = _PLAIN_SIGNATURE.match(sent.headers.get("Authorization", b""))
        if signed and sent.url.endswith(path):
            self._routes[bucket] = _BucketRoute(sent.url.removesuffix(path), signed[1].decode())

    def read(self, bucket: str, key: str, byte_range: str) -> bytes | None:
        """Read a range. None if boto3 must do it, as after any reply but a plain, complete 206."""
        route = self._routes.get(bucket)
        if not route:
            return None
        request = AWSRequest("GET", route.base + quote(key, "/~"), {"Range": byte_range})
        signer = S3SigV4Auth(self._credentials.get_frozen_credentials(), "s3", route.region)
        signer.add_auth(request)
        reply = self._http.send(request.prepare())
        if reply.status_code == 206 and "Content-Encoding" not in reply.headers:
            data: bytes = reply.content
            if str(len(data)) == reply.headers.get("Content-Length"):
                return data
        self._routes.pop(bucket, None)
        return None

    def _record_request(self, request: Any, **_: object) -> None:
        self._sent.request = request
