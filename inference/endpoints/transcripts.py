"""Reads a transcript out of the replies that speech servers give."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import jmespath

from shardwork.connectors.text import storable
from shardwork.inference.endpoints.responses import ResponseReader, layers, nested_json, number
from shardwork.inference.languages import code_or_name
from shardwork.inference.media.audio.recording import RATE
from shardwork.inference.models.speech.recognizer import Hypothesis
from shardwork.inference.models.speech.transcript import Passage, merge_passages
from shardwork.inference.rows import Answer

_TEXT_PATHS = ("text", "transcript", "results.transcripts[0].transcript", "processed_transcript")
_TEXT = jmespath.compile(f"not_null({', '.join(_TEXT_PATHS)})")


def read(reader: ResponseReader, answer: Any, start: float, seconds: float) -> Answer:
    """The portion begins `start` seconds into its row.

    The other columns are taken from their usual places if they are usable there, and a path that
    the user gave must lead to a usable value.
    """
    body, text = next(_candidates(answer), ({}, None))
    if "text" in reader.response:
        text = reader.value("text", answer)
    elif text is None:
        raise ValueError(f"The reply has none of {', '.join(_TEXT_PATHS)}. Set response.text.")
    columns: Answer = {"text": None if text is None else _text(text)}
    usual = {
        "language": (body.get("language"), code_or_name),
        "confidence": (body.get("confidence"), _confidence),
        "segments": (
            body.get("segments") or body.get("chunks") or _around(body.get("words"), text),
            lambda found: _segments(found, body.get("words"), start, seconds),
        ),
    }
    for name, (value, convert) in usual.items():
        columns[name] = None
        if name in reader.response:
            value = reader.value(name, answer)
            columns[name] = None if value is None else convert(value)
        elif value is not None:
            with suppress(ValueError):
                columns[name] = convert(value)
    return columns


def join(read: Sequence[Answer], seconds: Sequence[float], language: str | None) -> Answer:
    """`language` is the row's own."""
    if len(read) == 1 or all(one["text"] is None for one in read):
        return {**read[0], "language": read[0]["language"] or language}
    heard = (Hypothesis(one["text"], one["language"], confidence=one["confidence"]) for one in read)
    passages = [
        Passage(0, round(length * RATE), one)
        for one, length in zip(heard, seconds, strict=True)
        if one.text
    ]
    timed = [one["segments"] for one in read if one["text"] or one["segments"]]
    whole = timed and None not in timed
    segments = [segment for some in timed for segment in some] if whole else None
    return {**merge_passages(passages, language), "segments": segments}


def _candidates(answer: Any) -> Iterator[tuple[dict[str, Any], Any]]:
    for layer in layers(answer):
        if isinstance(layer, dict) and (text := _TEXT.search(layer)) is not None:
            yield layer, text
        elif isinstance(layer, str) and nested_json(layer) is None:
            yield {}, layer


def _text(value: Any) -> str:
    pieces = value if isinstance(value, list) and value else [value]
    if not all(isinstance(piece, str) for piece in pieces):
        raise ValueError("The reply's text is not a string, or a list of them.")
    return storable(" ".join(filter(None, (piece.strip() for piece in pieces))))


def _confidence(value: Any) -> float:
    if not 0 <= (confidence := number(value, "confidence")) <= 1:
        raise ValueError("The reply's confidence is not between 0 and 1.")
    return confidence


def _around(words: Any, text: Any) -> list[dict[str, Any]] | None:
    """One segment for words that come without any."""
    if not (isinstance(words, list) and words and all(isinstance(w, dict) for w in words)):
        return None
    return [{"start": words[0].get("start"), "end": words[-1].get("end"), "text": text}]


def _segments(found: Any, loose_words: Any, start: float, seconds: float) -> list[dict[str, Any]]:
    def spans(values: Any) -> list[dict[str, Any]]:
        if not (isinstance(values, list) and all(isinstance(one, dict) for one in values)):
            raise ValueError("The reply's segments are not a list of objects.")
        return [_span(one, start, seconds) for one in values]

    segments = spans(found)
    for segment, given in zip(segments, found, strict=True):
        channel = given.get("channel")
        segment["channel"] = channel if type(channel) is int and 0 <= channel < 1 << 16 else None
        segment["words"] = None
        with suppress(ValueError):
            segment["words"] = spans(given.get("words"))
    segments.sort(key=lambda segment: segment["start"])
    # OpenAI lists the words beside the segments, and not in them.
    if segments and not any(segment["words"] for segment in segments):
        with suppress(ValueError):
            for word in spans(loose_words):
                middle = (word["start"] + word["end"]) / 2
                home = next((s for s in reversed(segments) if s["start"] <= middle), segments[0])
                home["words"] = [*(home["words"] or ()), word]
    return segments


def _span(given: dict[str, Any], start: float, seconds: float) -> dict[str, Any]:
    times = given.get("timestamp")
    if not (isinstance(times, list) and len(times) == 2):
        times = [given.get("start"), given.get("end")]
    # Whisper leaves the last end open when the audio stops in mid-word.
    first, last = (
        number(times[0], "start"),
        seconds if times[1] is None else number(times[1], "end"),
    )
    # Whisper's last time can lie in the padding of its 30 s window.
    if not 0 <= first <= last <= seconds + 30:
        raise ValueError(f"The reply's times are not seconds within the {seconds:.1f} s sent.")
    return {
        "start": round(start + first, 3),
        "end": round(start + last, 3),
        "text": _text(given.get("text", given.get("word"))),
    }
