"""Times this checkout beside an earlier commit, as whole processes, and compares their rows."""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.scale import corpora
from benchmarks.scale.running import shardwork
from tests.support.loopback import DATA, ROOT, confine

WORKLOADS = ("speech", "fast-speech", "records", "files")


def command_for(workload: str, scratch: Path, output: Path) -> list[object]:
    if workload == "records":
        return shardwork(corpora.records(scratch / workload, 5_000_000), output, "Words")
    if workload == "files":
        return shardwork(corpora.clips(scratch / workload, 20_000), output, "Loudness")
    mode = "fast" if workload == "fast-speech" else "exact"
    flags = ["--model", "openai/whisper-tiny", "--language", "en", "--mode", mode]
    return [sys.executable, "-m", "shardwork", "transcribe", DATA / "speech", output, *flags]


def check_out(commit: str, scratch: Path) -> Path:
    archive = scratch / "earlier.tar"
    subprocess.run(["git", "archive", "-o", archive, commit], cwd=ROOT, check=True)
    shutil.unpack_archive(archive, scratch / "earlier", filter="data")
    return scratch / "earlier"


def timed(command: Sequence[object], checkout: Path, output: Path) -> tuple[float, pa.Table]:
    """The seconds of a command that runs a checkout's code, and the rows that it wrote."""
    environment = {**os.environ, "PYTHONPATH": str(checkout)}
    began = time.perf_counter()
    ended = subprocess.run(
        list(map(str, command)), cwd=checkout, env=environment, capture_output=True, timeout=1800
    )
    seconds = time.perf_counter() - began
    if ended.returncode:
        sys.exit(f"{command} failed in {checkout}:\n{ended.stderr.decode()[-3000:]}")
    rows = pq.read_table(output).drop_columns(["processed_at"]).sort_by("id")
    shutil.rmtree(output)
    return seconds, rows


def race(workload: str, checkouts: dict[str, Path], scratch: Path, rounds: int) -> str:
    output = scratch / "output"
    command = command_for(workload, scratch, output)
    times: dict[str, list[float]] = {name: [] for name in checkouts}
    rows = {}
    for checkout in checkouts.values():
        # Neither pays for compiling its bytecode, or for a download.
        timed([*command, "--limit", 2], checkout, output)
    for number in range(rounds):
        # The order alternates, so that a drift in the machine's speed favours neither.
        for name in list(checkouts)[:: -1 if number % 2 else 1]:
            seconds, rows[name] = timed(command, checkouts[name], output)
            times[name].append(seconds)
    earlier, now = (statistics.median(seconds) for seconds in times.values())
    old_rows, new_rows = rows.values()
    same = "identical" if old_rows.equals(new_rows) else "DIFFERENT"
    each = [", ".join(f"{one:.1f}" for one in seconds) for seconds in times.values()]
    return (
        f"| {workload} | {each[0]} | {each[1]} | {now / earlier:.3f} | {len(new_rows):,} {same} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.release", description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        confine(scratch)
        checkouts = {options.commit: check_out(options.commit, scratch), "now": ROOT}
        print(f"| Work | {options.commit}, s | Now, s | Time now over then | Rows |")
        print("|---|---|---|---|---|")
        for workload in options.only:
            print(race(workload, checkouts, scratch, options.rounds), flush=True)


if __name__ == "__main__":
    main()
