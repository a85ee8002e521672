"""Google Cloud Storage, through its own SDK."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.client import HTTPException

import google.auth
import google.cloud.storage as storage
from google.api_core.exceptions import (
    GoogleAPICallError,
    PreconditionFailed,
    RequestRangeNotSatisfiable,
)
from google.auth.exceptions import GoogleAuthError
from google.cloud.storage.exceptions import DataCorruption
from requests.adapters import HTTPAdapter
from requests.exceptions import JSONDecodeError
from urllib3.exceptions import HTTPError

from shardwork.connectors.errors import FatalError, StoreError
from shardwork.connectors.stores.access import DEFAULT_ACCESS, Access
from shardwork.connectors.stores.driver import (
    Entry,
    ListingPage,
    check_content_encoding,
    garbled_reply,
    is_unexpected_page,
    status_error,
)
from shardwork.connectors.stores.gcs_credentials import credentials_error
from shardwork.connectors.threads import IN_FLIGHT
from shardwork.connectors.uris import split

_NO_RETRY = {"retry": None, "timeout": (10, 30)}
_INVALID_NAME = "not a valid bucket and key"


class GcsDriver:
    """The driver for `gs://` URLs."""

    def __init__(self, access: Access = DEFAULT_ACCESS) -> None:
        self._access = access
        try:
            if access.anonymous or os.environ.get("STORAGE_EMULATOR_HOST"):
                self._client = storage.Client.create_anonymous_client()
            else:
                # Reading and writing objects needs no project.
                self._client = storage.Client(project=None)
            payer = access.requester_pays
            self._paying_project = _default_project() if payer is True else payer or None
        except GoogleAuthError as error:
            raise credentials_error(error) from error
        except ValueError as error:
            raise FatalError(f"{error} Check the Google credentials.") from error
        # The default pool holds 10 connections, and each one past it costs a TLS handshake.
        # The session is private to the SDK. Without it, the default pool serves.
        if mount := getattr(getattr(self._client, "_http", None), "mount", None):
            mount("https://", HTTPAdapter(pool_maxsize=IN_FLIGHT + 4))

    def page(self, prefix: str, token: str | None, shallow: bool) -> ListingPage:
        bucket, key = split(prefix)
        with self._translate_errors():
            listing = self._client.list_blobs(
                self._bucket(bucket),
                prefix=key,
                page_token=token,
                delimiter="/" if shallow else None,
                **_NO_RETRY,
            )
            page = next(listing.pages)
            if page.raw_page["kind"] != "storage#objects":
                raise garbled_reply()
            entries = [_entry(blob) for blob in page]
        folders = [f"gs://{bucket}/{folder}" for folder in sorted(listing.prefixes)]
        return ListingPage(entries, listing.next_page_token, folders)

    def stat(self, uri: str) -> Entry | None:
        if not split(uri)[1]:
            return None
        with self._translate_errors():
            blob = self._blob(uri)
            blob.reload(**_NO_RETRY)
            return _entry(blob)

    def read(self, uri: str, start: int, length: int | None) -> bytes:
        end = None if length is None else start + length - 1
        with self._translate_errors():
            try:
                # Raw, so that an object stored with Content-Encoding: gzip keeps its size.
                blob = self._blob(uri)
                data: bytes = blob.download_as_bytes(
                    start=start, end=end, raw_download=True, checksum=None, **_NO_RETRY
                )
            except RequestRangeNotSatisfiable:
                return b""
        if not blob.generation and is_unexpected_page(uri, blob.content_type):
            raise garbled_reply("a web page")
        check_content_encoding(uri, blob.content_encoding)
        return data

    def write(self, uri: str, data: bytes) -> None:
        with self._translate_errors():
            blob = self._blob(uri)
            blob.upload_from_string(data, "application/octet-stream", **_NO_RETRY)
            _check_described(blob)

    def upload(self, path: str, uri: str) -> None:
        with self._translate_errors():
            blob = self._blob(uri)
            blob.upload_from_filename(path, "application/octet-stream", **_NO_RETRY)
            _check_described(blob)

    def promote(self, source: str, target: str) -> None:
        with self._translate_errors():
            source_blob, blob = self._blob(source), self._blob(target)
            copy = source_blob.bucket.copy_blob(source_blob, blob.bucket, blob.name, **_NO_RETRY)
            _check_described(copy)

    def delete(self, uri: str, version: str | None = None) -> None:
        generation = int(version.partition(":")[2]) if version else None
        with self._translate_errors(), suppress(PreconditionFailed):
            self._blob(uri).delete(if_generation_match=generation, **_NO_RETRY)

    def _blob(self, uri: str) -> storage.Blob:
        bucket, key = split(uri)
        if not key:
            raise StoreError("missing", _INVALID_NAME)
        return self._bucket(bucket).blob(key)

    def _bucket(self, name: str) -> storage.Bucket:
        try:
            return self._client.bucket(name, user_project=self._paying_project)
        except (ValueError, IndexError) as error:
            raise StoreError("missing", _INVALID_NAME) from error

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except GoogleAPICallError as error:
            raise self._reply_error(error.code or 500, error.message.rstrip(".")) from error
        except GoogleAuthError as error:
            raise credentials_error(error) from error
        except UnicodeEncodeError as error:
            raise StoreError("missing", _INVALID_NAME) from error
        except JSONDecodeError as error:
            raise garbled_reply() from error
        except (OSError, HTTPError, HTTPException, DataCorruption) as error:
            raise StoreError("unavailable", str(error)) from error
        # The SDK uses a reply without checking its shape.
        except (ValueError, LookupError, AttributeError, TypeError) as error:
            raise garbled_reply() from error

    def _reply_error(self, status: int, detail: str) -> Exception:
        if status in (401, 403) and self._access.anonymous:
            detail += ". The job's `storage` makes this request `anonymous`."
        elif status == 401:
            return FatalError(f"{detail}. Renew the Google credentials.")
        elif "requester pays" in detail.lower():
            detail += ". Set `requester_pays` for its prefix in the job's `storage`."
        return status_error(status, detail)


def _check_described(blob: storage.Blob) -> None:
    """Raise StoreError unless the store's reply has described the object."""
    if blob.size is None or blob.generation is None:
        raise garbled_reply()


def _entry(blob: storage.Blob) -> Entry:
    _check_described(blob)
    uri = f"gs://{blob.bucket.name}/{blob.name}"
    return Entry(uri, blob.size, f"{blob.size}:{blob.generation}")


def _default_project() -> str:
    """The project that pays for requests, where the job names none."""
    project = os.environ.get("GOOGLE_CLOUD_PROJECT")
    if not project:
        credentials, project = google.auth.default()
        project = credentials.quota_project_id or project
    if not project:
        raise FatalError(
            "The Google credentials name no project to bill. In the job's `storage`, set "
            "`requester_pays` to a project's id."
        )
    return str(project)
