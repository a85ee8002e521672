"""Prints how a model does on conversations in which every second voice is 18 dB quieter.

Their error rate stands beside that of the same turns one by one. With the true turns given as the
diarization, it also prints the share of words that get the right speaker.
"""

import argparse
import os
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jiwer

from tests.support.loopback import DATA, confine

if TYPE_CHECKING:
    from benchmarks.corpora import Conversation

MODELS = ("openai/whisper-tiny", "openai/whisper-small", "nvidia/parakeet-tdt-0.6b-v3")


def right_speakers(conversation: "Conversation", row: dict[str, Any]) -> tuple[int, int]:
    """Of the words that match the reference, how many have its speaker, and how many there are."""
    from shardwork.inference.normalizers import normalize
    from shardwork.inference.steps.speaker_turns import Turn, with_speakers

    turns = [Turn(start, end, str(n % 2)) for n, (start, end, _) in enumerate(conversation.turns)]
    truth = [
        (one.speaker, clip.text) for one, (*_, clip) in zip(turns, conversation.turns, strict=True)
    ]
    said = [(one["speaker"], one["text"]) for one in with_speakers(row["segments"], turns)]
    expected, found = (
        [(speaker, word) for speaker, text in side for word in normalize(text, "basic").split()]
        for side in (truth, said)
    )
    texts = (" ".join(word for _, word in side) for side in (expected, found))
    matches = [
        expected[run.ref_start_idx + at][0] == found[run.hyp_start_idx + at][0]
        for run in jiwer.process_words(*texts).alignments[0]
        if run.type == "equal"
        for at in range(run.ref_end_idx - run.ref_start_idx)
    ]
    return sum(matches), len(matches)


def _line(model: str, mode: str, conversations: Sequence["Conversation"]) -> str:
    from benchmarks import contenders
    from benchmarks.race import race
    from benchmarks.scores import wer

    wholes = [conversation.whole for conversation in conversations]
    turns = [clip for conversation in conversations for *_, clip in conversation.turns]
    load = partial(contenders.our_rows, model, mode, detect_speech=True, timestamps="words")
    alone, joined = (race({"": load}, clips, 8)[""].answers for clips in (turns, wholes))
    apart, together = (
        wer(clips, [row["text"] for row in rows])
        for clips, rows in ((turns, alone), (wholes, joined))
    )
    right, words = map(sum, zip(*map(right_speakers, conversations, joined), strict=True))
    figures = f"{apart:.2f} | {together:.2f} | {together - apart:+.2f} | {right / words:.1%}"
    return f"| {model} | {mode} | {figures} |"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.conversations", description=__doc__)
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--modes", nargs="+", default=["exact", "fast"])
    parser.add_argument("--seed", type=int, default=1, help="of the clips' order")
    parser.add_argument("--data", type=Path, default=DATA, help="see docs/development.md")
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        confine(Path(folder))
        os.environ["OMP_NUM_THREADS"] = "1"
        from benchmarks import corpora
        from benchmarks.race import machine

        conversations = corpora.conversations(options.data, seed=options.seed)
        print(machine(), end="\n\n")
        print("| Model | Mode | WER one by one | In conversation | Change | Right speaker |")
        print("|---|---|---|---|---|---|")
        for model in options.models:
            for mode in options.modes:
                print(_line(model, mode, conversations), flush=True)


if __name__ == "__main__":
    main()
