"""A step that removes names, numbers and e-mail addresses from a transcript: `demo.redact:row`.

Copy it, and give `find` your own patterns or a named-entity model.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

MARK = "[redacted]"

_DIGIT = r"(?:\d|\b(?:zero|oh|one|two|three|four|five|six|seven|eight|nine)\b)"
_PATTERNS = re.compile(
    rf"(?i:{_DIGIT}(?:[ ,.-]*{_DIGIT}){{3,}})"
    r"|[\w.+-]+@[\w-]+(?:\.[\w-]+)+"
    r"|(?:(?i:name is|this is)|Mrs?\.?|Ms\.?|Miss|Dr\.?) (?P<name>[A-Z][\w'-]+(?: [A-Z][\w'-]+)*)"
)

Row = dict[str, Any]


def find(text: str) -> Iterator[tuple[int, int]]:
    """The start and end of each span to remove."""
    for match in _PATTERNS.finditer(text):
        yield match.span("name") if match["name"] else match.span()


def row(row: Row) -> Row:
    """Replace each word in a span, so that it keeps its time. The texts are then made of the words.

    A span may run over several segments, so the words are searched in order, and again by speaker.
    """
    for column in ("text", "raw_text"):
        if row.get(column):
            row[column] = " ".join(_redacted(row[column].split()))
    segments = row.get("segments") or []
    in_order, by_speaker = [], defaultdict(list)
    for segment in segments:
        in_order += segment["words"] or [segment]
        by_speaker[segment.get("speaker"), segment["channel"]] += segment["words"] or [segment]
    for parts in (*by_speaker.values(), in_order):
        split = [(part["text"] or "").split() for part in parts]
        words = iter(_redacted([word for some in split for word in some]))
        for part, some in zip(parts, split, strict=True):
            part["text"] = " ".join(next(words) for _ in some)
    for segment in segments:
        if segment["words"]:
            segment["text"] = " ".join(word["text"] for word in segment["words"])
    if segments:
        row["text"] = " ".join(segment["text"] for segment in segments)
    return row


def _redacted(words: list[str]) -> list[str]:
    text = " ".join(words)
    is_hidden = bytearray(len(text))
    for start, end in find(text):
        is_hidden[start:end] = b"\1" * (end - start)
    return [
        MARK + word[0][len(word[0].rstrip(".,?!")) :]
        if any(is_hidden[word.start() : word.end()])
        else word[0]
        for word in re.finditer(r"\S+", text)
    ]
