"""Gives a transcript's words their speakers, from a diarization's turns."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardwork.inference.word_pieces import text_by_word

Segment = dict[str, Any]

# A word that no turn touches looks this far on either side, in seconds.
_REACHES = (0.01, 0.1, 0.2, 0.4, 0.8, 1.6, 3.2, 10, 60, 1e9)


class Turn(NamedTuple):
    """A time in which one speaker talks, in seconds. Turns may overlap."""

    start: float
    end: float
    speaker: str

    @classmethod
    def of(cls, start: Any, end: Any, speaker: object) -> "Turn":
        """Raises TypeError or ValueError unless the times are a span."""
        if not -math.inf < float(start) <= float(end) < math.inf:
            raise ValueError
        return cls(float(start), float(end), str(speaker))


def with_speakers(segments: Sequence[Segment], turns: Iterable[Turn]) -> list[Segment]:
    """The segments, split at each change of speaker. One without words stays whole."""
    spans = [span for segment in segments for span in segment.get("words") or [segment]]
    times = np.array([[span["start"], span["end"]] for span in spans], float).reshape(-1, 2)
    speakers = iter(_speakers(times, turns))
    labelled: list[Segment] = []
    for segment in segments:
        if words := segment.get("words"):
            labelled += _split(segment, [next(speakers) for _ in words])
        else:
            labelled.append({**segment, "speaker": next(speakers)})
    return labelled


def _speakers(times: NDArray[np.float64], turns: Iterable[Turn]) -> list[str | None]:
    """Who talks longest in each span, or nearest to it. In a tie, the last speaker goes on."""
    by_speaker: dict[str, list[list[float]]] = defaultdict(list)
    for start, end, speaker in sorted(turns):
        own = by_speaker[speaker]
        if own and start <= own[-1][1]:
            own[-1][1] = max(own[-1][1], end)
        else:
            own.append([start, end])
    names = list(by_speaker)
    seconds = np.zeros((len(times), len(names)))
    for reach in _REACHES:
        rows = np.flatnonzero(~(seconds > 0).any(axis=1))
        widened = times[rows] + [-reach, reach]
        for column, own in enumerate(by_speaker.values()):
            edges = np.array(own)
            lengths = np.diff(edges).ravel()
            talked = np.stack([lengths.cumsum() - lengths, lengths.cumsum()], axis=1)
            until = np.interp(widened, edges.ravel(), talked.ravel())
            seconds[rows, column] = (until[:, 1] - until[:, 0]).round(6)
    speakers: list[str | None] = []
    for row in seconds.tolist():
        best = [name for name, own in zip(names, row, strict=True) if own == max(row) > 0]
        last = speakers[-1] if speakers else None
        speakers.append(last if last in best else next(iter(best), None))
    return speakers


def _split(segment: Segment, speakers: Sequence[str | None]) -> Iterator[Segment]:
    if len(set(speakers)) == 1:
        yield {**segment, "speaker": speakers[0]}
        return
    words = segment["words"]
    pieces = text_by_word(segment["text"] or "", [word["text"] or "" for word in words])
    for speaker, run in groupby(range(len(words)), speakers.__getitem__):
        places = list(run)
        yield {
            **segment,
            "start": words[places[0]]["start"],
            "end": words[places[-1]]["end"],
            "text": "".join(pieces[place] for place in places).strip(),
            "words": [words[place] for place in places],
            "speaker": speaker,
        }
