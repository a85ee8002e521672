"""A chat endpoint that counts a word as a token, enforces a token quota, and logs every call."""

import asyncio
import json
import sys
import time
from typing import Any

from aiohttp import web

from tests.support.token_quotas import Bucket, SlidingWindow


def application(per_minute: float, counts_max_tokens: bool, slides: bool, latency: float) -> Any:
    """The quota is a bucket that holds two seconds of it, or a window of ten that `slides`."""
    window = SlidingWindow(per_minute, 10) if slides else Bucket(per_minute, 2)
    calls: list[tuple[float, str, int, int, int]] = []
    """The time, row, input and output tokens, and what it took from the quota: 0 if refused."""

    async def complete(request: web.Request) -> web.Response:
        body = json.loads(await request.read())
        row, *words = body["messages"][-1]["content"].split()
        input, output = len(words) + 9, 5 + int(row) * 7919 % (body["max_tokens"] // 4)
        taken = input + (body["max_tokens"] if counts_max_tokens else output)
        wait = window.take(taken, now := time.monotonic())
        calls.append((now, row, input, output, 0 if wait else taken))
        if wait:
            error = {"error": {"type": "tokens", "code": "rate_limit_exceeded"}}
            return web.json_response(
                error, status=429, headers={"retry-after-ms": f"{wait * 1e3:.0f}"}
            )
        await asyncio.sleep(latency)
        message = {"role": "assistant", "content": json.dumps({"row": int(row), "kind": "bug"})}
        usage = {
            "prompt_tokens": input,
            "completion_tokens": output,
            "total_tokens": input + output,
        }
        choice = {"index": 0, "message": message, "finish_reason": "stop"}
        return web.json_response({"choices": [choice], "usage": usage})

    async def count(request: web.Request) -> web.Response:
        return web.json_response(len(calls))

    async def log(request: web.Request) -> web.Response:
        return web.json_response(calls)

    app = web.Application()
    routes = web.post("/v1/chat/completions", complete), web.get("/", count), web.get("/log", log)
    app.add_routes(routes)
    return app


if __name__ == "__main__":
    app = application(**json.loads(sys.argv[2]))
    web.run_app(app, host="127.0.0.1", port=int(sys.argv[1]), access_log=None, print=None)
