"""fsspec's HTTP file system, made to fetch signed URLs and replies that state no length."""

import re
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import Any
from urllib.parse import quote

from aiohttp import ClientResponse
from fsspec.implementations.http import HTTPFileSystem
from yarl import URL

from shardwork.connectors.stores.driver import garbled_reply

_ORIGIN = re.compile(r"[^/]*//[^/?#]*")
_STRAY_PERCENT = re.compile(r"%(?![0-9A-Fa-f]{2})")
_LEGAL_IN_URL = "%/:?#[]@!$&'()*+,;="
# A corpus may be of web pages, so a page is wrong only under a name like these.
_DATA_FILE = re.compile(
    r"\.(aac|avif|bmp|csv|flac|gif|gz|heic|jpe?g|jsonl?|m4a|mp[34]|ndjson|ogg|opus|parquet|png|pq"
    r"|tar|tiff?|tsv|wav|web[mp]|ya?ml|zst)$",
    re.IGNORECASE,
)
_PAGE_START = re.compile(rb"\s*<(!doctype html|html|head|body|h1)", re.IGNORECASE)
_SNIFFED_BYTES = 64


def web_file_system(options: Mapping[str, Any]) -> Any:
    """The file system for `http://` and `https://`, with the user's options for fsspec."""
    # A redirect often leads to a signed URL.
    client = {"requote_redirect_url": False, **options.get("client_kwargs", {})}
    return _WebFileSystem(**{**options, "client_kwargs": client})


class _WebFileSystem(HTTPFileSystem):  # type: ignore[misc]
    """It reads a range as a stream, and sees the status and headers that fsspec hides."""

    def encode_url(self, url: str) -> URL:
        """Escape only what no URL may hold, since a signature is checked byte for byte."""
        rest = _ORIGIN.sub("", url, count=1)
        origin = str(URL(url.removesuffix(rest))).removesuffix("/")
        return URL(origin + quote(_STRAY_PERCENT.sub("%25", rest), _LEGAL_IN_URL), encoded=True)

    async def _cat_file(self, url: str, start: int = 0, end: int | None = None) -> bytes:
        if start == end:
            return b""
        async with self._get_range(url, start, end) as reply:
            if reply.status == 416:
                return b""
            # A server may ignore the range and send everything.
            position = start if reply.status == 206 else 0
            chunks = []
            async for chunk in _body(reply):
                chunks.append(chunk[max(start - position, 0) : end and end - position])
                position += len(chunk)
                if end is not None and position >= end:
                    break
        return b"".join(chunks)

    async def _info(self, url: str) -> dict[str, Any]:
        info: dict[str, Any] = await super()._info(url)
        if info.get("mimetype") == "text/html":
            # This raises if the size and the version are those of an error page.
            await self._cat_file(url, 0, _SNIFFED_BYTES)
        if info["size"] is None:
            info["size"] = await self._measure(url)
        return info

    async def _measure(self, url: str) -> int:
        """The size of a file whose server does not state it, if need be by reading it all."""
        async with self._get_range(url, 0, None) as reply:
            total = reply.headers.get("Content-Range", "").rpartition("/")[2]
            if total.isdigit() or reply.status == 416:
                return int(total or 0)
            return sum([len(chunk) async for chunk in _body(reply)])

    @asynccontextmanager
    async def _get_range(
        self, url: str, start: int, end: int | None
    ) -> AsyncIterator[ClientResponse]:
        headers = {
            **self.kwargs.get("headers", {}),
            "Range": f"bytes={start}-{'' if end is None else end - 1}",
            "Accept-Encoding": "identity",
        }
        session = await self.set_session()
        request = {**self.kwargs, "headers": headers}
        async with session.get(self.encode_url(url), **request) as reply:
            if reply.status != 416:
                self._raise_not_found_for_status(reply, url)
            yield reply


async def _body(reply: ClientResponse) -> AsyncIterator[bytes]:
    """The chunks of a reply. Raises StoreError if a web page stands in for a data file."""
    asked = (reply.history[0] if reply.history else reply).url
    may_be_page = reply.content_type == "text/html" and _DATA_FILE.search(asked.path)
    async for chunk in reply.content.iter_any():
        # Some servers give that type to everything.
        if may_be_page and _PAGE_START.match(chunk):
            raise garbled_reply("a web page")
        may_be_page = False
        yield chunk
