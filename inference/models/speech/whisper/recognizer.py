"""The Whisper recognizer: language detection, greedy decoding and hallucination guards."""

import math
import re
from collections.abc import Iterator, Sequence
from functools import cache, partial
from itertools import groupby
from typing import NamedTuple, Self

import torch
from torch import Tensor

from shardwork.inference.media.audio.recording import RATE, Samples
from shardwork.inference.models.devices import require_finite
from shardwork.inference.models.speech.missed_speech import turns
from shardwork.inference.models.speech.recognizer import (
    WRITTEN_WITHOUT_SPACES,
    DecodeOptions,
    ForeignSpeech,
    Hypothesis,
    Window,
    Word,
)
from shardwork.inference.models.speech.slots import SlotsInUse
from shardwork.inference.models.speech.whisper.alignment import timed_words, token_starts
from shardwork.inference.models.speech.whisper.checkpoint import WhisperCheckpoint
from shardwork.inference.models.speech.whisper.features import HOP, POSITION, LogMel
from shardwork.inference.models.speech.whisper.greedy import (
    SuppressedTokens,
    TokenSequence,
    WhisperSlots,
)
from shardwork.inference.models.speech.whisper.network import (
    EncodedAudio,
    WhisperDecoder,
    WhisperEncoder,
)
from shardwork.inference.models.speech.whisper.padding_subsample import subsampled_layout
from shardwork.inference.models.weights import Weights

# On noise, Whisper hallucinates a word or two ("you") or never stops, while it reports a high
# no-speech probability. That probability alone is not trusted, since real sentences can have it.
_NO_SPEECH_THRESHOLD = 0.6
_MAX_HALLUCINATED_TOKENS = 5
_LANGUAGE_THRESHOLD = 0.8
_MAX_SAMPLES_OF_A_WORD = RATE * 4 // 5
# A token may hold only some bytes of a character.
_SPOKEN = re.compile(r"[\w\ufffd]")
_MIN_SAMPLES_FOR_A_LANGUAGE = 3 * RATE // 2

# Fast mode's guards. A window that fails one is decoded again with all its padding.
_FAST_MAX_REPEAT = 3
_FAST_MIN_CONFIDENCE = 0.5
# Above this fraction of a full window, subsampling saves less than the second passes cost.
_MAX_FILL_TO_SUBSAMPLE = 0.8

# These keep a GPU busy. Larger batches would only hold more padding, and more memory.
_GPU_ENCODER_ROWS = 32
_GPU_ALIGNMENT_SCORES = 1 << 26


class _FirstStep(NamedTuple):
    """What the decoder's first step shows about a window."""

    language: str
    language_confident: bool
    no_speech: bool


class _Text(NamedTuple):
    """A window's transcript, to be aligned with its audio."""

    audio: EncodedAudio
    window: Window
    language: str
    tokens: list[int]


