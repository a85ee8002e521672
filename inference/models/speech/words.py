"""Groups timed tokens into words."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from shardwork.inference.media.audio.recording import RATE
from shardwork.inference.models.speech.recognizer import WRITTEN_WITHOUT_SPACES, Window, Word


class TimedToken(NamedTuple):
    """A token, with the frames that it spans."""

    id: int
    start: int
    end: int


def ctc_tokens(best: Sequence[int], blank: int | None) -> Iterator[TimedToken]:
    """The tokens of a CTC path, which has each frame's best."""
    start = 0
    for token, run in groupby(best):
        end = start + len(list(run))
        if token != blank:
            yield TimedToken(token, start, end)
        start = end


def subword_times(
    tokens: Iterable[TimedToken], tokenizer: Tokenizer, frame_seconds: float, window: Window
) -> list[Word]:
    """The words of a model that gives each token its frames. They do not overlap."""
    seconds = len(window.samples) / RATE
    stream = DecodeStream(skip_special_tokens=True)

    def time(frame: int) -> float:
        return min(frame * frame_seconds, seconds)

    fragments = [
        Word(time(token.start), time(token.end), text)
        for token in tokens
        if (text := stream.step(tokenizer, token.id))
    ]
    words = join_fragments(fragments, spaced=window.tracker.requested not in WRITTEN_WITHOUT_SPACES)
    limits = [*(word.start for word in words), seconds][1:]
    return [
        word._replace(end=min(word.end, limit)) for word, limit in zip(words, limits, strict=True)
    ]


def join_fragments(fragments: Iterable[Word], *, spaced: bool) -> list[Word]:
    """Join pieces of words, attaching punctuation to the adjacent word.

    `spaced` says whether the language puts spaces between words.
    """
    words: list[Word] = []
    for fragment in fragments:
        text = fragment.text
        has_letters = any(map(str.isalnum, text))
        if not words:
            words.append(fragment)
        elif has_letters and not any(map(str.isalnum, words[-1].text)):
            words[-1] = fragment._replace(text=words[-1].text + text)
        elif text.startswith(" ") or (has_letters and not spaced and not text.isascii()):
            words.append(fragment)
        else:
            # Punctuation is aligned to the pause after a word, so it does not extend the word.
            end = fragment.end if has_letters else words[-1].end
            words[-1] = Word(words[-1].start, end, words[-1].text + text)
    return [word for word in words if word.text.strip()]
