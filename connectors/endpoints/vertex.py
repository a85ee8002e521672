"""Vertex AI's online prediction, over plain REST: its SDK would turn integers into floats."""

import asyncio
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import google.auth
from google.auth.credentials import AnonymousCredentials
from google.auth.exceptions import DefaultCredentialsError, GoogleAuthError, TransportError
from google.auth.transport.requests import AuthorizedSession, Request
from requests import RequestException

from shardwork.connectors.endpoints.calls import Call, CallError, Renewal, excerpt
from shardwork.connectors.endpoints.http import HttpClient
from shardwork.connectors.errors import FatalError

_SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]
_TOO_LARGE = re.compile(rb"exceeds [\d.]+ ?MB limit")


def credentials_for(url: str) -> Any:
    """A server without TLS is a local stand-in, which may be called with no credentials."""
    try:
        return google.auth.default(_SCOPES)[0]
    except DefaultCredentialsError as error:
        if url.startswith("http://"):
            return AnonymousCredentials()
        raise FatalError(f"There are no Google credentials. {error}") from error


def dedicated_host(url: str) -> str | None:
    """Where the endpoint at `url` is served, if not on the shared host.

    The right to predict does not include the right to ask this, so a failure means only "no".
    """
    with (
        suppress(GoogleAuthError, RequestException, KeyError, TypeError, AttributeError),
        AuthorizedSession(credentials_for(url)) as session,
    ):
        about = session.get(url, timeout=20, allow_redirects=False).json()
        return str(about["dedicatedEndpointDns"].rpartition("://")[2].strip("/")) or None
    return None


class VertexClient:
    def __init__(
        self, url: str, headers: Mapping[str, str], max_bytes: int, secrets: list[str]
    ) -> None:
        self.secrets = secrets
        self._http = HttpClient(url, headers, max_bytes, secrets)
        self._credentials = credentials_for(url)
        self._renewal = Renewal()
        self._refreshing = asyncio.Lock()
        self._refreshed = 0

    async def send(self, call: Call) -> bytes:
        headers: dict[str, str] = {}
        async with self._refreshing:
            generation = self._renewal.generation
            if not self._credentials.valid or generation != self._refreshed:
                await self._refresh()
                self._refreshed = generation
            self._credentials.apply(headers)
        reply = await self._http.post(call, headers)
        if reply.status == 401:
            message = f"The Google credentials are refused. {self._http.quote(reply)}"
            self._renewal.is_due(generation, message)
            raise CallError("throttled", message)
        self._renewal.accepted(generation)
        if reply.status == 400 and _TOO_LARGE.search(reply.body):
            raise CallError("too_large", self._http.quote(reply))
        if reply.status == 400 and b"dedicated endpoint" in reply.body.lower():
            raise FatalError(
                "This is a dedicated endpoint. Grant aiplatform.endpoints.get, or set "
                f"backend.endpoint_url to its own host. {self._http.quote(reply)}"
            )
        return self._http.accept(reply)

    async def close(self) -> None:
        await self._http.close()

    async def _refresh(self) -> None:
        try:
            await asyncio.to_thread(self._credentials.refresh, partial(Request(), timeout=30))
        except GoogleAuthError as error:
            message = f"No Google token can be had. {excerpt(str(error), self.secrets)}"
            if isinstance(error, TransportError) or error.retryable:
                raise CallError("throttled", message) from None
            raise FatalError(message) from None
        self.secrets.append(self._credentials.token)
