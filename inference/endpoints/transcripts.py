"""The parser of transcripts, in the response formats that common servers use."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any

import jmespath

from shardwork.connectors.text import storable
from shardwork.inference.endpoints.responses import ResponseReader, nested_json, number, unwrap
from shardwork.inference.languages import code_or_name
from shardwork.inference.media.audio.recording import RATE
from shardwork.inference.models.speech.recognizer import Hypothesis
from shardwork.inference.models.speech.transcript import Passage, merge_passages
from shardwork.inference.rows import Answer

_TEXT_PATHS = ("text", "transcript", "results.transcripts[0].transcript", "processed_transcript")
_TEXT = jmespath.compile(f"not_null({', '.join(_TEXT_PATHS)})")
_LANGUAGE = jmespath.compile("language || languages[0].code || languages[0]")


def read(reader: ResponseReader, response: Any, start: float, seconds: float) -> Answer:
    """Return the columns of a chunk that begins `start` seconds into its row.

    Columns other than the text are taken from their usual places if they are valid there. A path
    that the user gave must lead to a valid value.
    """
    body, text = next(_candidates(response), ({}, None))
    if "text" in reader.settings:
        text = reader.value("text", response)
    elif text is None:
        raise ValueError(f"The reply has none of {', '.join(_TEXT_PATHS)}. Set response.text.")
    columns: Answer = {"text": None if text is None else _text(text)}
    defaults = {
        "language": (_LANGUAGE.search(body), code_or_name),
        "confidence": (body.get("confidence"), _confidence),
        "segments": (
            body.get("segments") or body.get("chunks") or _segment_around(body.get("words"), text),
            lambda found: _segments(found, body.get("words"), start, seconds),
        ),
    }
    for name, (value, convert) in defaults.items():
        columns[name] = None
        if name in reader.settings:
            value = reader.value(name, response)
            columns[name] = None if value is None else convert(value)
        elif value is not None:
            with suppress(ValueError):
                columns[name] = convert(value)
    return columns


def join(answers: Sequence[Answer], durations: Sequence[float], language: str | None) -> Answer:
    """Merge the transcripts of a row's chunks. `language` is the one that the row states."""
    if len(answers) == 1 or all(chunk["text"] is None for chunk in answers):
        return {**answers[0], "language": answers[0]["language"] or language}
    passages = []
    for chunk, seconds in zip(answers, durations, strict=True):
        if chunk["text"]:
            hypothesis = Hypothesis(
                chunk["text"], chunk["language"], confidence=chunk["confidence"]
            )
            passages.append(Passage(0, round(seconds * RATE), hypothesis))
    per_chunk = [chunk["segments"] for chunk in answers if chunk["text"] or chunk["segments"]]
    segments = None
    if per_chunk and None not in per_chunk:
        segments = list(chain.from_iterable(per_chunk))
    return {**merge_passages(passages, language), "segments": segments}


def _candidates(response: Any) -> Iterator[tuple[dict[str, Any], Any]]:
    """Yield each text in a usual place, with the object that holds it."""
    for layer in unwrap(response):
        if isinstance(layer, dict):
            text = _TEXT.search(layer)
            if text is not None:
                yield layer, text
        elif isinstance(layer, str) and nested_json(layer) is None:
            yield {}, layer


def _text(value: Any) -> str:
    texts = value if isinstance(value, list) and value else [value]
    if not all(isinstance(text, str) for text in texts):
        raise ValueError("The reply's text is not a string, or a list of them.")
    return storable(" ".join(filter(None, (text.strip() for text in texts))))


def _confidence(value: Any) -> float:
    if not 0 <= (confidence := number(value, "confidence")) <= 1:
        raise ValueError("The reply's confidence is not between 0 and 1.")
    return confidence


def _segment_around(words: Any, text: Any) -> list[dict[str, Any]] | None:
    """Make one segment for words that come without segments."""
    if not (isinstance(words, list) and words and all(isinstance(w, dict) for w in words)):
        return None
    return [{"start": words[0].get("start"), "end": words[-1].get("end"), "text": text}]


def _segments(found: Any, all_words: Any, start: float, seconds: float) -> list[dict[str, Any]]:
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
            for word in spans(all_words):
                middle = (word["start"] + word["end"]) / 2
                earlier = (segment for segment in reversed(segments) if segment["start"] <= middle)
                owner = next(earlier, segments[0])
                owner["words"] = [*(owner["words"] or ()), word]
    return segments


def _span(given: dict[str, Any], start: float, seconds: float) -> dict[str, Any]:
    """Parse a segment or a word, and make its times relative to the row."""
    times = given.get("timestamp")
    if not (isinstance(times, list) and len(times) == 2):
        times = [given.get("start"), given.get("end")]
    first = number(times[0], "start")
    # Whisper leaves the last end open when the audio stops in mid-word.
    last = seconds if times[1] is None else number(times[1], "end")
    # Whisper's last time can lie in the padding of its 30 s window.
    if not 0 <= first <= last <= seconds + 30:
        raise ValueError(f"The reply's times are not seconds within the {seconds:.1f} s sent.")
    return {
        "start": round(start + first, 3),
        "end": round(start + last, 3),
        "text": _text(given.get("text", given.get("word"))),
    }
