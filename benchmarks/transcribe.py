"""Times `shardwork transcribe` beside a tuned Ray Data script, each as a whole process.

The corpus is a folder of 16 kHz FLAC clips of English, up to 30 s each, with a manifest.jsonl
that gives each one's `audio` and `text`.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jiwer
import pyarrow.parquet as pq

from tests.loopback import DATA, ROOT, confine


def timed(command: list[str], output: Path) -> tuple[float, dict[str, str]]:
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


def copied(source: Path, corpus: Path, copies: int) -> dict[str, str]:
    """Fills the corpus, and gives the reference text of each id."""
    clips = [json.loads(line) for line in (source / "manifest.jsonl").read_text().splitlines()]
    references = {}
    for copy in range(copies):
        (corpus / str(copy)).mkdir(parents=True)
        for clip in clips:
            shutil.copyfile(source / clip["audio"], corpus / str(copy) / clip["audio"])
            references[f"{copy}/{clip['audio']}"] = clip["text"]
    return references


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--corpus", type=Path, default=DATA / "speech")
    parser.add_argument("--copies", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--model", default="openai/whisper-tiny")
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        confine(Path(folder))
        import ray.data  # noqa: F401
        from transformers import WhisperForConditionalGeneration, WhisperTokenizer

        # Neither side pays for the download, or for the first read of its libraries.
        WhisperForConditionalGeneration.from_pretrained(options.model)
        normalize = WhisperTokenizer.from_pretrained(options.model).normalize
        corpus, output = Path(folder, "corpus"), Path(folder, "output")
        references = copied(options.corpus, corpus, options.copies)
        paths = [str(corpus), str(output)]
        commands = {
            "script": [str(ROOT / "benchmarks/ray_data_script.py"), *paths, options.model],
            "shardwork": [
                *("-m", "shardwork", "transcribe", *paths),
                *("--model", options.model, "--language", "en"),
            ],
        }
        print(f"{len(references)} clips, {options.model}, {os.cpu_count()} cores")
        print("round  script s  shardwork s  ratio  identical  script WER  shardwork WER")
        ratios = []
        for number in range(options.rounds):
            # The order alternates, so that a drift in the machine's speed favours neither.
            order = sorted(commands, reverse=bool(number % 2))
            runs = {name: timed([sys.executable, *commands[name]], output) for name in order}
            (peer_seconds, theirs), (seconds, ours) = runs["script"], runs["shardwork"]
            same = sum(ours[key] == theirs[key] for key in references)
            truth = [normalize(text) for text in references.values()]
            peer_wer, wer = (
                100 * jiwer.wer(truth, [normalize(texts[key]) for key in references])
                for texts in (theirs, ours)
            )
            ratios.append(peer_seconds / seconds)
            print(
                f"{number + 1:5}  {peer_seconds:8.1f}  {seconds:11.1f}  {ratios[-1]:5.2f}  "
                f"{f'{same}/{len(references)}':>9}  {peer_wer:10.2f}  {wer:13.2f}",
                flush=True,
            )
        print(f"median ratio {statistics.median(ratios):.2f}")


if __name__ == "__main__":
    main()
