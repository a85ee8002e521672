"""The client for any HTTP endpoint, OpenAI-style ones among them."""

import json
import re
import socket
import urllib.request
from base64 import b64encode
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

import aiohttp
from yarl import URL

from shardwork.connectors.endpoints.calls import (
    AccessError,
    Call,
    CallError,
    EndpointReply,
    ErrorPage,
    NoCredit,
    excerpt,
    kind_of_status,
    parse_retry_after,
    proxy_refusal,
    reply_too_long,
    says_too_long,
)
from shardwork.connectors.endpoints.quota_headers import QuotaHeaders
from shardwork.connectors.errors import FatalError, describe
from shardwork.connectors.uris import redact

# These also come as a 429, but they are not transient.
_NO_QUOTA_LEFT = re.compile(
    rb'"(code|type)"\s*:\s*"(insufficient_quota|credit_balance_exhausted|billing_not_active'
    rb'|(project|organization)_(spend|usage)_limit_exceeded)"'
)
_NOT_SENT = (
    aiohttp.ClientConnectorError,
    aiohttp.ClientHttpProxyError,
    aiohttp.ConnectionTimeoutError,
)


class HttpReply(NamedTuple):
    """The reply to one HTTP request, with the URL that it was sent to."""

    status: int
    headers: Mapping[str, str]
    body: bytes
    url: URL


class HttpClient:
    """A client that POSTs calls to one URL. Create and use it on one event loop."""

    def __init__(
        self, url: str, headers: Mapping[str, str], max_bytes: int, secrets: list[str]
    ) -> None:
        self.secrets = secrets
        self._url = URL(url)
        self._headers = headers
        self._max_bytes = max_bytes
        self._has_connected = False
        # aiohttp's `trust_env` would look this up again for every request.
        self._proxy = _proxy_for(self._url)
        for each in (self._url, self._proxy):
            if each and each.password:
                basic = b64encode(f"{each.user}:{each.password}".encode()).decode()
                secrets += [each.password, basic]
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(sock_connect=10),
        )

    async def send(self, call: Call) -> EndpointReply:
        return self.accept(await self.post(call, {}))

    async def close(self) -> None:
        await self._session.close()

    async def post(self, call: Call, extra_headers: Mapping[str, str]) -> HttpReply:
        """Send a call, and return the reply whatever its status."""
        headers = {**self._headers, "content-type": call.content_type, **extra_headers}
        url = self._url
        try:
            async with self._session.post(
                url, data=call.body, headers=headers, allow_redirects=False, proxy=self._proxy
            ) as response:
                self._has_connected = True
                body = bytearray()
                while len(body) <= self._max_bytes:
                    chunk = await response.content.readany()
                    if not chunk:
                        break
                    body += chunk
                return HttpReply(response.status, response.headers, bytes(body), url)
        except (aiohttp.ClientError, OSError) as error:
            message = excerpt(describe(error), self.secrets)
            if isinstance(error, aiohttp.ClientHttpProxyError) and not kind_of_status(error.status):
                raise proxy_refusal(message) from None
            unknown_host = getattr(error, "errno", None) == socket.EAI_NONAME
            if not self._has_connected and (
                unknown_host or isinstance(error, aiohttp.ClientSSLError)
            ):
                raise AccessError(f"{self._name} cannot be reached.", message) from None
            failure = CallError("unavailable", message)
            raise (failure if isinstance(error, _NOT_SENT) else failure.after_sending()) from None

    def accept(self, reply: HttpReply) -> EndpointReply:
        """Return a successful reply, or raise the error that the reply means."""
        status = reply.status
        if 200 <= status < 300:
            if len(reply.body) > self._max_bytes:
                raise reply_too_long(self._max_bytes)
            if _is_cut_short(reply):
                message = f"The reply was cut short. {self.quote(reply)}"
                raise CallError("unavailable", message).after_sending()
            return EndpointReply(reply.body, QuotaHeaders.of(reply.headers))
        if 300 <= status < 400 and "location" in reply.headers:
            raise self._redirect_error(reply)
        message = self.quote(reply)
        if _NO_QUOTA_LEFT.search(reply.body):
            raise NoCredit(message)
        if status == 407:
            raise proxy_refusal(message)
        kind = "too_large" if says_too_long(reply.body) else kind_of_status(status)
        if not kind:
            check = "the credentials and permissions" if status in (401, 403) else "its address"
            raise AccessError(f"{self._name} accepts no request: check {check}.", message)
        if kind == "rejected" and reply.body.lstrip().startswith(b"<"):
            raise ErrorPage(message)
        if status in (429, 503) and kind != "too_large":
            error = CallError(kind, message, parse_retry_after(reply.headers), overloaded=True)
            error.quota = QuotaHeaders.of(reply.headers)
            raise error
        # A gateway that gives up waiting does not stop the model.
        raise (
            CallError(kind, message).after_sending() if status == 504 else CallError(kind, message)
        )

    def quote(self, reply: HttpReply) -> str:
        """The status and the start of a reply, for a message."""
        return f"HTTP {reply.status}: {excerpt(reply.body, self.secrets)}"

    @property
    def _name(self) -> str:
        return redact(str(self._url))

    def _redirect_error(self, reply: HttpReply) -> CallError:
        """The error for a redirect. Within one origin, the retry and later calls go to the new URL.

        Following it here would make a second request that the rate limit does not count.
        """
        status = reply.status
        location = reply.headers["location"]
        try:
            target = reply.url.join(URL(location))
            follow = status in (307, 308) and target.origin() == self._url.origin()
        except ValueError:
            follow = False
        message = f"HTTP {status}: {self._name} redirects to {excerpt(location, self.secrets)}"
        if not follow:
            diagnosis = "Nothing was sent to the other address. If it is right, use that URL."
            return AccessError(diagnosis, message)
        self._url = target.with_user(self._url.user).with_password(self._url.password)
        return CallError("unavailable", message)


def _proxy_for(url: URL) -> URL | None:
    """The environment's proxy for a URL. As for curl, one with no scheme is an HTTP proxy."""
    given = urllib.request.getproxies().get(url.scheme)
    if not given or urllib.request.proxy_bypass(f"{url.host}:{url.port}"):
        return None
    with suppress(ValueError):
        proxy = URL(given if "://" in given else f"http://{given}")
        if proxy.scheme in ("http", "https") and proxy.host:
            return proxy
    raise FatalError(f"{url.scheme.upper()}_PROXY cannot be used. Write it as http://host:port.")


def _is_cut_short(reply: HttpReply) -> bool:
    """Whether a reply that only the closing of its connection ends has stopped inside its JSON."""
    is_framed = "content-length" in reply.headers or "transfer-encoding" in reply.headers
    if is_framed or reply.status == 204:
        return False
    body = reply.body.strip()
    if body[:1] not in (b"", b"{", b"[", b'"'):
        return False
    if _is_json(body):
        return False
    # JSON Lines.
    first, _, rest = body.partition(b"\n")
    return not (_is_json(first) and _is_json(rest.rpartition(b"\n")[2]))


def _is_json(text: bytes) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True
