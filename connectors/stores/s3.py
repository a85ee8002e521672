"""Amazon S3 and stores that speak its protocol, through boto3."""

from collections.abc import Iterator
from contextlib import contextmanager

import boto3
from botocore import exceptions
from botocore.config import Config

from shardwork.connectors.aws import NETWORK_ERRORS, AwsErrorReply, configuration_error
from shardwork.connectors.errors import FatalError, StoreError
from shardwork.connectors.stores.driver import (
    Entry,
    ListingPage,
    check_content_encoding,
    status_error,
)
from shardwork.connectors.stores.s3_shortcuts import DirectReader, parse_contents
from shardwork.connectors.threads import IN_FLIGHT
from shardwork.connectors.uris import split

_BAD_CREDENTIALS = {
    "ExpiredToken",
    "InvalidAccessKeyId",
    "InvalidToken",
    "SignatureDoesNotMatch",
    "TokenRefreshRequired",
}
# S3 sends these transient errors with a status of 400 or 200.
_TRANSIENT_CODES = {"RequestTimeout", "InternalError"}
_TRANSIENT_ERRORS = (*NETWORK_ERRORS, exceptions.FlexibleChecksumError)


class S3Driver:
    """The driver for `s3://` URLs."""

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
            self._direct = DirectReader(self._client, session.get_credentials())
        self._client.meta.events.register("before-parse.s3.ListObjectsV2", parse_contents)

    def page(self, prefix: str, token: str | None, shallow: bool) -> ListingPage:
        bucket, key = split(prefix)
        options = {"ContinuationToken": token} if token else {}
        if shallow:
            options["Delimiter"] = "/"
        with _translate_errors():
            reply = self._client.list_objects_v2(Bucket=bucket, Prefix=key, **options)
        entries = [
            _entry(f"s3://{bucket}/{item['Key']}", item["Size"], item["ETag"])
            for item in reply.get("Contents", [])
        ]
        folders = [f"s3://{bucket}/{item['Prefix']}" for item in reply.get("CommonPrefixes", [])]
        return ListingPage(entries, reply.get("NextContinuationToken"), folders)

    def stat(self, uri: str) -> Entry | None:
        bucket, key = split(uri)
        if not key:
            return None
        with _translate_errors():
            reply = self._client.head_object(Bucket=bucket, Key=key)
        return _entry(uri, reply["ContentLength"], reply["ETag"])

    def read(self, uri: str, start: int, length: int | None) -> bytes:
        bucket, key = split(uri)
        byte_range = f"bytes={start}-" if length is None else f"bytes={start}-{start + length - 1}"
        with _translate_errors():
            direct = self._direct.read(bucket, key, start, length)
            if direct is not None:
                return direct
            try:
                reply = self._client.get_object(Bucket=bucket, Key=key, Range=byte_range)
            except exceptions.ClientError as error:
                if AwsErrorReply.of(error).status == 416:
                    return b""
                raise
            data: bytes = reply["Body"].read()
        check_content_encoding(uri, reply.get("ContentEncoding"))
        self._direct.learn(bucket, key, reply.get("ETag"))
        return data

    def write(self, uri: str, data: bytes) -> None:
        bucket, key = split(uri)
        with _translate_errors():
            self._client.put_object(Bucket=bucket, Key=key, Body=data)

    def upload(self, path: str, uri: str) -> None:
        with _translate_errors(), open(path, "rb") as file:
            self._client.upload_fileobj(file, *split(uri))

    def promote(self, source: str, target: str) -> None:
        from_bucket, from_key = split(source)
        bucket, key = split(target)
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
        code, message, status = AwsErrorReply.of(error)
        detail = f"{code}: {message}"
        if code in _BAD_CREDENTIALS:
            raise FatalError(f"{detail} Renew the AWS credentials.") from error
        if code == "InvalidObjectState":
            raise StoreError("archived", f"{detail}. Restore it, then retry.") from error
        raise status_error(500 if code in _TRANSIENT_CODES else status, detail) from error
    except _TRANSIENT_ERRORS as error:
        raise StoreError("unavailable", str(error)) from error
    except exceptions.ParamValidationError as error:
        raise StoreError("missing", "not a valid bucket and key") from error
    except exceptions.BotoCoreError as error:
        raise configuration_error(error) from error