class WhisperRecognizer:
    """A recognizer that decodes a batch of windows with Whisper, each in its own language."""

    def __init__(
        self,
        checkpoint: WhisperCheckpoint,
        encoder: WhisperEncoder,
        decoder: WhisperDecoder,
        options: DecodeOptions,
    ) -> None:
        config = checkpoint.config
        self._positions: int = config["max_source_positions"]
        self.window = self._positions * POSITION
        self._options = options
        self._device = encoder.device
        self._features = LogMel(config["num_mel_bins"], self.window // HOP, self._device)
        self._encoder = encoder
        self._decoder = decoder
        self._checkpoint = checkpoint
        self._detokenize = checkpoint.detokenizer()
        self._is_spoken = cache(lambda token: bool(_SPOKEN.search(self._detokenize([token]))))
        self._prompt = checkpoint.prompt_tokens(options.prompt)
        self._languages = checkpoint.languages
        self._tuned_language = checkpoint.tuned_language
        self._start_token = checkpoint.special_token("startoftranscript")
        self._no_speech_token = checkpoint.special_token("nospeech", "nocaptions")
        self._end_token = checkpoint.special_token("endoftext")
        self._translate = options.translate or checkpoint.translates
        suppressed = SuppressedTokens(
            always=self._tensor(checkpoint.generation.get("suppress_tokens") or []),
            at_start=self._tensor(checkpoint.generation.get("begin_suppress_tokens") or []),
        )
        build = partial(
            WhisperSlots, decoder, suppressed, checkpoint.alignment_heads, positions=self._positions
        )
        self._slots = SlotsInUse(build, options.batch_size)

    @classmethod
    def build(cls, checkpoint: WhisperCheckpoint, weights: Weights, options: DecodeOptions) -> Self:
        encoder = WhisperEncoder(weights, checkpoint.config)
        return cls(checkpoint, encoder, WhisperDecoder(weights, checkpoint.config), options)

    @torch.inference_mode()
    def __call__(self, batch: Sequence[Window]) -> list[Hypothesis]:
        max_samples = _MAX_FILL_TO_SUBSAMPLE * self.window
        subsample = [self._options.fast and len(window.samples) <= max_samples for window in batch]
        with self._slots.freed_on_error():
            hypotheses = self._recognize(batch, subsample)
            again = [
                row
                for row, hypothesis in enumerate(hypotheses)
                if subsample[row] and self._is_unreliable(hypothesis)
            ]
            retried = self._recognize([batch[row] for row in again], [False] * len(again))
        for row, hypothesis in zip(again, retried, strict=True):
            hypotheses[row] = hypothesis
        return hypotheses

    def _recognize(self, batch: Sequence[Window], subsample: Sequence[bool]) -> list[Hypothesis]:
        """Decode each window once. `subsample` says which have their padding subsampled."""
        if not batch:
            return []
        order = sorted(range(len(batch)), key=lambda row: -len(batch[row].samples))
        encoded = self._encode([batch[row].samples for row in order], [subsample[r] for r in order])
        audio = dict(zip(order, encoded, strict=True))
        guesses = dict(zip(order, self._first_steps(encoded), strict=True))
        # A window may inherit the language of an earlier one, so these go in the given order.
        steps = [self._choose_language(window, guesses[row]) for row, window in enumerate(batch)]
        sequences = [
            self._sequence(audio[row], batch[row], step.language, subsampled=subsample[row])
            for row, step in enumerate(steps)
        ]
        self._slots.decode([sequences[row] for row in order])
        tokens = list(map(self._text_tokens, sequences, steps))
        hypotheses = [
            Hypothesis(
                self._detokenize(its_tokens).strip(),
                step.language,
                language_confident=step.language_confident,
                looped=not sequence.reached_end,
                confidence=sequence.confidence,
                token_times=self._token_times(sequence, window) if its_tokens else [],
                foreign=self._foreign_turns(sequence.audio, window, step.language),
            )
            for window, step, sequence, its_tokens in zip(
                batch, steps, sequences, tokens, strict=True
            )
        ]
        if self._options.timestamps:
            spoken = [row for row in order if hypotheses[row].text]
            texts = [_Text(audio[r], batch[r], steps[r].language, tokens[r]) for r in spoken]
            for row, words in zip(spoken, self._align_words(texts), strict=True):
                hypotheses[row] = hypotheses[row]._replace(words=words)
        return hypotheses

    def _encode(self, windows: Sequence[Samples], subsample: Sequence[bool]) -> list[EncodedAudio]:
        # On a CPU a batch gains nothing in the encoder, and one window fits the caches better.
        size = 1 if self._device.type == "cpu" else min(_GPU_ENCODER_ROWS, self._options.batch_size)
        encoded = []
        for start in range(0, len(windows), size):
            rows = slice(start, start + size)
            layouts = [
                subsampled_layout(len(samples) if subsampled else self.window, self._positions)
                for samples, subsampled in zip(windows[rows], subsample[rows], strict=True)
            ]
            features = self._features(windows[rows])
            audio = self._encoder(features, layouts if any(subsample[rows]) else [])
            encoded += [audio.row(row, len(one.positions)) for row, one in enumerate(layouts)]
        return encoded

    def _first_steps(self, encoded: Sequence[EncodedAudio]) -> Iterator[_FirstStep]:
        """Run one decoder step to read each window's language and no-speech probability."""
        codes, tokens = list(self._languages), self._tensor(list(self._languages.values()))
        for start in range(0, len(encoded), self._options.batch_size):
            audio = EncodedAudio.concatenate(encoded[start : start + self._options.batch_size])
            hidden = self._decoder.prefill(
                audio, self._tensor([[self._start_token]] * len(audio.states))
            )
            logits = require_finite(self._decoder.logits(hidden))
            no_speech = logits.softmax(-1)[:, self._no_speech_token] > _NO_SPEECH_THRESHOLD
            probability, best = logits[:, tokens].softmax(-1).max(-1)
            confident = (probability > _LANGUAGE_THRESHOLD) & ~no_speech
            for index, *flags in torch.stack([best, confident, no_speech], dim=1).tolist():
                yield _FirstStep(self._tuned_language or codes[index], *map(bool, flags))

    def _token_times(self, sequence: TokenSequence, window: Window) -> list[float]:
        """Those of the tokens that are spoken. For punctuation, the model may look anywhere."""
        pairs = zip(sequence.tokens, sequence.places, strict=True)
        places = [place * POSITION for token, place in pairs if self._is_spoken(token)]
        if places and window.speech is not None and len(window.speech):
            # For its first word, it may look at the window's start.
            start, end = window.speech[0].tolist()
            if end - start <= _MAX_SAMPLES_OF_A_WORD:
                places[0] = max(places[0], start)
        return [place / RATE for place in places]

    def _foreign_turns(
        self, audio: EncodedAudio, window: Window, language: str
    ) -> list[ForeignSpeech]:
        """Detect the language of each turn, from its own part of the encoder's output."""
        is_known = window.tracker.requested or self._tuned_language or len(self._languages) < 2
        if is_known or window.speech is None or len(spans := turns(window.speech).tolist()) < 2:
            return []
        spans = [(start, end) for start, end in spans if end - start >= _MIN_SAMPLES_FOR_A_LANGUAGE]
        parts = [EncodedAudio(audio.states[:, a // POSITION : b // POSITION]) for a, b in spans]
        found = []
        detected = zip(spans, self._first_steps(parts), strict=True)
        for code, run in groupby(detected, lambda turn: turn[1].language):
            own, steps = zip(*run, strict=True)
            if code != language and any(step.language_confident for step in steps):
                found.append(ForeignSpeech(own[0][0], own[-1][1], code))
        return found

    def _choose_language(self, window: Window, step: _FirstStep) -> _FirstStep:
        confident = step.language_confident
        chosen = window.tracker.choose(window.offset, step.language, confident=confident)
        return step._replace(language=chosen)

    def _sequence(
        self, audio: EncodedAudio, window: Window, language: str, *, subsampled: bool
    ) -> TokenSequence:
        prefix = self._prompt + self._start_sequence(language)
        max_tokens = self._checkpoint.max_tokens(len(prefix), self._decoder.max_positions)
        max_repeat = _FAST_MAX_REPEAT if subsampled else math.inf
        return TokenSequence(
            audio,
            max(len(window.samples) // POSITION, 1),
            prefix,
            self._end_token,
            max_tokens,
            max_repeat,
        )

    def _text_tokens(self, sequence: TokenSequence, step: _FirstStep) -> list[int]:
        """Return the sequence without special tokens, or nothing if it is a hallucination."""
        is_short = len(sequence.tokens) <= _MAX_HALLUCINATED_TOKENS
        if step.no_speech and (is_short or not sequence.reached_end):
            return []
        return [token for token in sequence.tokens if token in self._checkpoint.words]

    def _align_words(self, texts: Sequence[_Text]) -> Iterator[list[Word]]:
        heads = self._checkpoint.alignment_heads
        size = 1
        if texts and self._device.type != "cpu":
            scores = len(heads) * max(len(text.tokens) for text in texts) * self._positions
            size = min(max(_GPU_ALIGNMENT_SCORES // scores, 1), self._options.batch_size)
        for start in range(0, len(texts), size):
            some = texts[start : start + size]
            rows = [self._start_sequence(text.language) + text.tokens for text in some]
            width = max(map(len, rows))
            tokens = self._tensor([row + [self._end_token] * (width - len(row)) for row in rows])
            audio = EncodedAudio.concatenate([text.audio for text in some])
            sizes = [(len(t.tokens) + 1, max(len(t.window.samples) // POSITION, 1)) for t in some]
            # The step that reads one token attends to the audio of the next.
            first, span = len(rows[0]) - sizes[0][0], max(positions for _, positions in sizes)
            attention = self._decoder.attention(audio, tokens, heads)[:, :, first:, :span]
            for text, starts in zip(some, token_starts(attention, sizes), strict=True):
                spaced = self._translate or text.language not in WRITTEN_WITHOUT_SPACES
                yield timed_words(text.tokens, starts, self._detokenize, spaced=spaced)

    def _start_sequence(self, language: str) -> list[int]:
        return self._checkpoint.start_sequence(language, translate=self._translate)

    def _tensor(self, tokens: list[int] | list[list[int]]) -> Tensor:
        return torch.tensor(tokens, dtype=torch.long, device=self._device)

    def _is_unreliable(self, hypothesis: Hypothesis) -> bool:
        confidence = hypothesis.confidence or 0
        return hypothesis.looped or not hypothesis.text or confidence < _FAST_MIN_CONFIDENCE
