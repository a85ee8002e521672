"""Times our Whisper beside `generate` on random weights, on a GPU if there is one.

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
from shardwork.inference.models.whisper.features import LogMel
from shardwork.inference.models.whisper.greedy import Banned, Draft, greedy
from shardwork.inference.models.whisper.network import Decoder, Encoder
from shardwork.inference.models.whisper.padding_subsample import thinned
from shardwork.inference.models.whisper.weights import Weights

# Width, encoder layers and decoder layers.
SIZES = {
    "tiny": (384, 4, 4),
    "small": (768, 12, 12),
    "turbo": (1280, 32, 4),
    "large": (1280, 32, 32),
}
END, OPENING = 50257, [50258, 50259, 50359, 50363]
# Every special token, so that neither side stops early.
BANNED = list(range(END, 51865))

Run = Callable[[Sequence[Samples]], list[list[int]]]


class FixedDraft(Draft):
    """Random weights repeat themselves at once, which must not end the row."""

    def add(self, token: int, log_odds: float) -> None:
        self.tokens.append(token)
        self.open = len(self.tokens) < self._room


def length(clip: Samples) -> int:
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


def stock(model: Any) -> Run:
    extractor, device = WhisperFeatureExtractor(), model.device

    def run(clips: Sequence[Samples]) -> list[list[int]]:
        given = extractor(list(clips), sampling_rate=RATE, return_tensors="pt", device=str(device))
        tokens = model.generate(
            given.input_features.to(device, model.dtype),
            decoder_input_ids=torch.tensor([OPENING] * len(clips), device=device),
            max_new_tokens=max(map(length, clips)),
            suppress_tokens=BANNED,
            begin_suppress_tokens=[END],
        )
        return [row[: length(clip)] for row, clip in zip(tokens.tolist(), clips, strict=True)]

    return run


def ours(model: Any) -> Callable[[bool, Sequence[Samples]], list[list[int]]]:
    device, config = model.device, model.config.to_dict()
    weights = Weights(model.state_dict(), device, model.dtype)
    features = LogMel(80, 3000, device)
    encoder, decoder = Encoder(weights, config), Decoder(weights, config)
    banned = Banned(torch.tensor(BANNED, device=device), torch.tensor([END], device=device))

    def run(fast: bool, clips: Sequence[Samples]) -> list[list[int]]:
        layouts = [thinned(len(clip), 1500) for clip in clips] if fast else []
        drafts = [FixedDraft(END, length(clip)) for clip in clips]
        opening = torch.tensor([OPENING] * len(clips), device=device)
        greedy(decoder, decoder.start(encoder(features(clips), layouts)), opening, banned, drafts)
        return [draft.tokens for draft in drafts]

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
    model = random_whisper(options.size).to(*(["cuda"] if gpu else ["cpu", torch.float32]))
    random = np.random.default_rng(0)
    seconds = np.sort(random.gamma(3, 2.5, options.clips).clip(1, 24))
    clips = [random.normal(0, 0.1, int(s * RATE)).astype(np.float32) for s in seconds]
    batches = [clips[at : at + options.batch] for at in range(0, len(clips), options.batch)]
    own = ours(model)
    runs = {"generate": stock(model), "exact": partial(own, False), "fast": partial(own, True)}
    times: dict[str, list[float]] = {name: [] for name in runs}
    said = {}
    # The first round warms up. Each run ends by reading its tokens, so the device is idle after it.
    for _ in range(options.rounds + 1):
        for name, run in runs.items():
            began = time.perf_counter()
            said[name] = [tokens for batch in batches for tokens in run(batch)]
            times[name].append(time.perf_counter() - began)
    print(
        f"whisper-{options.size}, {model.dtype}, {torch.cuda.get_device_name() if gpu else 'CPU'}"
    )
    medians = {name: statistics.median(laps[1:]) for name, laps in times.items()}
    for name, median in medians.items():
        same = sum(a == b for a, b in zip(said[name], said["generate"], strict=True))
        ratio = medians["generate"] / median
        print(f"{name:9}{median:8.2f} s {ratio:5.2f}x  {same} of {len(clips)} rows as generate")


if __name__ == "__main__":
    main()
