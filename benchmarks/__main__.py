"""Prints Shardwork's speed as ratios to peers in the same run, with the accuracy beside each."""

import argparse
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from tests.support.loopback import DATA, confine

if TYPE_CHECKING:
    from benchmarks.scores import Result

PARTS = (
    "process",
    "detection-process",
    "clips",
    "long",
    "wav2vec2",
    "detection",
    "parakeet",
    "parakeet-int8",
    "parakeet-process",
    "embed",
    "embed-process",
    "classify",
)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--data", type=Path, default=DATA, help="see docs/development.md")
    parser.add_argument("--model", default="openai/whisper-tiny", help="the Whisper model")
    parser.add_argument("--rounds", type=int, default=1, help="of the whole processes")
    parser.add_argument("--chart", type=Path, help="an SVG or PNG file to draw the ratios in")
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        scratch, data = Path(folder), options.data.resolve()
        confine(scratch)
        os.environ["OMP_NUM_THREADS"] = "1"
        from benchmarks import encoders, model_time, whole_process
        from benchmarks.parakeet import races
        from benchmarks.race import machine

        parts = {
            "process": whole_process.speech(data, options.model, scratch, options.rounds),
            "detection-process": whole_process.detection(data, scratch, options.rounds),
            "clips": model_time.short_clips(data, options.model, scratch),
            "long": model_time.long_recordings(data, options.model, scratch),
            "wav2vec2": model_time.wav2vec2(data),
            "detection": model_time.detection(data),
            "parakeet": races.beside_transformers(data),
            "parakeet-int8": races.beside_int8(data, scratch),
            "parakeet-process": races.whole_process(data, scratch, options.rounds),
            "embed": encoders.embeddings(data),
            "embed-process": encoders.whole_process(data, scratch),
            "classify": encoders.labels(data),
        }
        print(machine(), end="\n\n")
        print("| Work | Beside | Shardwork | Peer | Ratio | Accuracy |\n|---|---|---|---|---|---|")
        results = []
        for result in (result for name in options.only for result in parts[name]):
            times = f"{result.seconds:.1f} s | {result.peer_seconds:.1f} s | **{result.ratio:.2f}**"
            print(f"| {result.work} | {result.beside} | {times} | {result.accuracy} |", flush=True)
            results.append(result)
        if options.chart:
            draw(results, options.chart)


def draw(results: Sequence["Result"], path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure((7.5, 0.8 + 0.5 * len(results)), layout="constrained")
    axes = figure.subplots()
    labels = [f"{result.work}\nbeside: {result.beside}" for result in results]
    bars = axes.barh(labels, [result.ratio for result in results], 0.6, color="#2b6cb0")
    axes.bar_label(bars, fmt="%.2fx", padding=4)
    axes.axvline(1, color="#222222", linestyle="--", linewidth=1)
    axes.set_xlabel("Times as fast as the peer (dashed: the same speed)")
    axes.tick_params(axis="y", length=0, labelsize=9)
    axes.invert_yaxis()
    axes.margins(x=0.1)
    axes.spines[["top", "right"]].set_visible(False)
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


if __name__ == "__main__":
    main()
