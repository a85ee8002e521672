"""Transcribes recordings of any length with a model that hears one window at a time."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple, Protocol

from shardwork.inference.audio.pauses import is_silent, windows
from shardwork.inference.audio.recording import Recording, Samples

_WRITTEN_WITHOUT_SPACES = {"bo", "ja", "km", "lo", "my", "th", "yue", "zh"}


class Window(NamedTuple):
    samples: Samples
    language: str | None
    recording: int
    """Windows of one recording come in order, and are all to be in one language."""


class Heard(NamedTuple):
    text: str
    language: str | None


class Recognizer(Protocol):
    window: int
    """The most samples in one window."""

    def __call__(self, batch: Sequence[Window]) -> list[Heard]: ...


def transcribe(
    recognizer: Recognizer, recordings: Sequence[Recording], batch_size: int, language: str | None
) -> list[dict[str, Any]]:
    """Batches hold windows of several recordings, and only one batch is in memory at a time."""
    languages = [recording.language or language for recording in recordings]
    texts: list[list[str]] = [[] for _ in recordings]

    def audible() -> Iterator[Window]:
        for index, recording in enumerate(recordings):
            for samples in windows(recording.blocks(), recognizer.window):
                if not is_silent(samples):
                    yield Window(samples, languages[index], index)

    pending = audible()
    while batch := list(islice(pending, batch_size)):
        for window, heard in zip(batch, recognizer(batch), strict=True):
            if heard.text:
                texts[window.recording].append(heard.text)
                languages[window.recording] = languages[window.recording] or heard.language
    return [
        {"text": ("" if code in _WRITTEN_WITHOUT_SPACES else " ").join(parts), "language": code}
        for parts, code in zip(texts, languages, strict=True)
    ]
