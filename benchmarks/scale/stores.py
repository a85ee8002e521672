"""Two servers on loopback: a relay that adds latency, and an S3 bucket that is only imagined."""

import asyncio
import re
import sys

from aiohttp import web

from benchmarks.scale.corpora import clip

_KEYS_IN_A_FOLDER = 100_000
_PAGE = 1000


async def relay(port: int, upstream: int, delay: float) -> None:
    """Whatever a client sends arrives `delay` seconds later."""

    async def copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter, lag: float) -> None:
        later = asyncio.get_running_loop().call_later
        try:
            while data := await reader.read(1 << 20):
                later(lag, writer.write, data) if lag else writer.write(data)
        finally:
            later(lag, writer.close)

    async def connect(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        answers, requests = await asyncio.open_connection("127.0.0.1", upstream)
        both = copy(reader, requests, delay), copy(answers, writer, 0)
        await asyncio.gather(*both, return_exceptions=True)

    await (await asyncio.start_server(connect, "127.0.0.1", port, backlog=1024)).serve_forever()


def imagined(port: int, count: int, delay: float) -> None:
    """`in/<folder>/<number>.wav`, with the same clip in each."""
    data = clip(0)
    about = (
        "<LastModified>2026-01-01T00:00:00.000Z</LastModified><ETag>&quot;%032x&quot;</ETag>"
        f"<Size>{len(data)}</Size><StorageClass>STANDARD</StorageClass>"
    )

    def listed(prefix: str, start: int, shallow: bool) -> str:
        if shallow and prefix == "in/":
            folders = range(-(-count // _KEYS_IN_A_FOLDER))
            return "".join(
                f"<CommonPrefixes><Prefix>in/{n:04}/</Prefix></CommonPrefixes>" for n in folders
            )
        numbers = range(count if prefix == "in/" else 0)
        if folder := re.fullmatch(r"in/(\d+)/", prefix):
            numbers = range(count)[int(folder[1]) * _KEYS_IN_A_FOLDER :][:_KEYS_IN_A_FOLDER]
        key = "<Contents><Key>in/%04d/%09d.wav</Key>" + about + "</Contents>"
        keys = "".join([key % (n // _KEYS_IN_A_FOLDER, n, n**4) for n in numbers[start:][:_PAGE]])
        more = f"<NextContinuationToken>{start + _PAGE}</NextContinuationToken>"
        return keys + more * (start + _PAGE < len(numbers))

    async def answer(request: web.Request) -> web.Response:
        await asyncio.sleep(delay)
        if "list-type" not in (query := request.query):
            if not (key := re.search(r"(\d+)\.wav$", request.path)):
                return web.Response(status=404)
            headers = {"ETag": f'"{int(key[1]) ** 4:032x}"'}
            status = 206 if "Range" in request.headers else 200
            return web.Response(body=data, status=status, headers=headers)
        page = listed(
            query["prefix"], int(query.get("continuation-token", 0)), "delimiter" in query
        )
        return web.Response(text=f"<ListBucketResult>{page}</ListBucketResult>")

    app = web.Application()
    app.router.add_get("/{path:.*}", answer)
    web.run_app(app, host="127.0.0.1", port=port, access_log=None, print=None)


if __name__ == "__main__":
    kind, port, number, delay = sys.argv[1], *map(int, sys.argv[2:4]), float(sys.argv[4])
    asyncio.run(relay(port, number, delay)) if kind == "relay" else imagined(port, number, delay)
