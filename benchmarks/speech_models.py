"""Prints each speech model's error rate, speed and memory, for users to choose by."""

import argparse
import os
import tempfile
from functools import partial
from pathlib import Path

from tests.support.loopback import DATA, confine

MODELS = (
    "nvidia/parakeet-tdt-0.6b-v3",
    "nvidia/parakeet-ctc-0.6b",
    "openai/whisper-small",
    "openai/whisper-tiny",
)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speech_models", description=__doc__)
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument(
        "--modes", nargs="+", default=["exact", "fast"], help="or a precision for fast mode: int8"
    )
    parser.add_argument("--data", type=Path, default=DATA, help="see docs/development.md")
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        confine(Path(folder))
        os.environ["OMP_NUM_THREADS"] = "1"
        from benchmarks import contenders, corpora
        from benchmarks.race import machine, race
        from benchmarks.scores import wer

        clips = corpora.clips(options.data / "speech")
        audio = sum(len(clip.samples) for clip in clips) / 16000
        print(f"{machine()}\n\n| Model | Mode | WER | Times real time a core | Memory a worker |")
        print("|---|---|---|---|---|")
        for model in options.models:
            for mode in options.modes:
                given = (
                    {"mode": mode}
                    if mode in ("exact", "fast")
                    else {"mode": "fast", "precision": mode}
                )
                (lap,) = race(
                    {"": partial(contenders.our_speech, model, **given)}, clips, 32
                ).values()
                figures = f"{wer(clips, lap.answers):.2f} | {audio / lap.seconds:.1f}"
                print(f"| {model} | {mode} | {figures} | {lap.memory / 1e9:.1f} GB |", flush=True)


if __name__ == "__main__":
    main()
