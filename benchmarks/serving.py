"""`serve` with 16 clients beside its backend alone, and its memory under a flood."""

import argparse
import asyncio
import json
import os
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import aiohttp
import psutil

from shardwork import Job
from tests.support.loopback import DATA, confine

CLIENTS = 16
FLOOD = 256
_FLOOD_SECONDS = 60


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.serving", description=__doc__)
    parser.add_argument("--data", type=Path, default=DATA, help="see docs/development.md")
    parser.add_argument("--model", default="openai/whisper-tiny")
    parser.add_argument("--mode", default="fast")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        confine(Path(folder))
        from benchmarks import corpora
        from shardwork.jobs.config.load import read_job
        from tests.support.model_servers import shardwork_serve

        backend = {"model": options.model, "mode": options.mode, "language": "en"}
        job = Path(folder, "job.yaml")
        job.write_text(json.dumps({"task": "transcribe", "backend": backend}))
        speech = options.data / "speech"
        files = [(speech / clip.name).read_bytes() for clip in corpora.clips(speech)]
        alone = _Backend(read_job(str(job), for_serving=True))
        with shardwork_serve([sys.executable, "-m", "shardwork", "serve", job]) as url:
            (server,) = (p for p in psutil.Process().children() if "serve" in p.cmdline())
            asyncio.run(_post_all(url, files[:CLIENTS]))
            alone(files[:CLIENTS])
            # In the order A B B A, so that a drift in the machine's speed favours neither.
            sides = {"alone": alone, "served": lambda files: asyncio.run(_post_all(url, files))}
            seconds, texts = {"alone": 0.0, "served": 0.0}, {}
            for name in ("alone", "served", "served", "alone"):
                began = time.perf_counter()
                texts[name] = sides[name](files)
                seconds[name] += time.perf_counter() - began
            same = sum(a == b for a, b in zip(*texts.values(), strict=True))
            rates = {name: 2 * len(files) / spent for name, spent in seconds.items()}
            print(
                f"The backend alone: {rates['alone']:.2f} rows/s. With {CLIENTS} clients: "
                f"{rates['served']:.2f} rows/s, {rates['served'] / rates['alone']:.0%} of that. "
                f"{same} of {len(files)} transcripts are identical."
            )
            before = server.memory_info().rss
            statuses, peaks = asyncio.run(_flood(url, files, server))
            shown = ", ".join(f"{peak >> 20}" for peak in peaks)
            print(f"{FLOOD} clients: {dict(statuses)}. MiB before: {before >> 20}. Peaks: {shown}.")


class _Backend:
    """Decodes every file, and runs batches of like length: the most that it can do."""

    def __init__(self, job: Job) -> None:
        from shardwork.jobs.deploy.serve import local_backend

        backend = local_backend(job)
        self._task = backend.preprocessor(None)
        self._model = backend.load(None, len(os.sched_getaffinity(0)), False)

    def __call__(self, files: Sequence[bytes]) -> list[str]:
        from shardwork.connectors.media import EmbeddedMedia
        from shardwork.inference.rows import RowInput

        encoded = [self._task.encode(RowInput({}), EmbeddedMedia(file), 1 << 30) for file in files]
        order, texts = sorted(range(len(files)), key=lambda row: encoded[row][1]), {}
        for start in range(0, len(order), self._model.batch_size):
            rows = order[start : start + self._model.batch_size]
            answers = self._model([encoded[row][0] for row in rows])
            texts |= {row: answer["text"] for row, answer in zip(rows, answers, strict=True)}
        return [texts[row] for row in range(len(files))]


async def _post_all(url: str, files: Sequence[bytes]) -> list[str]:
    connector = aiohttp.TCPConnector(limit=CLIENTS)
    async with aiohttp.ClientSession(url, connector=connector, raise_for_status=True) as session:

        async def post(file: bytes) -> str:
            headers = {"Content-Type": "audio/flac"}
            async with session.post("/invocations", data=file, headers=headers) as reply:
                return str((await reply.json())["text"])

        return await asyncio.gather(*map(post, files))


async def _flood(
    url: str, files: Sequence[bytes], server: psutil.Process
) -> tuple[Counter[int], list[int]]:
    """The replies by status, and the server's peak memory in each quarter of the time."""
    statuses, peaks, began = Counter[int](), [0] * 4, time.monotonic()

    def quarter() -> int:
        return int(4 * (time.monotonic() - began) / _FLOOD_SECONDS)

    async def client(session: aiohttp.ClientSession, number: int) -> None:
        while quarter() < 4:
            file, headers = files[number % len(files)], {"Content-Type": "audio/flac"}
            async with session.post("/invocations", data=file, headers=headers) as reply:
                await reply.read()
                statuses[reply.status] += 1
            number += 1
            await asyncio.sleep(1)

    async with aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0)) as session:
        clients = asyncio.gather(*(client(session, number) for number in range(FLOOD)))
        while (now := quarter()) < 4:
            peaks[now] = max(peaks[now], server.memory_info().rss)
            await asyncio.sleep(0.1)
        await clients
    return statuses, peaks


if __name__ == "__main__":
    main()
