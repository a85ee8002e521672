"""Greedy decoding of a batch of windows, each in its own language."""

from collections.abc import Sequence

import torch
from torch import Tensor

from shardwork.connectors.errors import RowError
from shardwork.inference.speech import Heard, Window
from shardwork.inference.whisper.checkpoint import Checkpoint, Files, weight_files
from shardwork.inference.whisper.features import HOP, LogMel
from shardwork.inference.whisper.network import Decoder, Encoder, Rows
from shardwork.inference.whisper.weights import Weights

# Whisper answers noise with a word or two ("you") or without end, while rating it as no speech.
# The rating alone is not trusted, since it is sometimes high for real sentences too.
_NO_SPEECH = 0.6
_MADE_UP_TOKENS = 5
_SURE = 0.8


class WhisperRecognizer:
    def __init__(self, checkpoint: Checkpoint, weights: Weights) -> None:
        config, generation = checkpoint.config, checkpoint.generation
        frames = 2 * config["max_source_positions"]
        self.window: int = frames * HOP
        self._device = weights.device
        self._features = LogMel(config["num_mel_bins"], frames, weights.device)
        self._encoder = Encoder(weights, config)
        self._decoder = Decoder(weights, config)
        self._longest: int = config["max_target_positions"]
        self._text = checkpoint.detokenizer()
        self._languages = checkpoint.languages
        self._tuned_for = checkpoint.tuned_language
        self._multilingual = checkpoint.multilingual
        self._start = checkpoint.special("startoftranscript")
        self._transcribe = checkpoint.special("transcribe")
        self._no_timestamps = checkpoint.special("notimestamps")
        self._no_speech = checkpoint.special("nospeech", "nocaptions")
        self._end = checkpoint.special("endoftext")
        self._never = self._tensor(generation.get("suppress_tokens") or [])
        self._not_first = self._tensor(generation.get("begin_suppress_tokens") or [])

    @classmethod
    def load(cls, files: Files, device: torch.device, dtype: torch.dtype) -> "WhisperRecognizer":
        return cls(Checkpoint.read(files), Weights.read(weight_files(files), device, dtype))

    @torch.inference_mode()
    def __call__(self, batch: Sequence[Window]) -> list[Heard]:
        for window in batch:
            if (given := window.voice.given) and given not in self._languages:
                message = f"The model does not know the language {given!r}."
                raise RowError("invalid_record", message)
        rows = self._decoder.start(self._encode(batch))
        opening = self._decoder.logits(self._feed(rows, [self._start] * len(batch)))
        if not opening.isfinite().all():
            raise FloatingPointError("the model's output is not finite; try backend.dtype: float32")
        doubted = (opening.softmax(-1)[:, self._no_speech] > _NO_SPEECH).tolist()
        codes = list(self._languages)
        odds, likeliest = opening[:, list(self._languages.values())].softmax(-1).max(-1)
        sure = [p > _SURE and not doubt for p, doubt in zip(odds.tolist(), doubted, strict=True)]
        languages = [
            window.voice.choose(self._tuned_for or codes[best], certain)
            for window, best, certain in zip(batch, likeliest.tolist(), sure, strict=True)
        ]
        if self._multilingual:
            self._feed(rows, [self._languages[code] for code in languages])
            self._feed(rows, [self._transcribe] * len(batch))
        hidden = self._feed(rows, [self._no_timestamps] * len(batch))
        room = self._longest - rows.position
        heard = []
        for row, tokens in enumerate(self._greedy(rows, hidden)):
            made_up = doubted[row] and not _MADE_UP_TOKENS < len(tokens) < room
            text = "" if made_up else self._text(tokens)
            heard.append(Heard(text, languages[row], sure[row], cut_short=len(tokens) == room))
        return heard

    def _encode(self, batch: Sequence[Window]) -> Tensor:
        # On a CPU a batch gains nothing in the encoder, and one window fits the caches better.
        size = 1 if self._device.type == "cpu" else len(batch)
        samples = [window.samples for window in batch]
        starts = range(0, len(batch), size)
        return torch.cat([self._encoder(self._features(samples[i : i + size])) for i in starts])

    def _greedy(self, rows: Rows, hidden: Tensor) -> list[list[int]]:
        spoken: list[list[int]] = [[] for _ in hidden]
        live = list(spoken)
        banned = torch.cat([self._never, self._not_first])
        while True:
            logits = self._decoder.logits(hidden).index_fill_(1, banned, -torch.inf)
            banned = self._never
            tokens = logits.argmax(-1).tolist()
            for said, token in zip(live, tokens, strict=True):
                if token != self._end:
                    said.append(token)
            order = rows.drop([row for row, token in enumerate(tokens) if token == self._end])
            if not order or rows.position + 1 >= self._longest:
                return spoken
            live = [live[row] for row in order]
            hidden = self._feed(rows, [tokens[row] for row in order])

    def _feed(self, rows: Rows, tokens: list[int]) -> Tensor:
        return self._decoder.step(rows, self._tensor(tokens))

    def _tensor(self, tokens: list[int]) -> Tensor:
        return torch.tensor(tokens, dtype=torch.long, device=self._device)
