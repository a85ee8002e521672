"""Our speech models beside transformers', on the same random weights and numbers of tokens.

Both get the clips sorted by length, and each side counts at the best of the batch sizes.
"""

import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from benchmarks.gpu import random_models
from shardwork.inference.media.audio.recording import RATE, Samples
from shardwork.inference.models.arithmetic import Arithmetic
from shardwork.inference.models.speech.parakeet.recognizer import ParakeetRecognizer
from shardwork.inference.models.speech.recognizer import (
    GPU_BATCHES_AT_ONCE,
    DecodeOptions,
    Hypothesis,
    Recognizer,
    Window,
)
from shardwork.inference.models.speech.whisper.greedy import TokenSequence
from shardwork.inference.models.speech.whisper.network import EncodedAudio
from shardwork.inference.models.speech.whisper.recognizer import WhisperRecognizer
from shardwork.inference.models.weights import Weights

# Width, encoder layers and decoder layers.
WHISPER_SIZES = {
    "tiny": (384, 4, 4),
    "small": (768, 12, 12),
    "turbo": (1280, 32, 4),
    "large": (1280, 32, 32),
}

Run = Callable[[Sequence[Samples]], list[str]]


class Field(NamedTuple):
    """What all sides of a race are given."""

    device: torch.device
    clips: list[Samples]
    batches: Sequence[int]
    rounds: int

    @property
    def arithmetic(self) -> Arithmetic:
        return Arithmetic(self.device, "float32" if self.device.type == "cpu" else "float16")


def random_clips(count: int) -> list[Samples]:
    """As long as read sentences are."""
    return random_models.tones(*np.sort(np.random.default_rng(0).gamma(3, 2.5, count).clip(1, 24)))


def _token_count(clip: Samples) -> int:
    """The typical number of tokens in speech of the clip's length."""
    return round(3.2 * len(clip) / RATE) + 1


class _FixedLengthSequence(TokenSequence):
    """A sequence without loop detection, since random weights repeat themselves at once."""

    def add(self, *step: float) -> None:
        self.tokens.append(int(step[0]))
        self._log_probs.append(step[1])
        self.places.append(int(step[2]))
        self.finished = self.reached_end = len(self.tokens) >= self._max_tokens


class _FixedLengthWhisper(WhisperRecognizer):
    """Gives each window the tokens that speech would have, and decodes none twice."""

    def _sequence(
        self, audio: EncodedAudio, window: Window, language: str, *, subsampled: bool
    ) -> TokenSequence:
        prefix = self._start_sequence(language)
        positions, tokens = audio.states.shape[1], _token_count(window.samples)
        return _FixedLengthSequence(audio, positions, prefix, self._end_token, tokens)

    def _is_unreliable(self, hypothesis: Hypothesis) -> bool:
        return False


def whisper(field: Field, size: str) -> Iterator[str]:
    model, checkpoint = random_models.whisper(*WHISPER_SIZES[size], words=51_857)
    # Neither side may stop early.
    suppressed = [*checkpoint.generation["suppress_tokens"], checkpoint.special_token("endoftext")]
    checkpoint.generation["suppress_tokens"] = suppressed
    weights = Weights(model.half().state_dict(), field.arithmetic)
    model, detokenize = model.to(field.device, field.arithmetic.dtype), checkpoint.detokenizer()

    def generate(clips: Sequence[Samples]) -> list[str]:
        features = random_models.whisper_features(clips, device=str(field.device))
        counts = list(map(_token_count, clips))
        tokens = model.generate(
            features.to(model.device, model.dtype),
            language="en",
            max_new_tokens=max(counts),
            suppress_tokens=suppressed,
        )
        return [detokenize(row[:n]).strip() for row, n in zip(tokens.tolist(), counts, strict=True)]

    def ours(batch: int, **options: Any) -> Recognizer:
        options = DecodeOptions(batch_size=batch, **options)
        return _FixedLengthWhisper.build(checkpoint, weights, options)

    sides = {
        "exact": ours,
        "exact, with word times": partial(ours, timestamps=True),
        "fast": partial(ours, fast=True),
    }
    return _race(field, f"whisper-{size}", generate, sides)


def parakeet(field: Field, layers: int) -> Iterator[str]:
    plain = dict.fromkeys(("attention_bias", "convolution_bias", "scale_input"), False)
    model, checkpoint = random_models.parakeet(
        "TDT", 8192, 640, num_hidden_layers=layers, num_mel_bins=128, **plain
    )
    # Both sides skip two frames at each step, which is about what speech makes them do.
    model.joint.head.bias.data[checkpoint.blank + 3] = 100
    weights = Weights(model.half().state_dict(), field.arithmetic)
    model = model.to(field.device, field.arithmetic.dtype)

    def generate(clips: Sequence[Samples]) -> list[str]:
        output = model.generate(**random_models.parakeet_inputs(model, clips))
        # A row that has ended goes on until its batch has.
        steps = [1 + -(-len(clip) // 160 // 16) for clip in clips]
        rows = zip(output.sequences.tolist(), steps, strict=True)
        return [checkpoint.tokenizer.decode(row[:count]) for row, count in rows]

    def ours(batch: int) -> Recognizer:
        return ParakeetRecognizer(
            checkpoint, weights, DecodeOptions(batch_size=batch, timestamps=True)
        )

    return _race(field, "Parakeet TDT", generate, {"with word times": ours})


def _race(
    field: Field, name: str, generate: Run, sides: dict[str, Callable[[int], Recognizer]]
) -> Iterator[str]:
    def time_ours(build: Callable[[int], Recognizer], batch: int) -> tuple[float, list[str]]:
        recognizer = build(batch)

        def run(clips: Sequence[Samples]) -> list[str]:
            return [one.text for one in recognizer(random_models.windows(clips, "en"))]

        return _timed(field, run, batch * GPU_BATCHES_AT_ONCE)

    audio = sum(map(len, field.clips)) / RATE
    theirs, expected = min(_timed(field, generate, batch) for batch in field.batches)
    yield f"{name}, transformers: {audio / theirs:,.0f}x real time"
    for side, build in sides.items():
        seconds, texts = min(time_ours(build, batch) for batch in field.batches)
        same = sum(map(str.__eq__, texts, expected))
        yield (
            f"{name}, {side}: {audio / seconds:,.0f}x real time, {theirs / seconds:.2f}x "
            f"transformers, {same} of {len(texts)} identical"
        )


@torch.inference_mode()
def _timed(field: Field, run: Run, batch: int) -> tuple[float, list[str]]:
    """The first round warms up. Each ends by reading its tokens, so the device is idle after it."""
    laps = []
    for _ in range(field.rounds + 1):
        began = time.perf_counter()
        starts = range(0, len(field.clips), batch)
        texts = [text for start in starts for text in run(field.clips[start : start + batch])]
        laps.append(time.perf_counter() - began)
    return statistics.median(laps[1:]), texts
