"""Prints what the engine costs with a trivial model, beside Ray Data and Daft scripts."""

import argparse
import gzip
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from unittest import mock

from benchmarks.scale import corpora
from benchmarks.scale.running import answers, measure, shardwork, slow_store
from tests.support import servers
from tests.support.loopback import ROOT, confine

PARTS = ("start", "records", "files", "s3", "growth", "listing", "gpus")
# Daft needs an older pyarrow than Shardwork's, so it has an environment of its own.
DAFT = ROOT / ".tools/daft/bin/python"
# The best of those tried for the Ray Data script: blocks, and read tasks at once, for each core.
TUNED = {"records": (5, 1), "files": (10, 1), "s3": (24, 6)}
ON_RAY = "--set=resources.executor=ray"


class Bench:
    def __init__(self, scratch: Path, scale: float, rounds: int, who: str) -> None:
        self._who = who
        self._scratch, self._scale, self._rounds = scratch, scale, rounds
        self._output = scratch / "output"

    @cached_property
    def _records(self) -> Path:
        return corpora.records(self._scratch / "records", round(5e6 * self._scale))

    @cached_property
    def _files(self) -> Path:
        return corpora.clips(self._scratch / "files", round(20_000 * self._scale))

    def start(self) -> Iterator[str]:
        command = shardwork(corpora.records(self._scratch / "few", 100), self._output, "Words")
        return self._time("records", {"local": command, "Ray": [*command, ON_RAY]})

    def records(self) -> Iterator[str]:
        return self._race("records", self._records)

    def files(self) -> Iterator[str]:
        return self._race("files", self._files)

    def s3(self) -> Iterator[str]:
        (self._scratch / "weed").mkdir()
        with servers.seaweedfs(self._scratch / "weed") as url:
            with mock.patch.dict(os.environ, AWS_ENDPOINT_URL=url), ThreadPoolExecutor(8) as pool:
                put, files = servers.S3Bucket("corpus").put, list(self._files.rglob("*.wav"))
                keys = [f"in/{file.relative_to(self._files)}" for file in files]
                list(pool.map(put, keys, map(Path.read_bytes, files)))
            with (
                slow_store("relay", url.rpartition(":")[2]) as slow,
                mock.patch.dict(os.environ, AWS_ENDPOINT_URL=slow),
            ):
                yield from self._race("s3", "s3://corpus/in")

    def growth(self) -> Iterator[str]:
        for name, corpus, model in (
            ("records", self._records, "ArrowWords"),
            ("files", self._files, "Loudness"),
        ):
            small = measure(shardwork(corpus, self._output, model), weigh=True)
            count = answers(self._output)[0]
            more = corpora.linked(corpus, self._scratch / f"more-{name}", 10)
            large = measure(shardwork(more, self._output, model), weigh=True)
            if answers(self._output)[0] != 10 * count:
                sys.exit("The larger corpus did not give ten times the rows.")
            yield (
                f"{count:,} to {10 * count:,} {name}: {small.seconds:.1f} to {large.seconds:.1f} s "
                f"({large.seconds / small.seconds:.1f}x), {small.all_bytes / 1e9:.2f} to "
                f"{large.all_bytes / 1e9:.2f} GB ({large.all_bytes / small.all_bytes:.2f}x), "
                f"driver {small.driver_bytes / 1e9:.2f} to {large.driver_bytes / 1e9:.2f} GB"
            )

    def listing(self) -> Iterator[str]:
        """The model pauses, to leave the cores to the driver. Then the job is resumed."""
        count, output = round(1e7 * self._scale), self._scratch / "listed"
        command = shardwork("s3://imagined/in", output, "Loudness", unit_rows=64, pause=0.5)
        with (
            slow_store("imagined", count) as url,
            mock.patch.dict(os.environ, AWS_ENDPOINT_URL=url),
        ):
            for name in ("first run", "resumed"):
                yield f"{count:,} keys, {name}: {_until_listed(command, output)}"

    def gpus(self) -> Iterator[str]:
        """From when the last model has begun until the last one ends, so the tail counts."""
        notes = self._scratch / "notes"
        notes.mkdir()
        command = shardwork(
            self._files, self._output, "Sleeper", notes=str(notes), seconds_a_row=0.1
        )
        start = "import ray, shardwork, sys; ray.init(num_gpus=16, include_dashboard=False); "
        measure([sys.executable, "-c", start + "shardwork.run(sys.argv[1])", command[-1]])
        count = answers(self._output)[0]
        calls = [
            [tuple(map(float, line.split())) for line in file.read_text().splitlines()]
            for file in notes.iterdir()
        ]
        begun, ended = max(one[0][0] for one in calls), max(one[-1][1] for one in calls)
        busy = sum(max(end - max(start, begun), 0) for one in calls for start, end in one)
        yield (
            f"{count:,} files on {len(calls)} logical GPUs: busy {busy / 16 / (ended - begun):.1%} "
            f"of the {ended - begun:.0f} s after start-up"
        )

    def _race(self, name: str, corpus: object) -> Iterator[str]:
        kind = "records" if name == "records" else "files"
        given = [kind, corpus, self._output]
        commands: dict[str, Sequence[object]] = {}
        for model in ("ArrowWords", "Words") if kind == "records" else ("Loudness",):
            commands[f"{model}, local"] = command = shardwork(corpus, self._output, model)
            commands[f"{model}, Ray"] = [*command, ON_RAY]
        script = [sys.executable, "-m", "benchmarks.scale.ray_script"]
        commands["Ray Data script"] = [*script, *given, *TUNED[name]]
        commands["Daft"] = [DAFT, "-m", "benchmarks.scale.daft_script", *given]
        return self._time(name, commands)

    def _time(self, name: str, commands: dict[str, Sequence[object]]) -> Iterator[str]:
        commands = {one: command for one, command in commands.items() if re.search(self._who, one)}
        times, results = {one: list[float]() for one in commands}, set()
        for number in range(self._rounds):
            # The order alternates, so that a drift in the machine's speed favours none.
            for one in list(commands)[:: -1 if number % 2 else 1]:
                times[one].append(measure(commands[one]).seconds)
                results.add(answers(self._output))
        if len(results) > 1:
            sys.exit(f"The contenders' answers differ: {results}")
        for one, seconds in times.items():
            each, median = ", ".join(f"{s:.1f}" for s in seconds), statistics.median(seconds)
            yield f"{min(results)[0]:,} {name}, {one}: {median:.2f} s ({each}), same answers"


