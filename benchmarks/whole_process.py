"""Times Shardwork on each executor beside a tuned Ray Data script, each as a whole process."""

import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq

from benchmarks import corpora
from benchmarks.scores import Result, identical, mean_ap, wer_beside
from shardwork.inference.tasks.detect import DEFAULT_DETECTOR
from tests.support.loopback import ROOT

_EXECUTORS = ("local", "ray")
_PEER = "Ray Data script"
_THRESHOLD = 0.05


def speech(data: Path, model: str, scratch: Path, rounds: int) -> Iterator[Result]:
    from transformers import WhisperForConditionalGeneration

    # No side pays for the download.
    WhisperForConditionalGeneration.from_pretrained(model)
    corpus, output = data / "speech", scratch / "output"
    clips = corpora.clips(corpus)
    ours = ["shardwork", "transcribe", corpus, output, "--model", model, "--language", "en"]
    commands = {_PEER: ["benchmarks.ray_data_script", corpus, output, model]}
    for mode in ("fast", "exact"):
        commands |= _on_each_executor(f"Whisper {mode}", [*ours, "--mode", mode])
    seconds, said = race_processes(commands, output, "text", rounds)
    texts = {name: [by_id[clip.name] for clip in clips] for name, by_id in said.items()}
    theirs = texts.pop(_PEER)
    for name, mine in texts.items():
        if "fast" in name:
            accuracy = wer_beside(clips, theirs, mine)
        else:
            accuracy = f"{identical(mine, theirs)} to `generate`"
        yield Result(name, _PEER, seconds[name], seconds[_PEER], accuracy)


def detection(data: Path, scratch: Path, rounds: int) -> Iterator[Result]:
    from benchmarks.contenders import detection_pipeline

    detection_pipeline(DEFAULT_DETECTOR, _THRESHOLD)
    corpus, output = data / "detection/images", scratch / "output"
    ours = ["shardwork", "detect", corpus, output, "--threshold", _THRESHOLD]
    commands = {
        _PEER: ["benchmarks.ray_detection_script", corpus, output, DEFAULT_DETECTOR, _THRESHOLD],
        **_on_each_executor("DETR exact", ours),
    }
    seconds, found = race_processes(commands, output, "detections", rounds)
    truth = data / "detection/annotations.json"
    scores = {name: mean_ap(truth, by_id) for name, by_id in found.items()}
    theirs = scores.pop(_PEER)
    for name, score in scores.items():
        accuracy = f"mAP {score:.1f} against {theirs:.1f}"
        yield Result(name, _PEER, seconds[name], seconds[_PEER], accuracy)


def _on_each_executor(work: str, command: list[Any]) -> dict[str, list[Any]]:
    return {
        f"{work}, whole process, {executor}": [*command, f"--set=resources.executor={executor}"]
        for executor in _EXECUTORS
    }


def race_processes(
    commands: Mapping[str, Sequence[object]], output: Path, column: str, rounds: int
) -> tuple[dict[str, float], dict[str, dict[str, Any]]]:
    """Each module's median seconds, and its answers by id."""
    # No side pays for the first read of Ray's files.
    import ray.data  # noqa: F401

    times: dict[str, list[float]] = {name: [] for name in commands}
    answers = {}
    for number in range(rounds):
        # The order alternates, so that a drift in the machine's speed favours none.
        for name in list(commands)[:: -1 if number % 2 else 1]:
            command = [sys.executable, "-m", *map(str, commands[name])]
            seconds, answers[name] = _timed(command, output, column)
            print(f"Round {number + 1}, {name}: {seconds:.1f} s", file=sys.stderr)
            times[name].append(seconds)
    return {name: statistics.median(seconds) for name, seconds in times.items()}, answers


def _timed(command: list[str], output: Path, column: str) -> tuple[float, dict[str, Any]]:
    began = time.perf_counter()
    ended = subprocess.run(command, capture_output=True, text=True, timeout=3600, cwd=ROOT)
    seconds = time.perf_counter() - began
    if ended.returncode:
        sys.exit(ended.stdout + ended.stderr)
    rows = pq.read_table(output, columns=["id", column]).to_pylist()
    shutil.rmtree(output)
    if len({row["id"] for row in rows}) != len(rows):
        sys.exit(f"{command} wrote a row twice.")
    return seconds, {row["id"]: row[column] for row in rows}
