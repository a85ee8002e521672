"""The wav2vec2 family, with text that does not depend on a window's neighbours in the batch."""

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

# In these, only the convolutions at the front are changed by padding under a mask.
_MASKABLE = {"hubert", "unispeech", "unispeech-sat", "wav2vec2", "wavlm"}
# The convolutions need 400 samples, and no word is as short as this.
_SHORTEST = RATE // 20


class _ClipByClip(nn.Module):
    """The convolutional front end, kept from the padding that its normalisation would count."""

    def __init__(self, front: nn.Module) -> None:
        super().__init__()
        self.front = front
        self.lengths: Sequence[int] = ()

    def forward(self, batch: Tensor) -> Tensor:
        clips = [row[None, :length] for row, length in zip(batch, self.lengths, strict=True)]
        return pad_sequence([self.front(clip)[0].T for clip in clips], batch_first=True).mT


class CtcNetwork:
    """Gives each clip the logits that it would get alone."""

    def __init__(self, model: Any) -> None:
        self._model, config = model, model.config
        odd = getattr(config, "add_adapter", False) or getattr(config, "conv_pos_batch_norm", False)
        self.can_batch = config.model_type in _MASKABLE and not odd
        self._front = _ClipByClip(model.base_model.feature_extractor)
        model.base_model.feature_extractor = self._front
        use_onednn(model)

    def __call__(self, clips: Sequence[Tensor]) -> list[Tensor]:
        beat()
        model, lengths = self._model, torch.tensor([len(clip) for clip in clips])
        self._front.lengths = lengths.tolist()
        batch = pad_sequence(list(clips), batch_first=True).to(model.device, model.dtype)
        if len(clips) == 1:
            return list(model(batch).logits)
        mask = (torch.arange(batch.shape[1]) < lengths[:, None]).to(model.device)
        frames = model._get_feat_extract_output_lengths(lengths).tolist()
        logits = model(batch, attention_mask=mask.long()).logits
        return [row[:count] for row, count in zip(logits, frames, strict=True)]


class CtcRecognizer:
    window = 30 * RATE

    def __init__(self, model: Any, extractor: Any, tokenizer: Any) -> None:
        self._network = CtcNetwork(model)
        self._extractor = extractor
        self._tokenizer: Any = tokenizer
        # Others give phonemes.
        self._spells_words = isinstance(tokenizer, Wav2Vec2CTCTokenizer)
        # On a CPU one clip fills the core, and a batch only adds padding.
        self._together = self._network.can_batch and model.device.type != "cpu"

    @torch.inference_mode()
    def __call__(self, batch: Sequence[Window]) -> list[Hypothesis]:
        heard = [Hypothesis("", window.voice.given) for window in batch]
        rows = [row for row, window in enumerate(batch) if len(window.samples) >= _SHORTEST]
        for some in [rows] if self._together and rows else [[row] for row in rows]:
            logits = self._network([self._normalised(batch[row]) for row in some])
            for row, frames in zip(some, logits, strict=True):
                heard[row] = self._read(frames, batch[row])
        return heard

    def _normalised(self, window: Window) -> Tensor:
        given = self._extractor(window.samples, sampling_rate=RATE, return_tensors="pt")
        clip: Tensor = given.input_values[0]
        return clip

    def _read(self, logits: Tensor, window: Window) -> Hypothesis:
        log_odds, tokens = require_finite(logits.float()).log_softmax(-1).max(-1)
        words = None
        if self._spells_words:
            frame = len(window.samples) / RATE / len(tokens)
            reading = self._tokenizer.decode(tokens.tolist(), output_word_offsets=True)
            text, words = reading.text, [_word(word, frame) for word in reading.word_offsets]
        else:
            text = self._tokenizer.decode(tokens.tolist())
        confidence = float(log_odds[tokens != self._tokenizer.pad_token_id].mean().exp())
        return Hypothesis(text.strip(), window.voice.given, confidence=confidence, words=words)


def _word(found: dict[str, Any], frame: float) -> Word:
    return Word(found["start_offset"] * frame, found["end_offset"] * frame, f" {found['word']}")
