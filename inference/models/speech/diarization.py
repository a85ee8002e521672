"""Speaker diarization with a transformers model that scores each frame for each speaker."""

from pathlib import Path

import numpy as np
import torch
from transformers import AutoFeatureExtractor, AutoModelForAudioFrameClassification

from shardwork.connectors.errors import RowError, SetupError
from shardwork.connectors.heartbeat import beat
from shardwork.inference.media.audio.recording import RATE, Samples
from shardwork.inference.models.pretrained import load_pretrained

_MIN_SAMPLES = RATE // 4
# Attention over a whole recording takes memory by the square of its length.
_MAX_SECONDS_IN_ONE_PASS = 120


class Diarizer:
    """Gives the model a recording whole, so that a speaker keeps one label throughout.

    Nemotron's goes through it in chunks, and carries a cache of the speakers from one to the next.
    """

    def __init__(self, folder: Path, threads: int, gpu: bool) -> None:
        torch.set_num_threads(threads)
        device = torch.device("cuda:0" if gpu and torch.cuda.is_available() else "cpu")
        self._model = load_pretrained(
            AutoModelForAudioFrameClassification, folder, device, torch.float32
        )
        self._extractor = AutoFeatureExtractor.from_pretrained(folder, trust_remote_code=False)
        if self._extractor.sampling_rate != RATE:
            raise SetupError(f"backend.model: it must take audio at {RATE} Hz.")
        self._has_speaker_cache = hasattr(self._model.config, "streaming_config")
        self._model.base_model.register_forward_hook(lambda *_: beat())

    @torch.inference_mode()
    def __call__(self, samples: Samples) -> list[tuple[float, float, str]]:
        if len(samples) > _MAX_SECONDS_IN_ONE_PASS * RATE and not self._has_speaker_cache:
            raise RowError(
                "too_large",
                f"This diarization model cannot follow speakers for over "
                f"{_MAX_SECONDS_IN_ONE_PASS} s. Use one with a speaker cache, or a function.",
            )
        samples = np.pad(samples, (0, max(_MIN_SAMPLES - len(samples), 0)))
        inputs = self._extractor(samples, sampling_rate=RATE, return_tensors="pt")
        (scores,) = self._model(**inputs.to(self._model.device)).logits.sigmoid().cpu().numpy()
        hop = getattr(self._extractor, "hop_length", None) or len(samples) / len(scores)
        turns = []
        for speaker, is_talking in enumerate(scores[: round(len(samples) / hop)].T > 0.5):
            edges = np.flatnonzero(np.diff(is_talking, prepend=False, append=False)) * hop / RATE
            turns += [
                (start, end, f"speaker_{speaker}") for start, end in edges.reshape(-1, 2).tolist()
            ]
        return turns
