"""Turns a transcript into subtitle cues that can be read: short, well broken and in sequence."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby
from typing import Any, NamedTuple

from shardwork.inference.word_pieces import text_by_word

MIN_SECONDS = 1.0
_MAX_SECONDS = 7.0
# In characters a second: the speed that a cue is given time for, and the most that is ever asked.
_READING_SPEED = 17
_MAX_READING_SPEED = 25
# A cue does not stay through a longer pause.
_MAX_PAUSE_SECONDS = 1.5
# Cues that are later than this get less time, or they would never catch up with the speech.
_MAX_DELAY_SECONDS = 3.0

_SENTENCE_END = re.compile(r"""[.?!\u2026\u3002\uff1f\uff01\u061f\u0964]["'\u201d\u00bb)]*$""")
_CLAUSE_END = re.compile(r"""[,;:\u2014\u3001\uff0c\u060c]["'\u201d\u00bb)]*$""")
# What it costs to end a cue or a line, by what comes before.
_AT_SENTENCE, _AT_CLAUSE, _MIDWAY = 0.0, 1.0, 4.0
_COST_OF_A_CUE = 0.5


@dataclass(frozen=True)
class Layout:
    """The limits of one cue."""

    max_line_chars: int = 42
    max_lines: int = 2


class Cue(NamedTuple):
    """One subtitle. Its first line leaves room for the speaker's label."""

    start: float
    end: float
    speaker: str | None
    lines: Sequence[str]


class _CueWord(NamedTuple):
    """A word, or as much of one as fits a line."""

    start: float
    end: float
    text: str
    """With its leading space, if it has one."""
    ends_segment: bool


def cues(row: dict[str, Any], layout: Layout, labels: dict[str | None, str]) -> list[Cue]:
    """A row's cues, in order. `labels` has what stands before each speaker's text."""
    segments = sorted(spoken_segments(row), key=lambda segment: segment["start"])
    found: list[Cue] = []
    for speaker, run in groupby(segments, lambda segment: segment["speaker"]):
        indent = len(labels.get(speaker, ""))
        words = [word for one in run for word in _words(one, layout.max_line_chars - indent)]
        for some in _group(words, layout, indent):
            end = max(word.end for word in some)
            found.append(Cue(some[0].start, end, speaker, _lines(some, layout, indent)))
    return _in_sequence(sorted(found, key=lambda cue: cue.start), row.get("duration") or math.inf)


