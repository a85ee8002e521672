"""Transcription of recordings of any length, with a model that takes fixed-size windows."""

from collections.abc import Collection, Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

from shardwork.connectors.errors import RowError
from shardwork.inference.media.audio.chunking import is_silent, split_in_half, split_into_windows
from shardwork.inference.media.audio.excerpt import Excerpt
from shardwork.inference.media.audio.recording import RATE, Recording, Track
from shardwork.inference.models.devices import AdaptiveBatcher
from shardwork.inference.models.speech.recognizer import (
    DecodeOptions,
    Hypothesis,
    LanguageTracker,
    Recognizer,
    Window,
)
from shardwork.inference.models.speech.transcript import Passage, Transcript, transcript_columns

# A window on which the model loops is split in half and decoded again, if it is this long.
_MIN_SAMPLES_TO_SPLIT = 8 * RATE


class _PendingWindow(NamedTuple):
    """A window to decode, and the transcript that its hypothesis belongs to."""

    window: Window
    transcript: Transcript


class Transcriber:
    """A loaded speech model that splits recordings into windows and joins their hypotheses."""

    def __init__(
        self,
        recognizer: Recognizer,
        batch_size: int,
        options: DecodeOptions,
        languages: Collection[str] = (),
    ) -> None:
        """The recognizer gets `batch_size` windows at a time. `languages` are its own, if known."""
        self.batch_size = batch_size
        self._recognizer = recognizer
        self._options = options
        self._languages = languages
        self._batcher = AdaptiveBatcher(batch_size)

    def __call__(self, items: Sequence[Recording]) -> list[dict[str, Any]]:
        """Return the output columns for each recording.

        A batch may hold windows of several recordings, and only one batch is in memory at a time.
        """
        languages = [item.language or self._options.language for item in items]
        rows = [
            [Transcript(track, self._excerpt(track, item.length)) for track in item.tracks]
            for item in items
        ]
        pending_windows = (
            pending
            for row, language in zip(rows, languages, strict=True)
            for transcript in row
            for pending in self._windows(transcript, LanguageTracker(language))
        )
        while batch := list(islice(pending_windows, self.batch_size)):
            for (window, transcript), hypothesis in self._recognize(batch):
                if hypothesis.text:
                    passage = Passage(window.offset, len(window.samples), hypothesis)
                    transcript.passages.append(passage)
        return [
            transcript_columns(row, language, self._options)
            for row, language in zip(rows, languages, strict=True)
        ]

    def _excerpt(self, track: Track, length: int) -> Excerpt:
        # Exact mode leaves audio that fits in one window unchanged, to match transformers.
        keep_silence = length <= self._recognizer.window and not self._options.fast
        if track.speech is None or (keep_silence and len(track.speech)):
            return Excerpt.whole(length)
        return Excerpt.around_speech(track.speech, length)

    def _windows(
        self, transcript: Transcript, tracker: LanguageTracker
    ) -> Iterator[_PendingWindow]:
        offset = 0
        blocks = transcript.excerpt.extract(transcript.track.blocks())
        for samples in split_into_windows(blocks, self._recognizer.window):
            if not is_silent(samples):
                self._require_language(tracker.requested)
                yield _PendingWindow(Window(samples, tracker, offset), transcript)
            offset += len(samples)

    def _require_language(self, code: str | None) -> None:
        if code and self._languages and code not in self._languages:
            raise RowError("invalid_record", f"The model does not support the language {code!r}.")

    def _recognize(
        self, batch: Sequence[_PendingWindow]
    ) -> Iterator[tuple[_PendingWindow, Hypothesis]]:
        """Decode a batch, and bisect any long window on which the model loops."""
        hypotheses = self._batcher.map(self._recognizer, [pending.window for pending in batch])
        for pending, hypothesis in zip(batch, hypotheses, strict=True):
            if hypothesis.looped and len(pending.window.samples) >= _MIN_SAMPLES_TO_SPLIT:
                for half, retried in self._recognize(_split_window(pending, hypothesis.language)):
                    yield half, retried._replace(language_confident=hypothesis.language_confident)
            else:
                yield pending, hypothesis


def _split_window(pending: _PendingWindow, language: str | None) -> list[_PendingWindow]:
    samples, _, offset = pending.window
    first, second = split_in_half(samples)
    halves = [(first, offset), (second, offset + len(first))]
    return [
        _PendingWindow(Window(half, LanguageTracker(language), start), pending.transcript)
        for half, start in halves
    ]
