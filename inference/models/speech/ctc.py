"""CTC models. Those of the wav2vec2 family are batched, so that padding changes no transcript."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import Wav2Vec2CTCTokenizer

from shardwork.connectors.heartbeat import beat
from shardwork.inference.media.audio.recording import RATE
from shardwork.inference.models.devices import require_finite
from shardwork.inference.models.kernels import use_onednn
from shardwork.inference.models.speech.families import WAV2VEC2_FAMILY
from shardwork.inference.models.speech.recognizer import Hypothesis, Window, Word
from shardwork.inference.models.speech.words import ctc_tokens, subword_times

# In these architectures, masked padding affects only the convolutional front end.
_MASKABLE = {"hubert", "unispeech", "unispeech-sat", "wav2vec2", "wavlm"}
# The convolutions need 400 samples, and no word is as short as this.
_MIN_SAMPLES = RATE // 20
_MIN_SAMPLES_FOR_FEATURES = RATE // 4


class _UnpaddedFrontEnd(nn.Module):
    """A convolutional front end that runs clip by clip, so its normalisation ignores padding."""

    def __init__(self, front_end: nn.Module) -> None:
        super().__init__()
        self.front_end = front_end
        self.lengths: Sequence[int] = ()
        self.frames: Sequence[int] = ()
        """How many frames each clip of the last batch gave."""

    def forward(self, batch: Tensor) -> Tensor:
        clips = [row[None, :length] for row, length in zip(batch, self.lengths, strict=True)]
        features = [self.front_end(clip)[0].T for clip in clips]
        self.frames = [len(one) for one in features]
        return pad_sequence(features, batch_first=True).mT


class CtcNetwork:
    """A CTC model that gives each clip of a batch the logits that it would get alone."""

    def __init__(self, model: Any) -> None:
        self._model = model
        config = model.config
        self.can_batch = (
            config.model_type in _MASKABLE
            and not getattr(config, "add_adapter", False)
            and not getattr(config, "conv_pos_batch_norm", False)
        )
        self._front_end = _UnpaddedFrontEnd(model.base_model.feature_extractor)
        model.base_model.feature_extractor = self._front_end
        use_onednn(model)

    def __call__(self, clips: Sequence[Tensor]) -> list[Tensor]:
        beat()
        model = self._model
        lengths = torch.tensor([len(clip) for clip in clips])
        self._front_end.lengths = lengths.tolist()
        batch = pad_sequence(list(clips), batch_first=True).to(model.device, model.dtype)
        if len(clips) == 1:
            return list(model(batch).logits)
        mask = (torch.arange(batch.shape[1]) < lengths[:, None]).to(model.device)
        logits = model(batch, attention_mask=mask.long()).logits
        return [row[:count] for row, count in zip(logits, self._front_end.frames, strict=True)]


class CtcRecognizer:
    """A recognizer that decodes a CTC model's logits greedily.

    Up to `batch_size` windows go through the network together, where its architecture allows.
    """

    window = 30 * RATE

    def __init__(self, model: Any, extractor: Any, tokenizer: Any, batch_size: int) -> None:
        self._model = model
        self._network = CtcNetwork(model) if model.config.model_type in WAV2VEC2_FAMILY else None
        self._extractor = extractor
        self._tokenizer: Any = tokenizer
        self._batch_size = batch_size if self._network and self._network.can_batch else 1

    @torch.inference_mode()
    def __call__(self, batch: Sequence[Window]) -> list[Hypothesis]:
        hypotheses = [Hypothesis("", window.tracker.requested) for window in batch]
        min_samples = _MIN_SAMPLES if self._network else _MIN_SAMPLES_FOR_FEATURES
        rows = [row for row, window in enumerate(batch) if len(window.samples) >= min_samples]
        rows.sort(key=lambda row: len(batch[row].samples))
        for start in range(0, len(rows), self._batch_size):
            group = rows[start : start + self._batch_size]
            logits = self._logits([batch[row] for row in group])
            log_probs, tokens = require_finite(torch.cat(logits).float()).log_softmax(-1).max(-1)
            paths = (values.cpu().split(list(map(len, logits))) for values in (tokens, log_probs))
            for row, path, scores in zip(group, *paths, strict=True):
                hypotheses[row] = self._decode(path, scores, batch[row])
        return hypotheses

    def _logits(self, windows: Sequence[Window]) -> list[Tensor]:
        features = [
            self._extractor(window.samples, sampling_rate=RATE, return_tensors="pt")
            for window in windows
        ]
        if self._network:
            return self._network([one.input_values[0] for one in features])
        beat()
        model = self._model
        return [model(**one.to(model.device, model.dtype)).logits[0] for one in features]

    def _decode(self, path: Tensor, log_probs: Tensor, window: Window) -> Hypothesis:
        tokenizer, best = self._tokenizer, path.tolist()
        blank = tokenizer.pad_token_id
        frame_seconds = len(window.samples) / RATE / len(best)
        words = None
        if isinstance(tokenizer, Wav2Vec2CTCTokenizer):
            decoded: Any = tokenizer.decode(best, output_word_offsets=True)
            text = decoded.text
            words = [_word(word, frame_seconds) for word in decoded.word_offsets]
        elif subwords := getattr(tokenizer, "backend_tokenizer", None):
            text = tokenizer.decode(best, skip_special_tokens=True)
            words = subword_times(ctc_tokens(best, blank), subwords, frame_seconds, window)
        else:
            # Phonemes, which are no words.
            text = tokenizer.decode(best)
        confidence = float(log_probs[path != blank].mean().exp())
        return Hypothesis(
            text.strip(), window.tracker.requested, confidence=confidence, words=words
        )


def _word(offsets: dict[str, Any], frame_seconds: float) -> Word:
    return Word(
        offsets["start_offset"] * frame_seconds,
        offsets["end_offset"] * frame_seconds,
        f" {offsets['word']}",
    )
