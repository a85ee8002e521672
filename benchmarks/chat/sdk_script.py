"""The peer: OpenAI's SDK, paced by four characters a token plus `max_tokens`, with its retries."""

import asyncio
import json
import sys
import time
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from openai import AsyncOpenAI


async def main(job: dict[str, Any]) -> None:
    backend = job["backend"]
    client = AsyncOpenAI(base_url=backend["url"], api_key="testing", max_retries=20)
    rate, max_tokens = backend["rate"], backend["max_tokens"]
    slots, due = asyncio.Semaphore(64), time.monotonic()

    async def ask(record: dict[str, Any]) -> dict[str, Any]:
        nonlocal due
        prompt = f"{record['id']} {record['body']}"
        async with slots:
            by_tokens = 60 * (len(prompt) / 4 + max_tokens) / rate.get("tokens_per_minute", 1e12)
            due = max(due, time.monotonic()) + max(
                by_tokens, 1 / rate.get("requests_per_second", 1e9)
            )
            await asyncio.sleep(due - time.monotonic())
            messages: Any = [{"role": "user", "content": prompt}]
            reply = await client.chat.completions.create(
                model="m", messages=messages, max_tokens=max_tokens
            )
        return {"id": str(record["id"]), **json.loads(reply.choices[0].message.content or "")}

    with open(job["input"]["uri"]) as lines:
        rows = await asyncio.gather(*map(ask, map(json.loads, lines)))
    pq.write_to_dataset(pa.Table.from_pylist(rows), job["output"])


if __name__ == "__main__":
    with open(sys.argv[1]) as file:
        asyncio.run(main(json.load(file)))
