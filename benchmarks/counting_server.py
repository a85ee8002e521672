"""An endpoint that echoes an id after 50 ms, refuses what is over its limit, and counts both."""

import asyncio
import sys
import time

from aiohttp import web

LATENCY = 0.05


def application(limit: float, wait: str) -> web.Application:
    """A token bucket that holds a tenth of a second's calls. `wait` is its Retry-After, if any."""
    calls: list[tuple[float, bool]] = []
    tokens, then = limit / 10, time.monotonic()

    async def predict(request: web.Request) -> web.Response:
        nonlocal tokens, then
        now = time.monotonic()
        tokens, then = min(tokens + (now - then) * limit, limit / 10), now
        calls.append((now, tokens >= 1))
        if tokens < 1:
            return web.Response(status=429, headers={"Retry-After": wait} if wait else {})
        tokens -= 1
        record = await request.json()
        await asyncio.sleep(LATENCY)
        return web.json_response({"echo": record["id"]})

    async def count(request: web.Request) -> web.Response:
        return web.json_response(len(calls))

    async def log(request: web.Request) -> web.Response:
        return web.json_response(calls)

    app = web.Application()
    app.add_routes([web.post("/", predict), web.get("/", count), web.get("/log", log)])
    return app


if __name__ == "__main__":
    port, limit, wait = sys.argv[1:]
    web.run_app(application(float(limit), wait), host="127.0.0.1", port=int(port), access_log=None)
