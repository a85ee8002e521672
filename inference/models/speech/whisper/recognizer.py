"""The Whisper recognizer: language detection, greedy decoding and hallucination guards."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from shardwork.inference.media.audio.recording import Samples
from shardwork.inference.models.devices import require_finite
from shardwork.inference.models.speech.recognizer import (
    WRITTEN_WITHOUT_SPACES,
    DecodeOptions,
    Hypothesis,
    Window,
    Word,
)
from shardwork.inference.models.speech.whisper.alignment import timed_words, token_starts
from shardwork.inference.models.speech.whisper.checkpoint import (
    FileLookup,
    WhisperCheckpoint,
    weight_files,
)
from shardwork.inference.models.speech.whisper.features import HOP, POSITION, LogMel
from shardwork.inference.models.speech.whisper.greedy import (
    SuppressedTokens,
    TokenSequence,
    greedy_decode,
)
from shardwork.inference.models.speech.whisper.network import (
    DecoderState,
    EncodedAudio,
    WhisperDecoder,
    WhisperEncoder,
)
from shardwork.inference.models.speech.whisper.padding_subsample import subsampled_layout
from shardwork.inference.models.speech.whisper.weights import WhisperWeights

# On noise, Whisper hallucinates a word or two ("you") or never stops, while it reports a high
# no-speech probability. That probability alone is not trusted, since real sentences can have it.
_NO_SPEECH_THRESHOLD = 0.6
_MAX_HALLUCINATED_TOKENS = 5
_LANGUAGE_THRESHOLD = 0.8

# Fast mode's guards. A window that fails one is decoded again with all its padding.
_FAST_MAX_REPEAT = 3
_FAST_MIN_CONFIDENCE = 0.5
# Above this fraction of a full window, subsampling saves less than the second passes cost.
_MAX_FILL_TO_SUBSAMPLE = 0.8


class _FirstStep(NamedTuple):
    """What the decoder's first step shows about a window."""

    language: str
    language_confident: bool
    no_speech: bool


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
        self._prompt = checkpoint.prompt_tokens(options.prompt)
        self._languages = checkpoint.languages
        self._tuned_language = checkpoint.tuned_language
        self._start_token = checkpoint.special_token("startoftranscript")
        self._no_speech_token = checkpoint.special_token("nospeech", "nocaptions")
        self._end_token = checkpoint.special_token("endoftext")
        self._suppressed = SuppressedTokens(
            always=self._tensor(checkpoint.generation.get("suppress_tokens") or []),
            at_start=self._tensor(checkpoint.generation.get("begin_suppress_tokens") or []),
        )

    @classmethod
    def load(
        cls, files: FileLookup, device: torch.device, dtype: torch.dtype, options: DecodeOptions
    ) -> "WhisperRecognizer":
        checkpoint = WhisperCheckpoint.read(files)
        weights = WhisperWeights.read(weight_files(files), device, dtype)
        encoder = WhisperEncoder(weights, checkpoint.config)
        decoder = WhisperDecoder(weights, checkpoint.config)
        return cls(checkpoint, encoder, decoder, options)

    @torch.inference_mode()
    def __call__(self, batch: Sequence[Window]) -> list[Hypothesis]:
        for window in batch:
            self._checkpoint.require_language(window.tracker.requested)
        max_samples = _MAX_FILL_TO_SUBSAMPLE * self.window
        subsample = [self._options.fast and len(window.samples) <= max_samples for window in batch]
        hypotheses = self._recognize(batch, subsample)
        retry_rows = [
            row
            for row, hypothesis in enumerate(hypotheses)
            if subsample[row] and _is_unreliable(hypothesis)
        ]
        if retry_rows:
            retried = self._recognize([batch[row] for row in retry_rows], [False] * len(retry_rows))
            for row, hypothesis in zip(retry_rows, retried, strict=True):
                hypotheses[row] = hypothesis
        return hypotheses

    def _recognize(self, batch: Sequence[Window], subsample: Sequence[bool]) -> list[Hypothesis]:
        """Decode each window once. `subsample` says which have their padding subsampled."""
        audio = self._encode([window.samples for window in batch], subsample)
        # Decoding overwrites finished rows, and word alignment needs them afterwards.
        state = self._decoder.start(audio.copy() if self._options.timestamps else audio)
        first_steps = self._detect_languages(state, batch)
        prefixes = [self._prompt + self._start_sequence(step.language) for step in first_steps]
        max_tokens = self._decoder.max_positions - len(prefixes[0])
        sequences = [
            TokenSequence(self._end_token, max_tokens, _FAST_MAX_REPEAT if subsampled else math.inf)
            for subsampled in subsample
        ]
        greedy_decode(self._decoder, state, self._tensor(prefixes), self._suppressed, sequences)
        hypotheses = []
        for row, (step, sequence) in enumerate(zip(first_steps, sequences, strict=True)):
            tokens = self._text_tokens(sequence, no_speech=step.no_speech)
            text = self._detokenize(tokens).strip()
            words = None
            if text and self._options.timestamps:
                words = self._align_words(audio.row(row), batch[row], step.language, tokens)
            hypotheses.append(
                Hypothesis(
                    text,
                    step.language,
                    language_confident=step.language_confident,
                    looped=not sequence.reached_end,
                    confidence=sequence.confidence,
                    words=words,
                )
            )
        return hypotheses

    def _encode(self, windows: Sequence[Samples], subsample: Sequence[bool]) -> EncodedAudio:
        def encode(rows: slice) -> EncodedAudio:
            layouts = []
            if any(subsample[rows]):
                layouts = [
                    subsampled_layout(len(samples) if subsampled else self.window, self._positions)
                    for samples, subsampled in zip(windows[rows], subsample[rows], strict=True)
                ]
            return self._encoder(self._features(windows[rows]), layouts)

        # On a CPU a batch gains nothing in the encoder, and one window fits the caches better.
        size = 1 if self._device.type == "cpu" else len(windows)
        batches = [encode(slice(start, start + size)) for start in range(0, len(windows), size)]
        return EncodedAudio.concatenate(batches)

    def _detect_languages(self, state: DecoderState, batch: Sequence[Window]) -> list[_FirstStep]:
        """Run one decoder step to read each window's language and no-speech probability."""
        hidden = self._decoder.feed(state, self._tensor([[self._start_token]] * len(batch)))
        state.position = 0
        logits = require_finite(self._decoder.logits(hidden))
        no_speech = logits.softmax(-1)[:, self._no_speech_token] > _NO_SPEECH_THRESHOLD
        codes = list(self._languages)
        probability, best = logits[:, list(self._languages.values())].softmax(-1).max(-1)
        confident = (probability > _LANGUAGE_THRESHOLD) & ~no_speech
        results = zip(batch, best.tolist(), confident.tolist(), no_speech.tolist(), strict=True)
        steps = []
        for window, index, is_confident, is_no_speech in results:
            detected = self._tuned_language or codes[index]
            language = window.tracker.choose(window.offset, detected, confident=is_confident)
            steps.append(_FirstStep(language, is_confident, is_no_speech))
        return steps

    def _text_tokens(self, sequence: TokenSequence, *, no_speech: bool) -> list[int]:
        """Return the sequence without special tokens, or nothing if it is a hallucination."""
        is_short = len(sequence.tokens) <= _MAX_HALLUCINATED_TOKENS
        if no_speech and (is_short or not sequence.reached_end):
            return []
        return [token for token in sequence.tokens if token < self._end_token]

    def _align_words(
        self, audio: EncodedAudio, window: Window, language: str, tokens: list[int]
    ) -> list[Word]:
        start_sequence = self._start_sequence(language)
        heads = self._checkpoint.alignment_heads
        scores = self._decoder.attention(audio, self._tensor([start_sequence + tokens]), heads)
        audio_positions = max(len(window.samples) // POSITION, 1)
        # The step that reads one token attends to the audio of the next.
        starts = token_starts(scores[:, len(start_sequence) - 1 :, :audio_positions])
        spaced = self._options.translate or language not in WRITTEN_WITHOUT_SPACES
        return timed_words(tokens, starts, self._detokenize, spaced=spaced)

    def _start_sequence(self, language: str) -> list[int]:
        return self._checkpoint.start_sequence(language, translate=self._options.translate)

    def _tensor(self, tokens: list[int] | list[list[int]]) -> Tensor:
        return torch.tensor(tokens, dtype=torch.long, device=self._device)


def _is_unreliable(hypothesis: Hypothesis) -> bool:
    confidence = hypothesis.confidence or 0
    return hypothesis.looped or not hypothesis.text or confidence < _FAST_MIN_CONFIDENCE
