"""A benchmark of our Whisper against `generate` on random weights, on a GPU if there is one.

It needs only torch and transformers. Each clip is given a fixed number of tokens, as many as
speech of its length has, and `generate` runs each batch to its longest.
"""

import argparse
import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from transformers import WhisperConfig, WhisperFeatureExtractor, WhisperForConditionalGeneration

from shardwork.inference.media.audio.recording import RATE, Samples
from shardwork.inference.models.speech.whisper.features import LogMel
from shardwork.inference.models.speech.whisper.greedy import (
    SuppressedTokens,
    TokenSequence,
    greedy_decode,
)
from shardwork.inference.models.speech.whisper.network import WhisperDecoder, WhisperEncoder
from shardwork.inference.models.speech.whisper.padding_subsample import subsampled_layout
from shardwork.inference.models.speech.whisper.weights import WhisperWeights

# Width, encoder layers and decoder layers.
SIZES = {
    "tiny": (384, 4, 4),
    "small": (768, 12, 12),
    "turbo": (1280, 32, 4),
    "large": (1280, 32, 32),
}
END = 50257
START_SEQUENCE = [50258, 50259, 50359, 50363]
# Every special token, so that neither side stops early.
SUPPRESSED = list(range(END, 51865))

Run = Callable[[Sequence[Samples]], list[list[int]]]


class FixedLengthSequence(TokenSequence):
    """A sequence without loop detection, since random weights repeat themselves at once."""

    def add(self, token: int, log_prob: float) -> None:
        self.tokens.append(token)
        self.finished = len(self.tokens) >= self._max_tokens


def token_count(clip: Samples) -> int:
    """Return the typical number of tokens in speech of the clip's length."""
    return round(3.2 * len(clip) / RATE) + 1


def random_whisper(size: str) -> Any:
    width, encoder_layers, decoder_layers = SIZES[size]
    sides = {"encoder_layers": encoder_layers, "decoder_layers": decoder_layers}
    for side in ("encoder", "decoder"):
        sides |= {f"{side}_attention_heads": width // 64, f"{side}_ffn_dim": 4 * width}
    torch.manual_seed(0)
    config = WhisperConfig(d_model=width, eos_token_id=END, pad_token_id=END, **sides)
    # OpenAI's weights are float16 values too.
    return WhisperForConditionalGeneration(config).eval().half()


def generate_runner(model: Any) -> Run:
    extractor = WhisperFeatureExtractor()
    device = model.device

    def run(clips: Sequence[Samples]) -> list[list[int]]:
        inputs = extractor(list(clips), sampling_rate=RATE, return_tensors="pt", device=str(device))
        tokens = model.generate(
            inputs.input_features.to(device, model.dtype),
            decoder_input_ids=torch.tensor([START_SEQUENCE] * len(clips), device=device),
            max_new_tokens=max(map(token_count, clips)),
            suppress_tokens=SUPPRESSED,
            begin_suppress_tokens=[END],
        )
        return [row[: token_count(clip)] for row, clip in zip(tokens.tolist(), clips, strict=True)]

    return run


def our_runner(model: Any) -> Callable[..., list[list[int]]]:
    device = model.device
    config = model.config.to_dict()
    weights = WhisperWeights(model.state_dict(), device, model.dtype)
    features = LogMel(80, 3000, device)
    encoder, decoder = WhisperEncoder(weights, config), WhisperDecoder(weights, config)
    suppressed = SuppressedTokens(
        torch.tensor(SUPPRESSED, device=device), torch.tensor([END], device=device)
    )

    def run(clips: Sequence[Samples], *, fast: bool) -> list[list[int]]:
        layouts = [subsampled_layout(len(clip), 1500) for clip in clips] if fast else []
        sequences = [FixedLengthSequence(END, token_count(clip)) for clip in clips]
        prefix = torch.tensor([START_SEQUENCE] * len(clips), device=device)
        state = decoder.start(encoder(features(clips), layouts))
        greedy_decode(decoder, state, prefix, suppressed, sequences)
        return [sequence.tokens for sequence in sequences]

    return run


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.random_weights", description=__doc__
    )
    parser.add_argument("--size", choices=SIZES, default="small")
    parser.add_argument("--clips", type=int, default=512)
    parser.add_argument("--batch", type=int, default=128, help="the same for both sides")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()

    gpu = torch.cuda.is_available()
    model = random_whisper(options.size)
    model = model.cuda() if gpu else model.float()
    random = np.random.default_rng(0)
    seconds = np.sort(random.gamma(3, 2.5, options.clips).clip(1, 24))
    clips = [random.normal(0, 0.1, int(s * RATE)).astype(np.float32) for s in seconds]
    batches = [
        clips[first : first + options.batch] for first in range(0, len(clips), options.batch)
    ]
    ours = our_runner(model)
    runs = {
        "generate": generate_runner(model),
        "exact": partial(ours, fast=False),
        "fast": partial(ours, fast=True),
    }
    times: dict[str, list[float]] = {name: [] for name in runs}
    outputs = {}
    # The first round warms up. Each run ends by reading its tokens, so the device is idle after it.
    for _ in range(options.rounds + 1):
        for name, run in runs.items():
            start = time.perf_counter()
            outputs[name] = [tokens for batch in batches for tokens in run(batch)]
            times[name].append(time.perf_counter() - start)
    print(
        f"whisper-{options.size}, {model.dtype}, {torch.cuda.get_device_name() if gpu else 'CPU'}"
    )
    medians = {name: statistics.median(laps[1:]) for name, laps in times.items()}
    for name, median in medians.items():
        same = sum(a == b for a, b in zip(outputs[name], outputs["generate"], strict=True))
        ratio = medians["generate"] / median
        print(f"{name:9}{median:8.2f} s {ratio:5.2f}x  {same} of {len(clips)} rows as generate")


if __name__ == "__main__":
    main()
