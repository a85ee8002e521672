"""The client for Vertex AI's online prediction, over REST: the SDK turns integers into floats."""

import asyncio
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import google.auth
from google.auth.credentials import AnonymousCredentials
from google.auth.exceptions import DefaultCredentialsError, GoogleAuthError
from google.auth.transport.requests import AuthorizedSession, Request
from requests import RequestException

from shardwork.connectors.endpoints.calls import (
    AccessError,
    Call,
    CallError,
    EndpointReply,
    excerpt,
)
from shardwork.connectors.endpoints.http import HttpClient
from shardwork.connectors.errors import FatalError, StoreError
from shardwork.connectors.stores.gcs_credentials import credentials_error

_SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]
_TOO_LARGE = re.compile(rb"exceeds [\d.]+ ?MB limit")


class _MetadataOutage(FatalError):
    """There are no credentials because the metadata server is failing. A client waits for it."""


def credentials_for(url: str) -> Any:
    """The default Google credentials. A server without TLS is an emulator, which needs none."""
    try:
        return google.auth.default(_SCOPES)[0]
    except DefaultCredentialsError as error:
        if isinstance(outage := credentials_error(error), StoreError):
            raise _MetadataOutage(str(outage)) from error
        if url.startswith("http://"):
            return AnonymousCredentials()
        raise FatalError(f"There are no Google credentials. {error}") from error


def dedicated_host(url: str) -> str | None:
    """The host of the endpoint at `url`, if it is a dedicated endpoint.

    Permission to predict does not include permission to look this up, so any failure gives None.
    """
    with (
        suppress(GoogleAuthError, _MetadataOutage, RequestException),
        suppress(KeyError, TypeError, AttributeError),
        AuthorizedSession(credentials_for(url)) as session,
    ):
        endpoint = session.get(url, timeout=20, allow_redirects=False).json()
        return str(endpoint["dedicatedEndpointDns"].rpartition("://")[2].strip("/")) or None
    return None


class VertexClient:
    """An HTTP client that adds Google tokens, and renews them."""

    def __init__(
        self, url: str, headers: Mapping[str, str], max_bytes: int, secrets: list[str]
    ) -> None:
        self.secrets = secrets
        self._http = HttpClient(url, headers, max_bytes, secrets)
        self._url = url
        self._credentials: Any = None
        self._refreshing = asyncio.Lock()
        self._is_token_refused = False

    async def send(self, call: Call) -> EndpointReply:
        headers: dict[str, str] = {}
        async with self._refreshing:
            if self._is_token_refused or not (self._credentials and self._credentials.valid):
                await self._refresh()
                self._is_token_refused = False
            token = self._credentials.token
            self._credentials.apply(headers)
        reply = await self._http.post(call, headers)
        if reply.status == 401:
            # Another call may have renewed it already.
            if token and token == self._credentials.token:
                self._is_token_refused = True
            raise AccessError("The Google credentials are refused.", self._http.quote(reply))
        if reply.status == 400 and _TOO_LARGE.search(reply.body):
            raise CallError("too_large", self._http.quote(reply))
        if reply.status == 400 and b"dedicated endpoint" in reply.body.lower():
            diagnosis = (
                "This is a dedicated endpoint. Grant aiplatform.endpoints.get, or set "
                "backend.endpoint_url to its own host."
            )
            raise AccessError(diagnosis, self._http.quote(reply))
        return self._http.accept(reply)

    async def close(self) -> None:
        await self._http.close()

    async def _refresh(self) -> None:
        try:
            if not self._credentials:
                self._credentials = await asyncio.to_thread(credentials_for, self._url)
            if not isinstance(self._credentials, AnonymousCredentials):
                await asyncio.to_thread(self._credentials.refresh, partial(Request(), timeout=30))
                self.secrets.append(self._credentials.token)
        except _MetadataOutage as error:
            raise CallError("unavailable", str(error)) from None
        except GoogleAuthError as error:
            message = f"Getting a Google token failed. {excerpt(str(error), self.secrets)}"
            if isinstance(credentials_error(error), StoreError):
                raise CallError("unavailable", message) from None
            raise AccessError("Check the Google credentials.", message) from None
