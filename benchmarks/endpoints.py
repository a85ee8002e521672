"""How well three workers fill an endpoint's quota, as its server counts, beside Ray Data's own."""

import argparse
import bisect
import json
import shutil
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import pyarrow.parquet as pq

from tests.support.loopback import confine
from tests.support.servers import free_port, serving

HERE = Path(__file__).parent
_UNLIMITED = 1e9


class Case(NamedTuple):
    title: str
    rows: int
    rate: Any
    limit: float = _UNLIMITED
    wait: str = ""

    @property
    def stated(self) -> float:
        return 0 if self.rate == "auto" else self.rate.get("requests_per_second", 0)


CASES = {
    "stated": Case("100/s, stated", 4000, {"requests_per_second": 100}),
    "auto": Case("70/s, unknown", 4200, "auto", 70),
    "retry-after": Case("70/s, unknown, `Retry-After: 1`", 4200, "auto", 70, "1"),
    "unlimited": Case("No limit, 96 in flight", 15_000, {"max_concurrency": 96}),
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.endpoints", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--no-peer", action="store_true")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        confine(Path(folder))
        print(
            "| Limit | Client | Answers/s | Filled | Worst second | Refused | CPU a call | Right |"
        )
        print("|---" * 8 + "|")
        for name in options.only:
            for peer in (False, True)[: 2 - options.no_peer]:
                print(_measure(CASES[name], peer, Path(folder)), flush=True)


def _measure(case: Case, peer: bool, scratch: Path) -> str:
    corpus, output, port = scratch / "records.jsonl", scratch / "output", free_port()
    records = ({"id": f"r{row}", "text": "word " * 200} for row in range(case.rows))
    corpus.write_text("".join(json.dumps(record) + "\n" for record in records))
    server = [sys.executable, HERE / "counting_server.py", str(port), str(case.limit), case.wait]
    with serving(server, port) as url:
        if peer:
            command = [HERE / "ray_http_script.py", corpus, output, url, str(case.stated)]
        else:
            backend = {"type": "http", "url": url, "rate": case.rate, "response": {"echo": "echo"}}
            job = {"task": "predict", "input": {"uri": str(corpus), "id": "id"}, "backend": backend}
            job |= {"output": str(output), "resources": {"workers": 3, "executor": "ray"}}
            (scratch / "job.yaml").write_text(json.dumps(job))
            command = ["-m", "shardwork", "run", scratch / "job.yaml"]
        cpu = _watch([sys.executable, *command], url, case.rows, scratch / "log")
        calls = _get(f"{url}/log")
    rows = pq.read_table(output).to_pylist()
    shutil.rmtree(output)
    right = len({row["id"] for row in rows if row["id"] == row["echo"]}) * (len(rows) <= case.rows)
    times, answered = [at for at, _ in calls], sum(passed for _, passed in calls)
    rate, quota = answered / (times[-1] - times[0]), case.stated or case.limit
    worst = max(bisect.bisect_left(times, at + 1) - first for first, at in enumerate(times))
    cells = [
        case.title,
        "Ray Data" if peer else "Shardwork",
        f"{rate:.1f}",
        f"{rate / quota:.1%}" if quota < _UNLIMITED else "",
        str(worst),
        f"{1 - answered / len(calls):.1%}",
        f"{1000 * cpu:.2f} ms",
        f"{right:,} of {case.rows:,}",
    ]
    return f"| {' | '.join(cells)} |"


def _watch(command: list[Any], url: str, rows: int, log: Path) -> float:
    """Runs the client. Gives its actors' CPU seconds a call, over the middle 60% of the calls."""
    readings: list[tuple[int, dict[int, float]]] = []
    with open(log, "w") as out, subprocess.Popen(command, stdout=out, stderr=out) as process:
        deadline = time.monotonic() + 1200
        while process.poll() is None:
            if time.monotonic() > deadline:
                process.terminate()
            if len(readings) < 2 and _get(url) >= rows * (0.8 if readings else 0.2):
                readings.append((_get(url), _actor_seconds(process.pid)))
            time.sleep(0.25)
    if process.returncode:
        sys.exit(log.read_text()[-5000:])
    (first, before), (last, after) = readings
    return sum(after[pid] - before[pid] for pid in before.keys() & after) / (last - first)


def _actor_seconds(driver: int) -> dict[int, float]:
    seconds = {}
    for child in psutil.Process(driver).children(recursive=True):
        with suppress(psutil.Error):
            if "MapWorker" in " ".join(child.cmdline()):
                seconds[child.pid] = sum(child.cpu_times()[:2])
    return seconds


def _get(url: str) -> Any:
    with urllib.request.urlopen(url, timeout=30) as reply:
        return json.load(reply)


if __name__ == "__main__":
    main()
