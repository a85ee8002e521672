"""Whether CPUs can keep a GPU fed: their stage's speed, and how busy a sleeping model stays."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq
import soundfile
import soxr

from benchmarks.race import machine
from benchmarks.release import check_out
from benchmarks.scale.running import measure
from tests.support.loopback import DATA, ROOT, confine

# It runs in either checkout. Earlier ones preprocess row by row.
_CPU_STAGE = """
import json, pathlib, sys, time
from shardwork.connectors.media import EmbeddedMedia
from shardwork.inference.media.audio.preprocess import AudioPreprocessor
from shardwork.inference.rows import RowInput
from shardwork.inference.settings import MediaLimits

def decode(files):
    stage = AudioPreprocessor(MediaLimits(), detect_speech=True)
    unit = stage.for_unit(None) if hasattr(stage, "for_unit") else stage
    items = [unit.encode(RowInput({}), file, 1 << 30)[0] for file in files]
    getattr(unit, "finish", bool)()
    return items

paths = sorted(pathlib.Path(sys.argv[1]).glob("*.flac"))
files = [EmbeddedMedia(path.read_bytes()) for path in paths]
decode(files[:1])
began = time.perf_counter()
items = decode(files)
speed = sum(item.seconds for item in items) / (time.perf_counter() - began)
print(json.dumps([speed, [item.tracks[0].speech.tolist() for item in items]]))
"""
_CALL_SECONDS = 300


class SleepingGpu:
    """Waits as long as a GPU of some speed would. It notes when, and whether it had a decoder."""

    def __init__(self, notes: str, speed: float) -> None:
        self._notes, self._speed = Path(notes), speed

    def __call__(self, batch: list[Any]) -> list[dict[str, Any]]:
        began = time.time()
        time.sleep(sum(map(len, batch)) / 16000 / self._speed)
        has_decoder = "shardwork.inference.media.audio.decoding" in sys.modules
        with self._notes.open("a") as notes:
            print(began, time.time(), int(has_decoder), file=notes)
        return [{"text": str(len(samples))} for samples in batch]


def write_calls(folder: Path, count: int, long_calls: int = 0) -> Path:
    """Five-minute calls in 8 kHz FLAC, each of other speech, and a few of half an hour."""
    folder.mkdir()
    clips = [soundfile.read(path)[0] for path in sorted((DATA / "speech").glob("*.flac"))]
    speech = soxr.resample(np.concatenate(clips), 16000, 8000).clip(-1, 1)
    for number in range(count):
        seconds = _CALL_SECONDS * (6 if number >= count - long_calls else 1)
        call = np.resize(np.roll(speech, 100_003 * number), seconds * 8000)
        soundfile.write(folder / f"{number:04}.flac", call, 8000)
    return folder


def cpu_stage(name: str, corpus: Path, earlier: Path, rounds: int) -> str:
    speeds: dict[Path, list[float]] = {earlier: [], ROOT: []}
    spans = {}
    for _ in range(rounds):
        for checkout in speeds:
            environment = {**os.environ, "PYTHONPATH": str(checkout), "OMP_NUM_THREADS": "1"}
            command = [sys.executable, "-c", _CPU_STAGE, corpus]
            printed = subprocess.check_output(command, cwd=checkout, env=environment, timeout=600)
            speed, spans[checkout] = json.loads(printed)
            speeds[checkout].append(speed)
    then, now = map(statistics.median, speeds.values())
    same = sum(one == other for one, other in zip(*spans.values(), strict=True))
    return (
        f"The CPU stage, {name}: {now:.0f}x real time a core against {then:.0f}x "
        f"({now / then:.2f}), with the same speech spans in {same} of {len(spans[ROOT])}"
    )


def sleeping_model(scratch: Path, calls: int, speed: float) -> str:
    notes, output = scratch / "notes", scratch / "output"
    corpus = write_calls(scratch / "calls", calls, long_calls=2)
    backend = {
        "class": "benchmarks.gpu_feeding:SleepingGpu",
        "options": {"notes": str(notes), "speed": speed},
    }
    job = {"task": "transcribe", "input": str(corpus), "output": str(output), "backend": backend}
    start = "import ray, shardwork; ray.init(num_gpus=1, include_dashboard=False); "
    measure([sys.executable, "-c", f"{start}shardwork.run({job!r})"])
    began, ended, had_decoder = np.loadtxt(notes).T
    rows = pq.read_table(output)
    return (
        f"{len(rows)} calls, a model at {speed:g}x real time: busy "
        f"{(ended - began).sum() / (ended[-1] - began[0]):.1%} of the {ended[-1] - began[0]:.0f} s "
        f"from its first call on, {'WITH a' if had_decoder.any() else 'with no'} decoder loaded"
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_feeding", description=__doc__)
    parser.add_argument("commit", help="whose CPU stage to compare with")
    parser.add_argument("--only", nargs="+", choices=("stage", "model"), default=("stage", "model"))
    parser.add_argument("--calls", type=int, default=250)
    parser.add_argument("--speed", type=float, default=800, help="the model's, in times real time")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        confine(scratch := Path(folder))
        print(machine())
        if "stage" in options.only:
            earlier = check_out(options.commit, scratch)
            print(cpu_stage("short clips", DATA / "speech", earlier, options.rounds), flush=True)
            calls = write_calls(scratch / "some calls", 10)
            print(cpu_stage("five-minute calls", calls, earlier, options.rounds), flush=True)
        if "model" in options.only:
            print(sleeping_model(scratch, options.calls, options.speed))


if __name__ == "__main__":
    main()
