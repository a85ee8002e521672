"""CTC models of the wav2vec2 family, batched so that padding does not change a transcript."""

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
from shardwork.inference.models.speech.recognizer import Hypothesis, Window, Word

# In these architectures, masked padding affects only the convolutional front end.
_MASKABLE = {"hubert", "unispeech", "unispeech-sat", "wav2vec2", "wavlm"}
# The convolutions need 400 samples, and no word is as short as this.
_MIN_SAMPLES = RATE // 20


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

    `batched` says whether windows go through the network together, where its architecture allows.
    By default they do only on a GPU: on a CPU, one clip saturates the core, and a batch only adds
    padding.
    """

    window = 30 * RATE

    def __init__(
        self, model: Any, extractor: Any, tokenizer: Any, *, batched: bool | None = None
    ) -> None:
        self._network = CtcNetwork(model)
        self._extractor = extractor
        self._tokenizer: Any = tokenizer
        # Other tokenizers produce phonemes.
        self._has_word_offsets = isinstance(tokenizer, Wav2Vec2CTCTokenizer)
        if batched is None:
            batched = model.device.type != "cpu"
        self._batched = batched and self._network.can_batch

    @torch.inference_mode()
    def __call__(self, batch: Sequence[Window]) -> list[Hypothesis]:
        hypotheses = [Hypothesis("", window.tracker.requested) for window in batch]
        rows = [row for row, window in enumerate(batch) if len(window.samples) >= _MIN_SAMPLES]
        groups = [rows] if self._batched and rows else [[row] for row in rows]
        for group in groups:
            logits = self._network([self._normalised(batch[row]) for row in group])
            for row, frames in zip(group, logits, strict=True):
                hypotheses[row] = self._decode(frames, batch[row])
        return hypotheses

    def _normalised(self, window: Window) -> Tensor:
        features = self._extractor(window.samples, sampling_rate=RATE, return_tensors="pt")
        clip: Tensor = features.input_values[0]
        return clip

    def _decode(self, logits: Tensor, window: Window) -> Hypothesis:
        log_probs, tokens = require_finite(logits.float()).log_softmax(-1).max(-1)
        words = None
        if self._has_word_offsets:
            frame_seconds = len(window.samples) / RATE / len(tokens)
            decoded = self._tokenizer.decode(tokens.tolist(), output_word_offsets=True)
            text = decoded.text
            words = [_word(word, frame_seconds) for word in decoded.word_offsets]
        else:
            text = self._tokenizer.decode(tokens.tolist())
        confidence = float(log_probs[tokens != self._tokenizer.pad_token_id].mean().exp())
        return Hypothesis(
            text.strip(), window.tracker.requested, confidence=confidence, words=words
        )


def _word(offsets: dict[str, Any], frame_seconds: float) -> Word:
    return Word(
        offsets["start_offset"] * frame_seconds,
        offsets["end_offset"] * frame_seconds,
        f" {offsets['word']}",
    )
