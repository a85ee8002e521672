"""Times `shardwork transcribe` beside a tuned Ray Data script, each as a whole process."""

import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import pyarrow.parquet as pq

from benchmarks import corpora
from benchmarks.scores import Result, identical, wer_beside

_COPIES = 2


def whole_process(data: Path, model: str, scratch: Path, rounds: int) -> Iterator[Result]:
    import ray.data  # noqa: F401
    from transformers import WhisperForConditionalGeneration

    # Neither side pays for the download, or for the first read of its libraries.
    WhisperForConditionalGeneration.from_pretrained(model)
    clips = corpora.clips(data / "speech")
    corpus, output = scratch / "corpus", scratch / "output"
    for copy in range(_COPIES):
        (corpus / str(copy)).mkdir(parents=True)
        for clip in clips:
            shutil.copyfile(data / "speech" / clip.name, corpus / str(copy) / clip.name)
    ids = [f"{copy}/{clip.name}" for copy in range(_COPIES) for clip in clips]
    ours = ["-m", "shardwork", "transcribe", corpus, output, "--model", model, "--language", "en"]
    commands = {
        "fast": [*ours, "--mode", "fast"],
        "script": [Path(__file__).with_name("ray_data_script.py"), corpus, output, model],
        "exact": ours,
    }
    times: dict[str, list[float]] = {name: [] for name in commands}
    texts = {}
    for number in range(rounds):
        # The order alternates, so that a drift in the machine's speed favours none.
        for name in list(commands)[:: -1 if number % 2 else 1]:
            seconds, said = _timed([sys.executable, *map(str, commands[name])], output)
            print(f"Round {number + 1}, {name}: {seconds:.1f} s", file=sys.stderr)
            times[name].append(seconds)
            texts[name] = [said[id] for id in ids]
    # The copies are no independent evidence, so the accuracy is from one of them.
    theirs, fast, exact = (texts[name][: len(clips)] for name in ("script", "fast", "exact"))
    accuracy = {
        "fast": wer_beside(clips, theirs, fast),
        "exact": f"{identical(exact, theirs)} to `generate`",
    }
    for mode, words in accuracy.items():
        seconds, peer_seconds = (statistics.median(times[name]) for name in (mode, "script"))
        yield Result(
            f"Whisper {mode}, whole process", "Ray Data script", seconds, peer_seconds, words
        )


def _timed(command: list[str], output: Path) -> tuple[float, dict[str, str]]:
    began = time.perf_counter()
    ended = subprocess.run(command, capture_output=True, text=True, timeout=3600, check=False)
    seconds = time.perf_counter() - began
    if ended.returncode:
        sys.exit(ended.stdout + ended.stderr)
    rows = pq.read_table(output, columns=["id", "text"]).to_pylist()
    shutil.rmtree(output)
    if len({row["id"] for row in rows}) != len(rows):
        sys.exit(f"{command} wrote a row twice.")
    return seconds, {row["id"]: row["text"] for row in rows}
