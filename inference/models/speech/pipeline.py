"""Speech recognition through the transformers pipeline."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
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
        self._batch_size = options.batch_size if whisper and pipeline.device.type != "cpu" else 1
        self._generate: dict[str, Any] = {}
        if pipeline.model.can_generate():
            # The pipeline's own default is five beams.
            self._generate["num_beams"] = pipeline.model.generation_config.num_beams or 1
        self._generate |= generate
        if whisper and whisper.multilingual:
            translates = options.translate or whisper.translates
            self._generate["task"] = "translate" if translates else "transcribe"
        prompt = whisper.prompt_tokens(options.prompt) if whisper else []
        if prompt:
            self._generate["prompt_ids"] = torch.tensor(prompt, device=pipeline.device)
        if whisper and self._timestamps:
            pipeline.model.generation_config.alignment_heads = whisper.alignment_heads
        if generate:
            self._check_generate_arguments()

    def __call__(self, batch: Sequence[Window]) -> list[Hypothesis]:
        """Only Whisper is batched, by language, since padding changes other models' output."""
        hypotheses = [Hypothesis("", window.tracker.requested) for window in batch]
        by_language: dict[str | None, list[int]] = defaultdict(list)
        for row, window in enumerate(batch):
            if len(window.samples) >= _MIN_SAMPLES:
                by_language[self._language(window)].append(row)
        for language, rows in by_language.items():
            for start in range(0, len(rows), self._batch_size):
                group = rows[start : start + self._batch_size]
                outputs = self._run([batch[row] for row in group], language)
                for row, output in zip(group, outputs, strict=True):
                    hypotheses[row] = self._hypothesis(batch[row], language, output)
        return hypotheses

    def _check_generate_arguments(self) -> None:
        """Transcribe silence, so that a bad `generate` argument fails the setup and not a row."""
        try:
            self([Window(np.zeros(RATE, np.float32), LanguageTracker(None))])
        except (ValueError, TypeError, AttributeError) as error:
            raise SetupError(f"backend.generate: {describe(error)}") from error

    def _run(self, windows: Sequence[Window], language: str | None) -> list[dict[str, Any]]:
        beat()
        rate = self._pipeline.feature_extractor.sampling_rate
        clips = [window.samples for window in windows]
        if rate != RATE:
            import soxr

            clips = [soxr.resample(clip, RATE, rate) for clip in clips]
        generate = dict(self._generate)
        if language and self._whisper and self._whisper.multilingual:
            generate["language"] = self._whisper.language_name(language)
        outputs: list[dict[str, Any]] = self._pipeline(
            [{"raw": np.array(clip), "sampling_rate": rate} for clip in clips],
            batch_size=len(clips),
            generate_kwargs=generate,
            return_timestamps="word" if self._timestamps else None,
        )
        return outputs

    def _hypothesis(
        self, window: Window, language: str | None, output: dict[str, Any]
    ) -> Hypothesis:
        words = None
        if self._timestamps:
            seconds = len(window.samples) / RATE
            words = [self._word(chunk, seconds) for chunk in output["chunks"]]
        return _truncate_loop(Hypothesis(output["text"].strip(), language, words=words))

    def _language(self, window: Window) -> str | None:
        """Return the window's language: the requested one, the model's own, or else detected."""
        if not (whisper := self._whisper):
            return window.tracker.requested
        if code := window.tracker.requested or whisper.tuned_language:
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
