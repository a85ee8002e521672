"""The Parakeet recognizer: packs windows for the encoder, and decodes them greedily."""

import math
from collections.abc import Iterator, Sequence
from statistics import fmean

import torch
from torch import Tensor

from shardwork.inference.media.audio.recording import RATE, Samples
from shardwork.inference.models.devices import require_finite
from shardwork.inference.models.speech.parakeet.checkpoint import ParakeetCheckpoint
from shardwork.inference.models.speech.parakeet.encoder import ConformerEncoder, Packing
from shardwork.inference.models.speech.parakeet.front_end import FrontEnd
from shardwork.inference.models.speech.parakeet.transducer import (
    Emissions,
    Transducer,
    TransducerSlots,
)
from shardwork.inference.models.speech.recognizer import DecodeOptions, Hypothesis, Window
from shardwork.inference.models.speech.slots import SlotsInUse
from shardwork.inference.models.speech.words import TimedToken, ctc_tokens, subword_times
from shardwork.inference.models.weights import Weights

_MIN_SAMPLES = RATE // 10
# Enough to feed a matrix product, and on a CPU few enough to stay in the caches.
_CPU_PACK_FRAMES = 384
_GPU_PACK_FRAMES = 8192


class ParakeetRecognizer:
    """A recognizer for TDT, RNN-T and CTC checkpoints."""

    window = 30 * RATE

    def __init__(
        self, checkpoint: ParakeetCheckpoint, weights: Weights, options: DecodeOptions
    ) -> None:
        self._checkpoint = checkpoint
        self._options = options
        self._arithmetic = weights.arithmetic
        self._front_end = FrontEnd(weights, checkpoint.encoder, checkpoint.extractor)
        max_frames = self._front_end.frames(self.window)
        self._encoder = ConformerEncoder(weights, checkpoint.encoder, max_frames)
        self._projector = weights.linear("ctc_head" if checkpoint.is_ctc else "encoder_projector")
        if not checkpoint.is_ctc:
            transducer = self._transducer = Transducer(weights, checkpoint)
            self._slots = SlotsInUse(
                lambda count: TransducerSlots(transducer, count, max_frames), options.batch_size
            )

    @torch.inference_mode()
    def __call__(self, batch: Sequence[Window]) -> list[Hypothesis]:
        hypotheses = [Hypothesis("", window.tracker.requested) for window in batch]
        rows = [row for row, window in enumerate(batch) if len(window.samples) >= _MIN_SAMPLES]
        rows.sort(key=lambda row: -len(batch[row].samples))
        if not rows:
            return hypotheses
        windows = [batch[row] for row in rows]
        encoded = self.encode([window.samples for window in windows])
        decode = self._decode_ctc if self._checkpoint.is_ctc else self._decode_transducer
        for row, hypothesis in zip(rows, decode(windows, encoded), strict=True):
            hypotheses[row] = hypothesis
        return hypotheses

    def encode(self, clips: Sequence[Samples]) -> list[Tensor]:
        """Each clip's frames, as the joint network reads them, or as CTC logits."""
        encoded: list[Tensor] = []
        lengths = [self._front_end.frames(len(clip)) for clip in clips]
        for rows in self._packs(lengths):
            packing = Packing(lengths[rows], self._arithmetic.device)
            if self._arithmetic.is_cpu:
                x = torch.cat([self._front_end([clip])[0] for clip in clips[rows]])
            else:
                x = packing.pack(self._front_end(clips[rows]))
            encoded += self._projector(self._encoder(x, packing)).split(packing.lengths)
        return encoded

    def _packs(self, lengths: Sequence[int]) -> Iterator[slice]:
        """Runs of clips with about equal numbers of frames. A GPU's also count their padding."""
        is_cpu = self._arithmetic.is_cpu
        limit = _CPU_PACK_FRAMES if is_cpu else _GPU_PACK_FRAMES
        share = sum(lengths) / math.ceil(sum(lengths) / limit) if is_cpu else limit
        start = 0
        for end in range(1, len(lengths) + 1):
            pack = lengths[start:end]
            frames = sum(pack) if is_cpu else len(pack) * max(pack)
            if frames >= share or len(pack) == self._options.batch_size or end == len(lengths):
                yield slice(start, end)
                start = end

    def _decode_transducer(
        self, windows: Sequence[Window], encoded: Sequence[Tensor]
    ) -> Iterator[Hypothesis]:
        emitted = [Emissions(frames, self._transducer) for frames in encoded]
        with self._slots.freed_on_error():
            self._slots.decode(emitted)
        for window, one in zip(windows, emitted, strict=True):
            yield self._hypothesis(window, one.tokens, one.log_probs)._replace(looped=one.is_stuck)

    def _decode_ctc(
        self, windows: Sequence[Window], encoded: Sequence[Tensor]
    ) -> Iterator[Hypothesis]:
        log_probs, best = require_finite(torch.cat(list(encoded)).float()).log_softmax(-1).max(-1)
        lengths, blank = list(map(len, encoded)), self._checkpoint.blank
        paths = zip(windows, best.cpu().split(lengths), log_probs.cpu().split(lengths), strict=True)
        for window, path, scores in paths:
            tokens = list(ctc_tokens(path.tolist(), blank))
            yield self._hypothesis(window, tokens, scores[path != blank].tolist())

    def _hypothesis(
        self, window: Window, tokens: Sequence[TimedToken], log_probs: Sequence[float]
    ) -> Hypothesis:
        tokenizer = self._checkpoint.tokenizer
        words = None
        if self._options.timestamps:
            words = subword_times(tokens, tokenizer, self._front_end.frame_seconds, window)
        return Hypothesis(
            tokenizer.decode([token.id for token in tokens]).strip(),
            window.tracker.requested,
            confidence=math.exp(fmean(log_probs)) if log_probs else None,
            words=words,
            token_times=[
                frame * self._front_end.frame_seconds
                for token in tokens
                for frame in (token.start, token.end)
            ],
        )
