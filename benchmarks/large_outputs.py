"""The peak memory of each command that reads an output, on millions of rows."""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import pyarrow as pa

from benchmarks.scale import corpora
from benchmarks.scale.running import shardwork
from tests.support.loopback import ROOT, confine


class DropLastWord:
    """A model that echoes the text, but drops the last word of some rows and fails on a few."""

    columns = pa.schema([("text", pa.string()), ("score", pa.float64()), ("label", pa.string())])

    def __init__(self, every: int) -> None:
        self._every = every

    def __call__(self, batch: list[dict[str, Any]]) -> list[dict[str, Any]]:
        if any(record["id"].endswith("77777") for record in batch):
            raise ValueError("unlucky")
        return list(map(self._answer, batch))

    def _answer(self, record: dict[str, Any]) -> dict[str, Any]:
        text = record["text"]
        if record["n"] % self._every == 0:
            text = text.rpartition(" ")[0]
        return {"text": text, "score": record["n"] / 97, "label": record["text"][0]}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.large_outputs", description=__doc__)
    parser.add_argument("--rows", type=int, default=10_000_000)
    rows = parser.parse_args().rows
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        confine(scratch)
        a, b, page = scratch / "a", scratch / "b", scratch / "report.html"
        *command, job = shardwork(corpora.records(scratch / "in", rows), a, "Words", 32_768)
        model = [
            "--set=backend.class=benchmarks.large_outputs:DropLastWord",
            "--set=input.keep=[text, n]",
        ]
        model += ["--set=backend.batch_size=1024", "--set=backend.options.every=50"]
        _print_peak("plan", job, *model)
        for overrides in ([], [f"--set=output={b}", "--set=backend.options.every=40"]):
            subprocess.run(
                [*command, job, *model, *overrides], check=True, cwd=ROOT, capture_output=True
            )
        _print_peak("verify", a)
        _print_peak("report", a, "--reference=text", "--by=n", "--to", page)
        print(f"The report has {page.stat().st_size / 1e6:.2f} MB.")
        _print_peak("compare", a, b)
        for format in ("parquet", "jsonl", "csv"):
            _print_peak("export", a, scratch / f"all.{format}")
            (scratch / f"all.{format}").unlink()


def _print_peak(*arguments: object) -> None:
    """Run a command, and print the peak memory of its process or of any child it waited for."""
    command = [sys.executable, "-m", "shardwork", *map(str, arguments)]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{command} failed.")
    name = str(arguments[0])
    if name == "export":
        name += f" {Path(str(arguments[-1])).suffix}"
    seconds = usage.ru_utime + usage.ru_stime
    print(f"{name}: {usage.ru_maxrss * 1024 / 1e9:.2f} GB, {seconds:.0f} s of CPU", flush=True)


if __name__ == "__main__":
    main()
