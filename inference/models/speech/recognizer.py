"""The interface between the transcriber and a speech model: windows in, hypotheses out."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from shardwork.inference.media.audio.recording import Samples, Spans

WRITTEN_WITHOUT_SPACES = frozenset({"bo", "ja", "km", "lo", "my", "th", "yue", "zh"})
GPU_BATCHES_AT_ONCE = 4
"""A GPU's recognizer gets so many, to sort by length and to refill its slots from."""


class DecodeOptions(NamedTuple):
    """The job's settings that affect how speech is decoded."""

    fast: bool = False
    language: str | None = None
    timestamps: bool = False
    words: bool = False
    translate: bool = False
    prompt: str | None = None
    batch_size: int = 16
    """The most windows in one forward pass. A recognizer may be given more at a time."""


class LanguageTracker:
    """The language of one track, chosen window by window.

    A ring tone or music at the start must not decide the language, or the speech after it would
    be translated. So each window may have its own, and a window with an uncertain detection
    inherits the last confident one.
    """

    def __init__(self, requested: str | None, *, so_far: str | None = None) -> None:
        self.requested = requested
        """The language that the job or the row names. It overrides detection."""
        self._confident: dict[int, str] = {-1: so_far} if so_far else {}

    def choose(self, offset: int, detected: str, *, confident: bool) -> str:
        """Record the detection for the window at `offset`, and return the language to decode in.

        Later windows never count, even when this one is being decoded again.
        """
        self._confident.pop(offset, None)
        if confident:
            self._confident[offset] = detected
        last = max((earlier for earlier in self._confident if earlier <= offset), default=offset)
        return self.requested or self._confident.get(last, detected)


class Window(NamedTuple):
    """A chunk of a track that fits the model's input."""

    samples: Samples
    tracker: LanguageTracker
    offset: int = 0
    """The index of its first sample in the track's excerpt."""
    speech: Spans | None = None
    """From its own start. None if no speech detection ran."""


class Word(NamedTuple):
    """A word with its start and end in seconds."""

    start: float
    end: float
    text: str
    """Includes the leading space, if there is one."""


class ForeignSpeech(NamedTuple):
    """A range of a window's samples that seems to be in another language than was decoded."""

    start: int
    end: int
    language: str


class Hypothesis(NamedTuple):
    """A model's transcript of one window."""

    text: str
    language: str | None
    language_confident: bool = True
    looped: bool = False
    """Whether decoding was stopped by a repetition loop or the token limit."""
    confidence: float | None = None
    words: Sequence[Word] | None = None
    """Word times from the window's start, if they are requested and the model provides them."""
    token_times: Sequence[float] | None = None
    """Roughly where in the window the model heard what it wrote, in seconds, if that is known."""
    foreign: Sequence[ForeignSpeech] = ()


class Recognizer(Protocol):
    """A loaded speech model that returns one hypothesis per window."""

    window: int
    """The maximum number of samples in a window."""

    def __call__(self, batch: Sequence[Window]) -> list[Hypothesis]: ...
