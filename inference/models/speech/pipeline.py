"""Any other speech model, and Whisper beyond greedy decoding, through the transformers pipeline."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import soxr
import torch

from shardwork.connectors.errors import SetupError, describe
from shardwork.connectors.heartbeat import beat
from shardwork.inference.media.audio.recording import RATE
from shardwork.inference.models.speech.recognizer import (
    Asked,
    Hypothesis,
    LanguageTracker,
    Window,
    Word,
)
from shardwork.inference.models.speech.repeats import loop_from
from shardwork.inference.models.whisper.checkpoint import Checkpoint

_SHORTEST = RATE // 10


class StockRecognizer:
    window = 30 * RATE

    def __init__(
        self, pipeline: Any, asked: Asked, generate: Mapping[str, Any], whisper: Checkpoint | None
    ) -> None:
        self._pipeline, self._whisper = pipeline, whisper
        self._timed = asked.timed and bool(whisper or pipeline.type == "ctc")
        # The pipeline's own default is five beams.
        self._generate: dict[str, Any] = {"num_beams": 1} if pipeline.model.can_generate() else {}
        self._generate |= generate
        if whisper and whisper.multilingual:
            self._generate["task"] = "translate" if asked.translate else "transcribe"
        if whisper and (prompt := whisper.prompt_tokens(asked.prompt)):
            self._generate["prompt_ids"] = torch.tensor(prompt, device=pipeline.device)
        if whisper and self._timed:
            pipeline.model.generation_config.alignment_heads = whisper.alignment_heads
        if generate:
            self._try_arguments()

    def __call__(self, batch: Sequence[Window]) -> list[Hypothesis]:
        # One at a time, since padding changes what some architectures hear.
        return [self._hear(window) for window in batch]

    def _try_arguments(self) -> None:
        """Only a call shows whether `generate` takes them, and no row should pay for that."""
        try:
            self._hear(Window(np.zeros(RATE, np.float32), LanguageTracker(None)))
        except (ValueError, TypeError, AttributeError) as error:
            raise SetupError(f"backend.generate: {describe(error)}") from error

    def _hear(self, window: Window) -> Hypothesis:
        beat()
        if len(window.samples) < _SHORTEST:
            return Hypothesis("", window.voice.given)
        rate = self._pipeline.feature_extractor.sampling_rate
        samples = window.samples if rate == RATE else soxr.resample(window.samples, RATE, rate)
        language, generate = window.voice.given, dict(self._generate)
        if self._whisper:
            language = self._language(window, self._whisper)
            if self._whisper.multilingual:
                generate["language"] = self._whisper.language_name(language)
        reply = self._pipeline(
            {"raw": samples, "sampling_rate": rate},
            generate_kwargs=generate,
            return_timestamps="word" if self._timed else None,
        )
        seconds, text = len(window.samples) / RATE, reply["text"].strip()
        words = [self._word(chunk, seconds) for chunk in reply["chunks"]] if self._timed else None
        pieces = [word.text for word in words] if words else [f" {word}" for word in text.split()]
        if (cut := loop_from(pieces)) is not None:
            text, words = "".join(pieces[:cut]).strip(), words and words[:cut]
        return Hypothesis(text, language, derailed=cut is not None, words=words)

    def _language(self, window: Window, whisper: Checkpoint) -> str:
        if code := window.voice.given or whisper.tuned_language:
            whisper.require_language(code)
            return code
        if not whisper.multilingual:
            return "en"
        model, extractor = self._pipeline.model, self._pipeline.feature_extractor
        features = extractor(window.samples, sampling_rate=RATE, return_tensors="pt").input_features
        token = int(model.detect_language(features.to(model.device, model.dtype)))
        return next(code for code, known in whisper.languages.items() if known == token)

    def _word(self, chunk: dict[str, Any], seconds: float) -> Word:
        start, end = (seconds if at is None else min(at, seconds) for at in chunk["timestamp"])
        return Word(start, max(start, end), chunk["text"] if self._whisper else f" {chunk['text']}")
