"""Transcribes recordings of any length with a model that hears one window at a time."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple, Protocol

from shardwork.inference.audio.pauses import halves, is_silent, windows
from shardwork.inference.audio.recording import RATE, Recording, Samples

_WRITTEN_WITHOUT_SPACES = {"bo", "ja", "km", "lo", "my", "th", "yue", "zh"}


# A window that fills the decoder is heard again in halves, unless it is too short to hold that
# many words: then the model is only repeating itself.
_SHORTEST_TO_SPLIT = 12 * RATE


class Voice:
    """The language of one recording, as its windows are heard in order.

    A ring tone or music at the start must not decide it, or what follows would be translated. So
    each window may have its own, and an unsure one keeps the last that was sure.
    """

    def __init__(self, given: str | None) -> None:
        self.given = given
        self._last_sure: str | None = None

    def choose(self, likeliest: str, sure: bool) -> str:
        if sure:
            self._last_sure = likeliest
        return self.given or self._last_sure or likeliest


class Window(NamedTuple):
    samples: Samples
    voice: Voice


class Heard(NamedTuple):
    text: str
    language: str | None
    sure: bool = True
    """Of the language."""
    cut_short: bool = False


class Recognizer(Protocol):
    window: int
    """The most samples in one window."""

    def __call__(self, batch: Sequence[Window]) -> list[Heard]: ...


def transcribe(
    recognizer: Recognizer, recordings: Sequence[Recording], batch_size: int, language: str | None
) -> list[dict[str, Any]]:
    """Batches hold windows of several recordings, and only one batch is in memory at a time."""
    voices = [Voice(recording.language or language) for recording in recordings]
    said: dict[Voice, list[tuple[Heard, int]]] = {voice: [] for voice in voices}
    audible = (
        Window(samples, voice)
        for recording, voice in zip(recordings, voices, strict=True)
        for samples in windows(recording.blocks(), recognizer.window)
        if not is_silent(samples)
    )
    while batch := list(islice(audible, batch_size)):
        for window, heard in _hear(recognizer, batch):
            if heard.text:
                said[window.voice].append((heard, len(window.samples)))
    return [_joined(voice, said[voice]) for voice in voices]


def _hear(recognizer: Recognizer, batch: Sequence[Window]) -> Iterator[tuple[Window, Heard]]:
    for window, heard in zip(batch, recognizer(batch), strict=True):
        if heard.cut_short and len(window.samples) >= _SHORTEST_TO_SPLIT:
            parts = [Window(half, Voice(heard.language)) for half in halves(window.samples)]
            for part, again in _hear(recognizer, parts):
                yield Window(part.samples, window.voice), again._replace(sure=heard.sure)
        else:
            yield window, heard


def _joined(voice: Voice, said: Sequence[tuple[Heard, int]]) -> dict[str, Any]:
    """The row's language is the one heard longest, among the windows that were sure if any were."""
    lengths = Counter[str | None]()
    for heard, length in [part for part in said if part[0].sure] or said:
        lengths[heard.language] += length
    language = lengths.most_common(1)[0][0] if lengths else voice.given
    space = "" if language in _WRITTEN_WITHOUT_SPACES else " "
    return {"text": space.join(heard.text for heard, _ in said), "language": language}
