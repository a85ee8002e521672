"""Amazon S3 and stores that speak its protocol, through boto3."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from http import HTTPStatus
from typing import Any

import boto3
from botocore import UNSIGNED, exceptions
from botocore.config import Config
from botocore.parsers import ResponseParserError

from shardwork.connectors.aws import NETWORK_ERRORS, AwsErrorReply, configuration_error
from shardwork.connectors.errors import FatalError, StoreError
from shardwork.connectors.stores import s3_credentials
from shardwork.connectors.stores.access import DEFAULT_ACCESS, Access
from shardwork.connectors.stores.driver import (
    Entry,
    ListingPage,
    StaleDriver,
    check_content_encoding,
    garbled_reply,
    is_unexpected_page,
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
_TRANSIENT_CODES = {"RequestTimeout", "InternalError", "KMS.ThrottlingException"}
_TRANSIENT_ERRORS = (*NETWORK_ERRORS, exceptions.FlexibleChecksumError)
# S3 Express One Zone's directory buckets, and their access points.
_DIRECTORY_BUCKETS = ("--x-s3", "--xa-s3")


class S3Driver:
    """The driver for `s3://` URLs."""

    def __init__(self, access: Access = DEFAULT_ACCESS) -> None:
        self._access = access
        self._on_every_request = {"RequestPayer": "requester"} if access.requester_pays else {}
        self._on_writes = dict(self._on_every_request)
        if access.kms_key:
            self._on_writes |= {"ServerSideEncryption": "aws:kms", "SSEKMSKeyId": access.kms_key}
        config = Config(
            retries={"total_max_attempts": 1},
            connect_timeout=10,
            read_timeout=30,
            max_pool_connections=IN_FLIGHT + 4,
        )
        self._own_credentials = signing = None
        with self._translate_errors():
            session = boto3.Session()
            if access.anonymous:
                config = config.merge(Config(signature_version=UNSIGNED))
            else:
                self._own_credentials = s3_credentials.own_credentials(session)
                if access.role_arn:
                    session = s3_credentials.with_role(session, access.role_arn, config)
                signing = session.get_credentials()
            self._client = session.client("s3", config=config)
        self._direct = DirectReader(
            self._client, signing, requester_pays=bool(access.requester_pays)
        )
        self._client.meta.events.register("after-call.s3", _refuse_web_page)
        self._client.meta.events.register("before-parse.s3.ListObjectsV2", parse_contents)

    def page(self, prefix: str, token: str | None, shallow: bool) -> ListingPage:
        bucket, key = split(prefix)
        options = {"Bucket": bucket, "Prefix": key, **self._on_every_request}
        # A directory bucket lists only whole folders, and in no order.
        is_directory = bucket.endswith(_DIRECTORY_BUCKETS)
        if is_directory:
            options["Prefix"] = key[: key.rfind("/") + 1]
        if token:
            options["ContinuationToken"] = token
        if shallow:
            options["Delimiter"] = "/"
        with self._translate_errors():
            reply = self._client.list_objects_v2(**options)
        next_token = reply.get("NextContinuationToken")
        if reply.get("IsTruncated") and not next_token:
            raise garbled_reply()
        entries = [
            _entry(f"s3://{bucket}/{item['Key']}", item["Size"], item["ETag"])
            for item in reply.get("Contents", [])
        ]
        folders = [f"s3://{bucket}/{item['Prefix']}" for item in reply.get("CommonPrefixes", [])]
        if is_directory:
            entries = [entry for entry in entries if entry.uri.startswith(prefix)]
            folders = [folder for folder in folders if folder.startswith(prefix)]
        return ListingPage(entries, next_token, folders, is_ordered=not is_directory)

    def stat(self, uri: str) -> Entry | None:
        bucket, key = split(uri)
        if not key:
            return None
        with self._translate_errors():
            reply = self._client.head_object(Bucket=bucket, Key=key, **self._on_every_request)
            return _entry(uri, reply["ContentLength"], reply["ETag"])

    def read(self, uri: str, start: int, length: int | None) -> bytes:
        bucket, key = split(uri)
        byte_range = f"bytes={start}-" if length is None else f"bytes={start}-{start + length - 1}"
        with self._translate_errors():
            direct = self._direct.read(bucket, key, start, length)
            if direct is not None:
                return direct
            try:
                reply = self._client.get_object(
                    Bucket=bucket, Key=key, Range=byte_range, **self._on_every_request
                )
            except exceptions.ClientError as error:
                if AwsErrorReply.of(error).status == 416:
                    return b""
                raise
            data: bytes = reply["Body"].read()
        if not (data or "ETag" in reply):
            raise garbled_reply()
        check_content_encoding(uri, reply.get("ContentEncoding"))
        self._direct.learn(bucket, key, reply.get("ETag"))
        return data

    def write(self, uri: str, data: bytes) -> None:
        bucket, key = split(uri)
        with self._translate_errors():
            reply = self._client.put_object(Bucket=bucket, Key=key, Body=data, **self._on_writes)
        if "ETag" not in reply:
            raise garbled_reply()

    def upload(self, path: str, uri: str) -> None:
        with self._translate_errors(), open(path, "rb") as file:
            self._client.upload_fileobj(file, *split(uri), ExtraArgs=dict(self._on_writes))

    def promote(self, source: str, target: str) -> None:
        from_bucket, from_key = split(source)
        bucket, key = split(target)
        with self._translate_errors():
            origin = {"Bucket": from_bucket, "Key": from_key}
            reply = self._client.copy_object(
                Bucket=bucket, Key=key, CopySource=origin, **self._on_writes
            )
        # S3 sends the status before it has copied, and the source is deleted next.
        if "ETag" not in reply.get("CopyObjectResult", {}):
            raise garbled_reply()

    def delete(self, uri: str, version: str | None = None) -> None:
        bucket, key = split(uri)
        delete = partial(
            self._client.delete_object, Bucket=bucket, Key=key, **self._on_every_request
        )
        with self._translate_errors():
            try:
                delete(**{"IfMatch": f'"{version.partition(":")[2]}"'} if version else {})
            except exceptions.ClientError as error:
                status = AwsErrorReply.of(error).status
                if version and status == HTTPStatus.NOT_IMPLEMENTED:
                    # Some stores that speak S3's protocol have no conditional delete.
                    delete()
                elif status != HTTPStatus.PRECONDITION_FAILED:
                    raise

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except exceptions.ClientError as error:
            raise self._reply_error(error) from error
        except _TRANSIENT_ERRORS as error:
            raise StoreError("unavailable", str(error)) from error
        except (ResponseParserError, KeyError) as error:
            raise garbled_reply() from error
        except exceptions.ParamValidationError as error:
            raise StoreError("missing", "not a valid bucket and key") from error
        except exceptions.BotoCoreError as error:
            if s3_credentials.is_server_failing(error):
                raise StoreError("unavailable", str(error)) from error
            raise configuration_error(error) from error

    def _reply_error(self, error: exceptions.ClientError) -> Exception:
        code, message, status = reply = AwsErrorReply.of(error)
        detail = f"{code}: {message}"
        is_for_token = error.operation_name in s3_credentials.TOKEN_OPERATIONS
        if is_for_token and code != "ExpiredToken":
            return s3_credentials.token_error(reply, self._access.role_arn)
        if status in (400, 403) and s3_credentials.have_lapsed(self._own_credentials, code):
            return StaleDriver("unavailable", f"The credentials were not renewed. {detail}")
        if code in _BAD_CREDENTIALS:
            return FatalError(f"{detail} Renew the AWS credentials.")
        if code == "InvalidObjectState":
            return StoreError("archived", f"{detail}. Restore it, then retry.")
        if code.startswith("KMS.") and code not in _TRANSIENT_CODES and self._access.kms_key:
            detail = f"{detail.rstrip('. :')}. Check `kms_key` in the job's `storage`."
        elif status == 403:
            detail = f"{detail.rstrip('. :')}. {_advice_on_denial(self._access)}"
        return status_error(500 if code in _TRANSIENT_CODES else status, detail)


def _entry(uri: str, size: int, etag: str) -> Entry:
    return Entry(uri, size, f"{size}:" + etag.strip('"'))


def _refuse_web_page(http_response: Any, **_: object) -> None:
    """Raise StoreError if something else has answered for the store, with a page and a 200."""
    headers = http_response.headers
    name = http_response.url.partition("?")[0]
    is_page = is_unexpected_page(name, headers.get("content-type"))
    is_from_store = any(header.lower().startswith("x-amz") for header in headers)
    if http_response.status_code == 200 and is_page and not is_from_store:
        raise garbled_reply("a web page")


def _advice_on_denial(access: Access) -> str:
    """S3 denies alike a request that lacks a permission and one that does not offer to pay."""
    if access.anonymous:
        return "The job's `storage` makes this request `anonymous`."
    return "If the bucket needs `requester_pays`, `role_arn` or `kms_key`, set it in `storage`."
