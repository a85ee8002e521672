"""Hears a batch of windows with Whisper, each in its own language."""

from collections.abc import Sequence

import torch
from torch import Tensor

from shardwork.inference.media.audio.recording import Samples
from shardwork.inference.models.devices import require_finite
from shardwork.inference.models.speech.recognizer import (
    WRITTEN_WITHOUT_SPACES,
    Asked,
    Hypothesis,
    Window,
    Word,
)
from shardwork.inference.models.whisper.alignment import timed_words, token_starts
from shardwork.inference.models.whisper.checkpoint import Checkpoint, Files, weight_files
from shardwork.inference.models.whisper.features import HOP, POSITION, LogMel
from shardwork.inference.models.whisper.greedy import Banned, Draft, greedy
from shardwork.inference.models.whisper.network import Audio, Decoder, Encoder, Rows
from shardwork.inference.models.whisper.padding_subsample import thinned
from shardwork.inference.models.whisper.weights import Weights

# Whisper answers noise with a word or two ("you") or without end, while rating it as no speech.
# The rating alone is not trusted, since it is sometimes high for real sentences too.
_NO_SPEECH = 0.6
_MADE_UP_TOKENS = 5
_SURE = 0.8

# Fast mode's guard. A window that breaks one of these is heard again with all its padding.
_LONGEST_REPEAT = 3
_LEAST_CONFIDENCE = 0.5
# Past this share of a window, thinning saves less than the second hearings cost.
_LONGEST_TO_THIN = 0.8


class WhisperRecognizer:
    def __init__(self, checkpoint: Checkpoint, weights: Weights, asked: Asked) -> None:
        config, generation = checkpoint.config, checkpoint.generation
        self._positions: int = config["max_source_positions"]
        self.window = self._positions * POSITION
        self._asked = asked
        self._device = weights.device
        self._features = LogMel(config["num_mel_bins"], self.window // HOP, weights.device)
        self._encoder = Encoder(weights, config)
        self._decoder = Decoder(weights, config)
        self._checkpoint = checkpoint
        self._spell = checkpoint.detokenizer()
        self._prompt = checkpoint.prompt_tokens(asked.prompt)
        self._languages = checkpoint.languages
        self._tuned_for = checkpoint.tuned_language
        self._start = checkpoint.special("startoftranscript")
        self._no_speech = checkpoint.special("nospeech", "nocaptions")
        self._end = checkpoint.special("endoftext")
        self._banned = Banned(
            self._tensor(generation.get("suppress_tokens") or []),
            self._tensor(generation.get("begin_suppress_tokens") or []),
        )

    @classmethod
    def load(
        cls, files: Files, device: torch.device, dtype: torch.dtype, asked: Asked
    ) -> "WhisperRecognizer":
        return cls(Checkpoint.read(files), Weights.read(weight_files(files), device, dtype), asked)

    @torch.inference_mode()
    def __call__(self, batch: Sequence[Window]) -> list[Hypothesis]:
        for window in batch:
            self._checkpoint.require_language(window.voice.given)
        longest = _LONGEST_TO_THIN * self.window if self._asked.fast else -1
        thin = [len(window.samples) <= longest for window in batch]
        heard = self._hear(batch, thin)
        if doubtful := [row for row in range(len(batch)) if thin[row] and _doubtful(heard[row])]:
            again = self._hear([batch[row] for row in doubtful], [False] * len(doubtful))
            for row, better in zip(doubtful, again, strict=True):
                heard[row] = better
        return heard

    def _hear(self, batch: Sequence[Window], thin: Sequence[bool]) -> list[Hypothesis]:
        audio = self._encode([window.samples for window in batch], thin)
        # Decoding overwrites finished rows, and timing needs them afterwards.
        rows = self._decoder.start(audio.copy() if self._asked.timed else audio)
        languages, sure, speechless = self._identify(rows, batch)
        openings = [self._checkpoint.opening(code, self._asked.translate) for code in languages]
        room = self._decoder.longest - len(self._prompt) - len(openings[0])
        drafts = [
            Draft(self._end, room, _LONGEST_REPEAT) if guarded else Draft(self._end, room)
            for guarded in thin
        ]
        given = self._tensor([self._prompt + opening for opening in openings])
        greedy(self._decoder, rows, given, self._banned, drafts)
        heard = []
        for row, draft in enumerate(drafts):
            made_up = speechless[row] and (len(draft.tokens) <= _MADE_UP_TOKENS or not draft.ended)
            tokens = [] if made_up else [token for token in draft.tokens if token < self._end]
            text, words = self._spell(tokens).strip(), None
            if text and self._asked.timed:
                spaced = self._asked.translate or languages[row] not in WRITTEN_WITHOUT_SPACES
                words = self._words(audio.row(row), batch[row], openings[row], tokens, spaced)
            derailed = not draft.ended
            heard.append(
                Hypothesis(text, languages[row], sure[row], derailed, draft.confidence, words)
            )
        return heard

    def _encode(self, windows: Sequence[Samples], thin: Sequence[bool]) -> Audio:
        def encode(some: slice) -> Audio:
            layouts = [
                thinned(len(samples) if short else self.window, self._positions)
                for samples, short in zip(windows[some], thin[some], strict=True)
            ]
            return self._encoder(self._features(windows[some]), layouts if any(thin[some]) else ())

        # On a CPU a batch gains nothing in the encoder, and one window fits the caches better.
        size = 1 if self._device.type == "cpu" else len(windows)
        return Audio.joined([encode(slice(i, i + size)) for i in range(0, len(windows), size)])

    def _identify(
        self, rows: Rows, batch: Sequence[Window]
    ) -> tuple[list[str], list[bool], list[bool]]:
        """Each window's language, whether that is sure, and whether it is rated as no speech."""
        hidden = self._decoder.feed(rows, self._tensor([[self._start]] * len(batch)))
        rows.position = 0
        logits = require_finite(self._decoder.logits(hidden))
        speechless = logits.softmax(-1)[:, self._no_speech] > _NO_SPEECH
        codes = list(self._languages)
        odds, likeliest = logits[:, list(self._languages.values())].softmax(-1).max(-1)
        sure = ((odds > _SURE) & ~speechless).tolist()
        languages = [
            window.voice.choose(window.offset, self._tuned_for or codes[best], certain)
            for window, best, certain in zip(batch, likeliest.tolist(), sure, strict=True)
        ]
        return languages, sure, speechless.tolist()

    def _words(
        self, audio: Audio, window: Window, opening: list[int], tokens: list[int], spaced: bool
    ) -> list[Word]:
        heads = self._checkpoint.alignment_heads
        scores = self._decoder.attention(audio, self._tensor([opening + tokens]), heads)
        # The step that reads one token attends to the sound of the next.
        sounding = scores[:, len(opening) - 1 :, : max(len(window.samples) // POSITION, 1)]
        return timed_words(tokens, token_starts(sounding), self._spell, spaced)

    def _tensor(self, tokens: list[int] | list[list[int]]) -> Tensor:
        return torch.tensor(tokens, dtype=torch.long, device=self._device)


def _doubtful(heard: Hypothesis) -> bool:
    return heard.derailed or not heard.text or (heard.confidence or 0) < _LEAST_CONFIDENCE
