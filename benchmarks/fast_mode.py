"""Prints what Whisper's fast mode costs in accuracy, by model and by kind of audio."""

import argparse
import os
import tempfile
from functools import partial
from pathlib import Path

from tests.support.loopback import DATA, confine


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.fast_mode", description=__doc__)
    sizes = [f"openai/whisper-{size}" for size in ("tiny", "base", "small")]
    parser.add_argument("--models", nargs="+", default=sizes)
    parser.add_argument("--data", type=Path, default=DATA, help="see docs/development.md")
    parser.add_argument("--every", type=int, default=1, help="take only every n-th English clip")
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        confine(Path(folder))
        os.environ["OMP_NUM_THREADS"] = "1"
        from benchmarks import contenders, corpora
        from benchmarks.race import race
        from benchmarks.scores import wer, wer_change

        english = corpora.clips(options.data / "speech")[options.every - 1 :: options.every]
        extra = corpora.clips(options.data / "speech-extra")
        kinds = {
            "English": english,
            "English, noise at 10 dB": list(map(corpora.in_noise, english)),
            "English, 8 kHz": list(map(corpora.by_telephone, english)),
            "Other languages": [clip for clip in extra if clip.language != "en"],
        }
        print("| Model | Audio | Clips | WER exact | WER fast | Change (95%) |")
        print("|---|---|---|---|---|---|")
        for model in options.models:
            ours = partial(contenders.our_speech, model, detect_speech=True)
            for kind, clips in kinds.items():
                laps = race({mode: partial(ours, mode) for mode in ("exact", "fast")}, clips, 16)
                exact, fast = laps["exact"], laps["fast"]
                rates = " | ".join(f"{wer(clips, lap.answers):.2f}" for lap in (exact, fast))
                change = wer_change(clips, exact.answers, fast.answers)
                cells = [model.rpartition("/")[2], kind, len(clips), rates, change]
                print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    main()
