"""Transcribes recordings of any length with a model that hears one window at a time."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

from shardwork.inference.media.audio.chunking import halves, is_silent, windows
from shardwork.inference.media.audio.excerpt import Excerpt
from shardwork.inference.media.audio.recording import RATE, Recording, Track
from shardwork.inference.models.devices import Batches
from shardwork.inference.models.speech.recognizer import (
    Asked,
    Hypothesis,
    LanguageTracker,
    Recognizer,
    Window,
)
from shardwork.inference.models.speech.transcript import Passage, Transcript, columns

# A window that derails the model is heard again in halves, down to about half of this.
_SHORTEST_TO_SPLIT = 8 * RATE


class _Pending(NamedTuple):
    window: Window
    transcript: Transcript


class Transcriber:
    def __init__(self, recognizer: Recognizer, batch_size: int, asked: Asked) -> None:
        self.batch_size = batch_size
        self._recognizer, self._asked = recognizer, asked
        self._batches = Batches(batch_size)

    def __call__(self, items: Sequence[Recording]) -> list[dict[str, Any]]:
        """Batches hold windows of several recordings, and only one is in memory at a time."""
        languages = [item.language or self._asked.language for item in items]
        rows = [
            [Transcript(track, self._excerpt(track, item.length)) for track in item.tracks]
            for item in items
        ]
        audible = (
            pending
            for row, language in zip(rows, languages, strict=True)
            for transcript in row
            for pending in self._windows(transcript, LanguageTracker(language))
        )
        while batch := list(islice(audible, self.batch_size)):
            for (window, transcript), heard in self._hear(batch):
                if heard.text:
                    passage = Passage(window.offset, len(window.samples), heard)
                    transcript.passages.append(passage)
        return [columns(*pair, self._asked) for pair in zip(rows, languages, strict=True)]

    def _excerpt(self, track: Track, length: int) -> Excerpt:
        # Exact mode hears what fits in one window as it is, like any other program would.
        as_it_is = length <= self._recognizer.window and not self._asked.fast
        if track.speech is None or (as_it_is and len(track.speech)):
            return Excerpt.whole(length)
        return Excerpt.around(track.speech, length)

    def _windows(self, transcript: Transcript, voice: LanguageTracker) -> Iterator[_Pending]:
        offset, blocks = 0, transcript.excerpt.of(transcript.track.blocks())
        for samples in windows(blocks, self._recognizer.window):
            if not is_silent(samples):
                yield _Pending(Window(samples, voice, offset), transcript)
            offset += len(samples)

    def _hear(self, batch: Sequence[_Pending]) -> Iterator[tuple[_Pending, Hypothesis]]:
        answers = self._batches.map(self._recognizer, [pending.window for pending in batch])
        for pending, heard in zip(batch, answers, strict=True):
            if heard.derailed and len(pending.window.samples) >= _SHORTEST_TO_SPLIT:
                for half, again in self._hear(_halved(pending, heard.language)):
                    yield half, again._replace(sure=heard.sure)
            else:
                yield pending, heard


def _halved(pending: _Pending, language: str | None) -> list[_Pending]:
    samples, _, offset = pending.window
    first, second = halves(samples)
    parts = [(first, offset), (second, offset + len(first))]
    return [
        _Pending(Window(half, LanguageTracker(language), at), pending.transcript)
        for half, at in parts
    ]
