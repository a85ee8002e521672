"""How `generate` fills a token quota, keeps to a budget and uses its CPU, as its server counts."""

import argparse
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil
import pyarrow.parquet as pq

from tests.support.loopback import ROOT, confine
from tests.support.servers import free_port, serving
from tests.support.token_quotas import mixed_lengths

MAX_TOKENS = 300
PER_MINUTE = 1_200_000
CLIENTS = {
    "Shardwork": [sys.executable, "-m", "shardwork", "run"],
    "OpenAI's SDK": [sys.executable, "-m", "benchmarks.chat.sdk_script"],
}
_MAX_SECONDS = 600


def main() -> None:
    parts = {"quota": quota, "budget": budget, "cpu": cpu}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chat", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--no-peer", action="store_true")
    parser.add_argument("--executor", default="local", choices=("local", "ray"))
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        confine(Path(folder))
        from benchmarks.race import machine

        print(machine())
        for name in options.only:
            print()
            clients = list(CLIENTS)[: 2 - options.no_peer]
            for cells in parts[name](Bench(Path(folder), options.executor), clients):
                print("|", " | ".join(map(str, cells)), "|", flush=True)


class Bench:
    """One job at a time, against a server of its own."""

    def __init__(self, scratch: Path, executor: str) -> None:
        self._scratch = scratch
        self._executor = executor
        self._url = ""

    @contextmanager
    def job(
        self, rows: int, rate: dict[str, float], workers: int, max_cost: float = 1e6, **server: Any
    ) -> Iterator[None]:
        words, rng = ["a", "the", "order", "is", "late", "invoice"], random.Random(0)
        lengths = mixed_lengths(rows, MAX_TOKENS)
        corpus, port = self._scratch / "records.jsonl", free_port()
        with corpus.open("w") as file:
            for row, (length, _) in enumerate(lengths):
                body = " ".join(rng.choices(words, k=length))
                print(json.dumps({"id": row, "body": body}), file=file)
        server = {"per_minute": 1e12, "counts_max_tokens": False, "slides": False} | server
        command = [sys.executable, "-m", "benchmarks.chat.server", str(port), json.dumps(server)]
        with serving(command, port, cwd=ROOT) as self._url:
            backend = {"type": "openai", "url": f"{self._url}/v1", "model": "m", "rate": rate}
            backend |= {"prompt": "{{ id }} {{ body }}", "max_tokens": MAX_TOKENS}
            backend |= {"schema": {"row": "int64", "kind": ["bug", "billing"]}}
            backend |= {"price": {"input_per_million": 1, "output_per_million": 4}}
            job = {
                "task": "generate",
                "input": {"uri": str(corpus), "id": "id"},
                "backend": backend,
            }
            job |= {"output": str(self._scratch / "out"), "limits": {"max_cost": max_cost}}
            job |= {"resources": {"workers": workers, "executor": self._executor}}
            (self._scratch / "job.yaml").write_text(json.dumps(job))
            yield
        shutil.rmtree(self._scratch / "out")

    @contextmanager
    def started(self, client: str) -> Iterator[subprocess.Popen[bytes]]:
        command = [*CLIENTS[client], str(self._scratch / "job.yaml")]
        with (
            open(self._scratch / "log", "w") as log,
            subprocess.Popen(
                command, stdout=log, stderr=log, cwd=ROOT, start_new_session=True
            ) as run,
        ):
            try:
                yield run
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(run.pid, signal.SIGKILL)

    def finish(self, client: str, status: int = 0) -> None:
        with self.started(client) as run:
            if run.wait(_MAX_SECONDS) != status:
                sys.exit((self._scratch / "log").read_text()[-5000:])

    def wait_for_calls(self, count: float, run: subprocess.Popen[bytes]) -> int:
        deadline = time.monotonic() + _MAX_SECONDS
        while (seen := self.get("")) < count:
            if run.poll() is not None or time.monotonic() > deadline:
                sys.exit((self._scratch / "log").read_text()[-5000:])
            time.sleep(0.1)
        return int(seen)

    def get(self, path: str) -> Any:
        with urllib.request.urlopen(f"{self._url}/{path}", timeout=30) as reply:
            return json.load(reply)

    def right(self) -> str:
        rows = pq.read_table(self._scratch / "out", columns=["id", "row"]).to_pylist()
        return (
            f"{len({row['id'] for row in rows if row['id'] == str(row['row'])}):,} of {len(rows):,}"
        )