def _heads(output: Path, last: int = 0) -> Iterator[dict]:
    for segment in sorted(output.glob("_shardwork/plan/*.gz"))[-last:]:
        with gzip.open(segment) as file:
            yield json.loads(file.readline())


def _until_listed(command: Sequence[object], output: Path) -> str:
    before, began, written = set(output.glob("part-*")), time.time(), list[float]()

    def enough() -> bool:
        written[:] = [part.stat().st_mtime for part in set(output.glob("part-*")) - before]
        return bool(written) and any(head["listed"] for head in _heads(output, last=1))

    run = measure(command, enough)
    units = sum(len(head["rows"]) for head in _heads(output))
    return (
        f"first part after {min(written) - began:.1f} s, stopped after {run.seconds:.0f} s with "
        f"{units:,} units planned, driver {run.driver_bytes / 1e9:.2f} GB"
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scale", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--scale", type=float, default=1, help="multiplies each corpus's size")
    parser.add_argument("--rounds", type=int, default=1, help="of each race")
    parser.add_argument("--who", default="", help="a regex for the contenders of each race")
    options = parser.parse_args()
    if not DAFT.exists():
        subprocess.run([sys.executable, "-m", "venv", DAFT.parents[1]], check=True)
        subprocess.run(
            [DAFT, "-m", "pip", "install", "-q", "daft==0.7.26", "soundfile"], check=True
        )
    with tempfile.TemporaryDirectory() as folder:
        confine(Path(folder))
        os.environ.update(
            DAFT_ANALYTICS_ENABLED="0", SCARF_NO_ANALYTICS="true", DAFT_PROGRESS_BAR="0"
        )
        os.environ["PATH"] += f":{ROOT}/.tools/bin"
        bench = Bench(Path(folder), options.scale, options.rounds, options.who)
        for part in options.only:
            for line in getattr(bench, part)():
                print(line, flush=True)


if __name__ == "__main__":
    main()
