"""Google Cloud Storage, through its own SDK."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from http.client import HTTPException

import google.cloud.storage as storage
from google.api_core.exceptions import GoogleAPICallError, RequestRangeNotSatisfiable
from google.auth.exceptions import GoogleAuthError, TransportError
from google.cloud.storage.exceptions import DataCorruption
from requests.adapters import HTTPAdapter
from urllib3.exceptions import HTTPError

from shardwork.connectors.errors import FatalError, StoreError
from shardwork.connectors.stores.driver import (
    Entry,
    ListingPage,
    check_content_encoding,
    status_error,
)
from shardwork.connectors.threads import IN_FLIGHT
from shardwork.connectors.uris import split

_NO_RETRY = {"retry": None, "timeout": (10, 30)}


class GcsDriver:
    """The driver for `gs://` URLs."""

    def __init__(self) -> None:
        with _translate_errors():
            if os.environ.get("STORAGE_EMULATOR_HOST"):
                self._client = storage.Client.create_anonymous_client()
            else:
                # Reading and writing objects needs no project.
                self._client = storage.Client(project=None)
        # The default pool holds 10 connections, and each one past it costs a TLS handshake.
        # The session is private to the SDK. Without it, the default pool serves.
        if mount := getattr(getattr(self._client, "_http", None), "mount", None):
            mount("https://", HTTPAdapter(pool_maxsize=IN_FLIGHT + 4))

    def page(self, prefix: str, token: str | None, shallow: bool) -> ListingPage:
        bucket, key = split(prefix)
        with _translate_errors():
            listing = self._client.list_blobs(
                bucket,
                prefix=key,
                page_token=token,
                delimiter="/" if shallow else None,
                **_NO_RETRY,
            )
            entries = [_entry(blob) for blob in next(listing.pages)]
        folders = [f"gs://{bucket}/{folder}" for folder in sorted(listing.prefixes)]
        return ListingPage(entries, listing.next_page_token, folders)

    def stat(self, uri: str) -> Entry | None:
        if not split(uri)[1]:
            return None
        with _translate_errors():
            blob = self._blob(uri)
            blob.reload(**_NO_RETRY)
        return _entry(blob)

    def read(self, uri: str, start: int, length: int | None) -> bytes:
        end = None if length is None else start + length - 1
        with _translate_errors():
            try:
                # Raw, so that an object stored with Content-Encoding: gzip keeps its size.
                blob = self._blob(uri)
                data: bytes = blob.download_as_bytes(
                    start=start, end=end, raw_download=True, checksum=None, **_NO_RETRY
                )
            except RequestRangeNotSatisfiable:
                return b""
        check_content_encoding(uri, blob.content_encoding)
        return data

    def write(self, uri: str, data: bytes) -> None:
        with _translate_errors():
            self._blob(uri).upload_from_string(data, "application/octet-stream", **_NO_RETRY)

    def upload(self, path: str, uri: str) -> None:
        with _translate_errors():
            self._blob(uri).upload_from_filename(path, "application/octet-stream", **_NO_RETRY)

    def promote(self, source: str, target: str) -> None:
        with _translate_errors():
            source_blob, blob = self._blob(source), self._blob(target)
            source_blob.bucket.copy_blob(source_blob, blob.bucket, blob.name, **_NO_RETRY)

    def delete(self, uri: str) -> None:
        with _translate_errors():
            self._blob(uri).delete(**_NO_RETRY)

    def _blob(self, uri: str) -> storage.Blob:
        bucket, key = split(uri)
        return self._client.bucket(bucket).blob(key)


def _entry(blob: storage.Blob) -> Entry:
    uri = f"gs://{blob.bucket.name}/{blob.name}"
    return Entry(uri, blob.size, f"{blob.size}:{blob.generation}")


@contextmanager
def _translate_errors() -> Iterator[None]:
    try:
        yield
    except GoogleAPICallError as error:
        if error.code == 401:
            raise FatalError(f"{error.message}. Renew the Google credentials.") from error
        raise status_error(error.code or 500, error.message) from error
    except (OSError, HTTPError, HTTPException, TransportError, DataCorruption) as error:
        raise StoreError("unavailable", str(error)) from error
    except GoogleAuthError as error:
        raise FatalError(f"{error} Check the Google credentials.") from error
    except (ValueError, IndexError) as error:
        raise StoreError("missing", "not a valid bucket and key") from error
