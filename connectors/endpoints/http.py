"""Any HTTP endpoint, OpenAI-style ones among them."""

import re
import socket
import urllib.request
from base64 import b64encode
from collections.abc import Mapping
from typing import NamedTuple

import aiohttp
from yarl import URL

from shardwork.connectors.endpoints.calls import (
    Call,
    CallError,
    excerpt,
    kind_of_status,
    too_long,
    wait_asked,
)
from shardwork.connectors.errors import FatalError, describe
from shardwork.connectors.uris import redact

# These come as a 429 too, but no wait mends them.
_NO_QUOTA_LEFT = re.compile(
    rb'"(code|type)"\s*:\s*"(insufficient_quota|credit_balance_exhausted|billing_not_active'
    rb'|(project|organization)_(spend|usage)_limit_exceeded)"'
)


class Reply(NamedTuple):
    status: int
    headers: Mapping[str, str]
    body: bytes
    url: URL


class HttpClient:
    """Made and used on one event loop."""

    def __init__(
        self, url: str, headers: Mapping[str, str], max_bytes: int, secrets: list[str]
    ) -> None:
        self.secrets = secrets
        self._url, self._headers, self._max_bytes = URL(url), headers, max_bytes
        self._reached = False
        if self._url.password:
            secrets.append(b64encode(f"{self._url.user}:{self._url.password}".encode()).decode())
        # aiohttp's `trust_env` would look this up again for every request.
        direct = urllib.request.proxy_bypass(self._url.host or "")
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(sock_connect=10),
            proxy=None if direct else urllib.request.getproxies().get(self._url.scheme),
        )

    async def send(self, call: Call) -> bytes:
        return self.accept(await self.post(call, {}))

    async def close(self) -> None:
        await self._session.close()

    async def post(self, call: Call, more_headers: Mapping[str, str]) -> Reply:
        headers = {**self._headers, "content-type": call.content_type, **more_headers}
        url = self._url
        try:
            async with self._session.post(
                url, data=call.body, headers=headers, allow_redirects=False
            ) as response:
                self._reached, body = True, bytearray()
                while len(body) <= self._max_bytes and (chunk := await response.content.readany()):
                    body += chunk
                return Reply(response.status, response.headers, bytes(body), url)
        except (aiohttp.ClientError, OSError) as error:
            message = excerpt(describe(error), self.secrets)
            unknown = getattr(error, "errno", None) == socket.EAI_NONAME
            if not self._reached and (unknown or isinstance(error, aiohttp.ClientSSLError)):
                raise FatalError(f"{self._name} cannot be reached. {message}") from None
            raise CallError("unavailable", message) from None

    def accept(self, reply: Reply) -> bytes:
        """The body of a success. Anything else is raised as what it means."""
        status = reply.status
        if 200 <= status < 300:
            if len(reply.body) > self._max_bytes:
                raise too_long(self._max_bytes)
            return reply.body
        if 300 <= status < 400 and "location" in reply.headers:
            raise self._redirected(reply)
        message = self.quote(reply)
        if _NO_QUOTA_LEFT.search(reply.body):
            raise FatalError(f"The account has no quota left. {message}")
        if not (kind := kind_of_status(status)):
            check = "the credentials and their rights" if status in (401, 403) else "its address"
            fatal = f"{self._name} takes no request: check {check}. {message}"
            if status != 403 or not reply.body.lstrip().startswith(b"<"):
                raise FatalError(fatal)
            # A web firewall answers so, with a page, to one body that it dislikes.
            fault = CallError("rejected", message)
            fault.fatal = fatal
            raise fault
        wait = wait_asked(reply.headers) if status in (429, 503) else 0
        raise CallError(kind, message, wait, crowded=status in (429, 503))

    def quote(self, reply: Reply) -> str:
        return f"HTTP {reply.status}: {excerpt(reply.body, self.secrets)}"

    @property
    def _name(self) -> str:
        return redact(str(self._url))

    def _redirected(self, reply: Reply) -> Exception:
        """Later calls go to the new address, so that each is one request under the quota."""
        status, location = reply.status, reply.headers["location"]
        try:
            target = reply.url.join(URL(location))
            follow = status in (307, 308) and target.origin() == self._url.origin()
        except ValueError:
            follow = False
        message = f"HTTP {status}: {self._name} redirects to {excerpt(location, self.secrets)}"
        if not follow:
            return FatalError(f"{message}. Nothing was sent there. If it is right, use that URL.")
        self._url = target.with_user(self._url.user).with_password(self._url.password)
        return CallError("throttled", message)
