"""Amazon S3 and stores that speak its protocol, through boto3."""

from collections.abc import Iterator
from contextlib import contextmanager

import boto3
from botocore import exceptions
from botocore.config import Config
from urllib3.exceptions import HTTPError

from shardwork.connectors.errors import FatalError, StoreError
from shardwork.connectors.stores.driver import Entry, Page, refuse_content_encoding, status_error
from shardwork.connectors.stores.s3_shortcuts import QuickReads, parse_contents
from shardwork.connectors.threads import IN_FLIGHT
from shardwork.connectors.uris import split

_BAD_CREDENTIALS = {
    "ExpiredToken",
    "InvalidAccessKeyId",
    "InvalidToken",
    "SignatureDoesNotMatch",
    "TokenRefreshRequired",
}
_TRANSIENT_ERRORS = (
    exceptions.ConnectionError,
    exceptions.HTTPClientError,
    exceptions.IncompleteReadError,
    exceptions.FlexibleChecksumError,
    HTTPError,
)


class S3Driver:
    def __init__(self) -> None:
        config = Config(
            retries={"total_max_attempts": 1},
            connect_timeout=10,
            read_timeout=30,
            max_pool_connections=IN_FLIGHT + 4,
        )
        with _translate_errors():
            session = boto3.Session()
            self._client = session.client("s3", config=config)
            self._quick = QuickReads(self._client, session.get_credentials())
        self._client.meta.events.register("before-parse.s3.ListObjectsV2", parse_contents)

    def page(self, prefix: str, token: str | None, shallow: bool) -> Page:
        bucket, key = split(prefix)
        options = {"ContinuationToken": token} if token else {}
        options |= {"Delimiter": "/"} if shallow else {}
        with _translate_errors():
            reply = self._client.list_objects_v2(Bucket=bucket, Prefix=key, **options)
        entries = [
            _entry(f"s3://{bucket}/{found['Key']}", found["Size"], found["ETag"])
            for found in reply.get("Contents", [])
        ]
        folders = [f"s3://{bucket}/{found['Prefix']}" for found in reply.get("CommonPrefixes", [])]
        return Page(entries, reply.get("NextContinuationToken"), folders)

    def stat(self, uri: str) -> Entry | None:
        bucket, key = split(uri)
        if not key:
            return None
        with _translate_errors():
            reply = self._client.head_object(Bucket=bucket, Key=key)
        return _entry(uri, reply["ContentLength"], reply["ETag"])

    def read(self, uri: str, start: int, length: int | None) -> bytes:
        bucket, key = split(uri)
        span = f"bytes={start}-{'' if length is None else start + length - 1}"
        with _translate_errors():
            if (quick := self._quick.read(bucket, key, span)) is not None:
                return quick
            try:
                reply = self._client.get_object(Bucket=bucket, Key=key, Range=span)
            except exceptions.ClientError as error:
                if error.response["ResponseMetadata"]["HTTPStatusCode"] == 416:
                    return b""
                raise
            data: bytes = reply["Body"].read()
        refuse_content_encoding(uri, reply.get("ContentEncoding"))
        self._quick.learn(bucket, key)
        return data

    def write(self, uri: str, data: bytes) -> None:
        bucket, key = split(uri)
        with _translate_errors():
            self._client.put_object(Bucket=bucket, Key=key, Body=data)

    def upload(self, path: str, uri: str) -> None:
        with _translate_errors(), open(path, "rb") as file:
            self._client.upload_fileobj(file, *split(uri))

    def promote(self, source: str, target: str) -> None:
        (from_bucket, from_key), (bucket, key) = split(source), split(target)
        with _translate_errors():
            origin = {"Bucket": from_bucket, "Key": from_key}
            self._client.copy_object(Bucket=bucket, Key=key, CopySource=origin)

    def delete(self, uri: str) -> None:
        bucket, key = split(uri)
        with _translate_errors():
            self._client.delete_object(Bucket=bucket, Key=key)


def _entry(uri: str, size: int, etag: str) -> Entry:
    return Entry(uri, size, f"{size}:" + etag.strip('"'))


@contextmanager
def _translate_errors() -> Iterator[None]:
    try:
        yield
    except exceptions.ClientError as error:
        code = error.response["Error"].get("Code", "")
        status = error.response["ResponseMetadata"]["HTTPStatusCode"]
        detail = f"{code}: {error.response['Error'].get('Message', '')}"
        if code in _BAD_CREDENTIALS:
            raise FatalError(f"{detail} Renew the AWS credentials.") from error
        if code == "InvalidObjectState":
            raise StoreError("archived", f"{detail}. Restore it, then retry.") from error
        # S3 gives these two a status of 400 or 200, though both may pass.
        may_pass = code in ("RequestTimeout", "InternalError")
        raise status_error(500 if may_pass else status, detail) from error
    except _TRANSIENT_ERRORS as error:
        raise StoreError("unavailable", str(error)) from error
    except exceptions.ParamValidationError as error:
        raise StoreError("missing", "not a valid bucket and key") from error
    except exceptions.BotoCoreError as error:
        raise FatalError(f"{error}. Check the AWS credentials and settings.") from error