def spoken_segments(row: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """The segments that have text, or the whole text, with times and a speaker or channel."""
    for segment in row["segments"] or [{"start": 0, "end": None, "text": row.get("text")}]:
        if text := " ".join((segment["text"] or "").split()):
            start = _time(segment["start"], 0)
            end = max(_time(segment["end"], row.get("duration") or start), start)
            channel = segment.get("channel")
            name = " ".join((segment.get("speaker") or "").split())
            speaker = name or (None if channel is None else str(channel))
            yield {**segment, "start": start, "end": end, "text": text, "speaker": speaker}


def _time(seconds: float | None, default: float) -> float:
    return min(max(seconds, 0), 1e9) if seconds is not None and not math.isnan(seconds) else default


def _words(segment: dict[str, Any], width: int) -> list[_CueWord]:
    """The segment's own text in parts that fit a line, timed by its words or by their length."""
    timed = segment.get("words") or [segment]
    pieces = text_by_word(" " + segment["text"], [word["text"] or "" for word in timed])
    words: list[_CueWord] = []
    for word, piece in zip(timed, pieces, strict=True):
        start = _time(word["start"], segment["start"])
        seconds = max(_time(word["end"], start) - start, 0)
        # Text without spaces is broken after its punctuation, and else anywhere.
        parts = re.findall(rf" ?\S{{1,{width}}}(?!\S)| ?\S[^\w\s]{{0,{min(width - 1, 2)}}}", piece)
        offsets = [start + seconds * at / len(piece) for at in accumulate(map(len, parts))]
        words += map(_CueWord, [start, *offsets], offsets, parts, [False] * len(parts))
    return [*words[:-1], words[-1]._replace(ends_segment=True)]


def _break_cost(word: _CueWord, following: _CueWord) -> float:
    if word.ends_segment or _SENTENCE_END.search(word.text):
        return _AT_SENTENCE
    cost = _AT_CLAUSE if _CLAUSE_END.search(word.text) else _MIDWAY
    return cost * (1 - min(max(following.start - word.end, 0), 0.5) * 1.6)


def _group(words: Sequence[_CueWord], layout: Layout, indent: int) -> list[Sequence[_CueWord]]:
    """The cheapest way to divide one speaker's words into cues."""
    best = [(0.0, 0), *[(math.inf, 0)] * len(words)]
    for first in range(len(words)):
        lines, used, inside = 1, indent - words[first].text.startswith(" "), 0.0
        for last in range(first, len(words)):
            word = words[last]
            used += len(word.text)
            if used > layout.max_line_chars and last > first:
                lines, used = lines + 1, len(word.text.lstrip())
            seconds = word.end - words[first].start
            if last > first and (lines > layout.max_lines or seconds > _MAX_SECONDS):
                break
            following = words[last + 1] if last + 1 < len(words) else None
            room = following.start - words[first].start if following else seconds + MIN_SECONDS / 2
            cost = (
                _COST_OF_A_CUE + inside + 10 * max(MIN_SECONDS - room, 0) + 1 / (last - first + 1)
            )
            cost += _break_cost(word, following) if following else 0
            best[last + 1] = min(best[last + 1], (best[first][0] + cost, first))
            if not following or following.start - word.end > _MAX_PAUSE_SECONDS:
                break
            # A cue that goes on past a sentence gives away what is yet to be said.
            inside += 2 * (_break_cost(word, following) == _AT_SENTENCE)
    groups, end = [], len(words)
    while end:
        groups.append(words[best[end][1] : end])
        end = best[end][1]
    return groups[::-1]


def _lines(words: Sequence[_CueWord], layout: Layout, indent: int) -> list[str]:
    """As few lines as will do, of even length, broken at punctuation where that is near."""
    width = layout.max_line_chars
    best: list[tuple[int, float, list[str]]] = [(0, 0.0, [])]
    for end in range(1, len(words) + 1):
        options: list[tuple[int, float, list[str]]] = []
        for first in reversed(range(end)):
            line = "".join(word.text for word in words[first:end]).lstrip()
            spare = width - len(line) - (0 if first else indent)
            if spare < 0 and options:
                break
            count, cost, lines = best[first]
            cost += 16 * (spare / width) ** 2
            cost += _break_cost(words[first - 1], words[first]) if first else 0
            options.append((count + 1, cost, [*lines, line]))
        best.append(min(options))
    return best[-1][2]


def _in_sequence(found: Sequence[Cue], duration: float) -> list[Cue]:
    """Give each cue time to be read. Where that runs into the next, the next one waits."""
    timed: list[Cue] = []
    for number, cue in enumerate(found, 1):
        free_from = timed[-1].end if timed else 0
        limit = found[number].start if number < len(found) else duration
        # A server's times may lie past the end.
        limit = math.inf if limit < cue.start else limit
        characters = sum(map(len, cue.lines))
        least = max(MIN_SECONDS, characters / _MAX_READING_SPEED)
        least /= 1 + max(free_from - cue.start - _MAX_DELAY_SECONDS, 0)
        # It may come a moment early, rather than keep the next one waiting.
        start = round(max(min(cue.start, max(limit - least, cue.start - 0.3)), free_from), 3)
        wanted = max(min(cue.end, start + _MAX_SECONDS), start + characters / _READING_SPEED)
        timed.append(
            cue._replace(start=start, end=round(max(min(wanted, limit), start + least), 3))
        )
    return timed