def quota(bench: Bench, clients: list[str]) -> Iterator[list[Any]]:
    yield ["The quota counts", "Enforced by", "Client", "Filled", "Refused", "Right"]
    for slides in (False, True):
        for counts_max_tokens in (False, True):
            server = {"per_minute": PER_MINUTE, "counts_max_tokens": counts_max_tokens}
            for client in clients:
                rows = 1500 if counts_max_tokens or client != "Shardwork" else 3000
                rate = {"tokens_per_minute": PER_MINUTE}
                with bench.job(rows, rate, 3, latency=0.3, slides=slides, **server):
                    bench.finish(client)
                    calls = bench.get("log")
                    tokens = sum(call[-1] for call in calls)
                    yield [
                        "`max_tokens`" if counts_max_tokens else "Tokens used",
                        "A 10 s window" if slides else "A 2 s bucket",
                        client,
                        f"{60 * tokens / (calls[-1][0] - calls[0][0]) / PER_MINUTE:.1%}",
                        f"{sum(not call[-1] for call in calls) / len(calls):.1%}",
                        bench.right(),
                    ]


def budget(bench: Bench, clients: list[str]) -> Iterator[list[Any]]:
    """The SDK has no budget. The kills alternate between a whole run and one of its workers."""
    yield ["Kills", "Billed, of `max_cost`", "Replies paid for again, a kill", "Right"]
    per_second, rng = 100, random.Random(0)
    for kills, max_cost in ((0, 0.4), (20, 4)):
        with bench.job(20_000, {"requests_per_second": per_second}, 2, max_cost, latency=0.1):
            for _ in range(kills // 2):
                with bench.started("Shardwork") as run:
                    bench.wait_for_calls(bench.get("") + rng.uniform(50, 400), run)
                    _calling_worker(run).kill()
                    bench.wait_for_calls(bench.get("") + rng.uniform(50, 400), run)
            bench.finish("Shardwork", status=1)
            calls = bench.get("log")
            bill = sum(input + 4 * output for _, _, input, output, _ in calls) / 1e6
            again = (len(calls) - len({call[1] for call in calls})) / max(kills, 1)
            yield [kills, f"{bill / max_cost:.1%}", f"{again / per_second:.1f} s", bench.right()]


def _calling_worker(run: subprocess.Popen[bytes]) -> psutil.Process:
    children = psutil.Process(run.pid).children(recursive=True)
    return max(children, key=lambda child: len(child.net_connections()))


def cpu(bench: Bench, clients: list[str]) -> Iterator[list[Any]]:
    """All of the client's processes, over the middle 60% of the calls."""
    yield ["Client", "Requests/s", "CPU a request", "Right"]
    for client in clients:
        rows = 30_000 if client == "Shardwork" else 6000
        with bench.job(rows, {"requests_per_second": 1000}, 1, latency=0.05):
            with bench.started(client) as run:
                readings = []
                for share in (0.2, 0.8):
                    calls = bench.wait_for_calls(share * rows, run)
                    driver = psutil.Process(run.pid)
                    processes = [driver, *driver.children(recursive=True)]
                    used = sum(sum(one.cpu_times()[:2]) for one in processes)
                    readings.append((calls, used, time.monotonic()))
                run.wait(_MAX_SECONDS)
            calls, used, seconds = (after - before for before, after in zip(*readings, strict=True))
            yield [client, f"{calls / seconds:.0f}", f"{1000 * used / calls:.2f} ms", bench.right()]


if __name__ == "__main__":
    main()
