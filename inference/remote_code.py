"""Speech models that bring their own Python code, through the transformers pipeline."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from transformers import pipeline

from shardwork.connectors.heartbeat import beat
from shardwork.inference.audio.recording import RATE
from shardwork.inference.speech import Heard, Window


class RemoteCodeRecognizer:
    window = 30 * RATE

    def __init__(self, folder: Path, device: torch.device, dtype: torch.dtype) -> None:
        self._pipeline: Any = pipeline(
            "automatic-speech-recognition",
            str(folder),
            device=device,
            dtype=dtype,
            trust_remote_code=True,
        )

    def __call__(self, batch: Sequence[Window]) -> list[Heard]:
        # One at a time, since padding changes what some architectures hear.
        return [self._hear(window) for window in batch]

    def _hear(self, window: Window) -> Heard:
        beat()
        whisper = self._pipeline.model.config.model_type == "whisper"
        language = window.voice.given
        given = {"language": language} if whisper and language else {}
        reply = self._pipeline({"raw": window.samples, "sampling_rate": RATE}, **given)
        return Heard(reply["text"].strip(), language)
