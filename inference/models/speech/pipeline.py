"""Speech recognition through the transformers pipeline."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import soxr
import torch

from shardwork.connectors.errors import SetupError, describe
from shardwork.connectors.heartbeat import beat
from shardwork.inference.media.audio.recording import RATE
from shardwork.inference.models.speech.recognizer import (
    DecodeOptions,
    Hypothesis,
    LanguageTracker,
    Window,
    Word,
)
from shardwork.inference.models.speech.repeats import find_loop_start
from shardwork.inference.models.speech.whisper.checkpoint import WhisperCheckpoint

_MIN_SAMPLES = RATE // 10


class PipelineRecognizer:
    """The recognizer for any other architecture, and for Whisper beyond greedy decoding."""

    window = 30 * RATE

    def __init__(
        self,
        pipeline: Any,
        options: DecodeOptions,
        generate: Mapping[str, Any],
        whisper: WhisperCheckpoint | None,
    ) -> None:
        self._pipeline = pipeline
        self._whisper = whisper
        self._timestamps = options.timestamps and bool(whisper or pipeline.type == "ctc")
        # The pipeline's own default is five beams.
        self._generate: dict[str, Any] = {"num_beams": 1} if pipeline.model.can_generate() else {}
        self._generate |= generate
        if whisper and whisper.multilingual:
            self._generate["task"] = "translate" if options.translate else "transcribe"
        prompt = whisper.prompt_tokens(options.prompt) if whisper else []
        if prompt:
            self._generate["prompt_ids"] = torch.tensor(prompt, device=pipeline.device)
        if whisper and self._timestamps:
            pipeline.model.generation_config.alignment_heads = whisper.alignment_heads
        if generate:
            self._check_generate_arguments()

    def __call__(self, batch: Sequence[Window]) -> list[Hypothesis]:
        # One at a time, since padding changes some architectures' output.
        return [self._recognize(window) for window in batch]

    def _check_generate_arguments(self) -> None:
        """Transcribe silence, so that a bad `generate` argument fails the setup and not a row."""
        try:
            self._recognize(Window(np.zeros(RATE, np.float32), LanguageTracker(None)))
        except (ValueError, TypeError, AttributeError) as error:
            raise SetupError(f"backend.generate: {describe(error)}") from error

    def _recognize(self, window: Window) -> Hypothesis:
        beat()
        if len(window.samples) < _MIN_SAMPLES:
            return Hypothesis("", window.tracker.requested)
        rate = self._pipeline.feature_extractor.sampling_rate
        samples = window.samples if rate == RATE else soxr.resample(window.samples, RATE, rate)
        language = window.tracker.requested
        generate = dict(self._generate)
        if self._whisper:
            language = self._language(window, self._whisper)
            if self._whisper.multilingual:
                generate["language"] = self._whisper.language_name(language)
        output = self._pipeline(
            {"raw": samples, "sampling_rate": rate},
            generate_kwargs=generate,
            return_timestamps="word" if self._timestamps else None,
        )
        words = None
        if self._timestamps:
            seconds = len(window.samples) / RATE
            words = [self._word(chunk, seconds) for chunk in output["chunks"]]
        return _truncate_loop(Hypothesis(output["text"].strip(), language, words=words))

    def _language(self, window: Window, whisper: WhisperCheckpoint) -> str:
        """Return the window's language: the requested one, the model's own, or else detected."""
        if code := window.tracker.requested or whisper.tuned_language:
            whisper.require_language(code)
            return code
        if not whisper.multilingual:
            return "en"
        model = self._pipeline.model
        extractor = self._pipeline.feature_extractor
        features = extractor(window.samples, sampling_rate=RATE, return_tensors="pt").input_features
        token = int(model.detect_language(features.to(model.device, model.dtype)))
        return next(
            code for code, language_token in whisper.languages.items() if language_token == token
        )

    def _word(self, chunk: dict[str, Any], seconds: float) -> Word:
        start, end = (
            seconds if time is None else min(time, seconds) for time in chunk["timestamp"]
        )
        text = chunk["text"] if self._whisper else f" {chunk['text']}"
        return Word(start, max(start, end), text)


def _truncate_loop(hypothesis: Hypothesis) -> Hypothesis:
    """If the text has a repetition loop, drop everything after its first repetition."""
    words = hypothesis.words
    if words:
        texts = [word.text for word in words]
    else:
        texts = [f" {word}" for word in hypothesis.text.split()]
    end = find_loop_start(texts)
    if end is None:
        return hypothesis
    if words:
        words = words[:end]
    return hypothesis._replace(text="".join(texts[:end]).strip(), words=words, looped=True)
