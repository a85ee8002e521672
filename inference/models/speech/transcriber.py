"""Transcription of recordings of any length, with a model that takes fixed-size windows."""

from collections.abc import Collection, Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

from shardwork.connectors.errors import RowError
from shardwork.inference.media.audio.chunking import is_silent, split_into_windows
from shardwork.inference.media.audio.excerpt import Excerpt
from shardwork.inference.media.audio.recording import RATE, Recording, Track, within
from shardwork.inference.models.devices import AdaptiveBatcher
from shardwork.inference.models.speech.recognizer import (
    DecodeOptions,
    LanguageTracker,
    Recognizer,
    Window,
)
from shardwork.inference.models.speech.retry import Decoded, WindowRetry
from shardwork.inference.models.speech.transcript import Passage, Transcript, transcript_columns

_MAX_ROUNDS_FOR_MISSED_SPEECH = 3
# For less, a short recording in exact mode keeps the answer that transformers gives.
_MIN_SPEECH_TO_DIFFER = RATE * 3 // 5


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
            for item, row, language in zip(items, rows, languages, strict=True)
            for transcript in row
            for pending in self._windows(transcript, LanguageTracker(language), item.length)
        )
        while batch := list(islice(pending_windows, self.batch_size)):
            results = self._recognize([pending.window for pending in batch])
            for (_, transcript), decoded in zip(batch, results, strict=True):
                transcript.passages += [
                    Passage(window.offset, len(window.samples), hypothesis)
                    for window, hypothesis in decoded
                    if hypothesis.text
                ]
        return [
            transcript_columns(row, language, self._options)
            for row, language in zip(rows, languages, strict=True)
        ]

    def _is_left_as_it_is(self, length: int) -> bool:
        """Exact mode leaves audio that fits in one window unchanged, to match transformers."""
        return length <= self._recognizer.window and not self._options.fast

    def _excerpt(self, track: Track, length: int) -> Excerpt:
        if track.speech is None or (self._is_left_as_it_is(length) and len(track.speech)):
            return Excerpt.whole(length)
        return Excerpt.around_speech(track.speech, length)

    def _windows(
        self, transcript: Transcript, tracker: LanguageTracker, length: int
    ) -> Iterator[_PendingWindow]:
        offset = 0
        speech = transcript.track.speech
        if speech is not None:
            speech = transcript.excerpt.from_track(speech)
            if self._is_left_as_it_is(length):
                speech = speech[speech[:, 1] - speech[:, 0] >= _MIN_SPEECH_TO_DIFFER]
        blocks = transcript.excerpt.extract(transcript.track.blocks())
        for samples in split_into_windows(blocks, self._recognizer.window):
            if not is_silent(samples):
                self._require_language(tracker.requested)
                own = None if speech is None else within(speech, offset, len(samples))
                yield _PendingWindow(Window(samples, tracker, offset, own), transcript)
            offset += len(samples)

    def _require_language(self, code: str | None) -> None:
        if code and self._languages and code not in self._languages:
            raise RowError("invalid_record", f"The model does not support the language {code!r}.")

    def _recognize(
        self, windows: Sequence[Window], rounds: int = _MAX_ROUNDS_FOR_MISSED_SPEECH
    ) -> list[Decoded]:
        """Decode windows, and again in pieces where the model has looped or has missed speech."""
        hypotheses = self._batcher.map(self._recognizer, windows)
        retries = [
            WindowRetry(*pair, may_miss=rounds > 0)
            for pair in zip(windows, hypotheses, strict=True)
        ]
        pieces = [piece for retry in retries for piece in retry.pieces]
        again = iter(self._recognize(pieces, rounds - 1) if pieces else ())
        return [retry.choose(list(islice(again, len(retry.pieces)))) for retry in retries]
