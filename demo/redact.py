"""A step that removes names, numbers and e-mail addresses from a transcript: `demo.redact:row`.

Copy it, and give `find` your own patterns or a named-entity model.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

MARK = "[redacted]"

_DIGIT = r"(?:\d|\b(?:zero|oh|one|two|three|four|five|six|seven|eight|nine)\b)"
_TITLE = r"(?:Mrs?|Ms|Miss|Dr)\.?"
_NAME = r"[^\W\d_a-z][\w'-]+"
_PATTERNS = re.compile(
    rf"(?i:{_DIGIT}(?:[ ,.-]*{_DIGIT}){{3,}})"
    r"|[\w.+-]+@[\w-]+(?:\.[\w-]+)+"
    rf"|(?:(?i:name is|this is)(?: {_TITLE})?|{_TITLE}) (?P<name>{_NAME}(?: {_NAME})*)"
)

Row = dict[str, Any]


def find(text: str) -> Iterator[tuple[int, int]]:
    """The start and end of each span to remove."""
    for match in _PATTERNS.finditer(text):
        yield match.span("name") if match["name"] else match.span()


def row(row: Row) -> Row:
    """Replace each word of a span wherever the row has it, so that it keeps its time.

    That also finds it in a text that `clean` has left without capitals or punctuation.
    """
    segments = row.get("segments") or []
    words = [word for segment in segments for word in segment["words"] or ()]
    places = [(row, "text"), (row, "raw_text"), *((part, "text") for part in (*segments, *words))]
    places = [(part, key) for part, key in places if part.get(key)]
    # A span may run over several segments, with another speaker's in between.
    by_speaker = defaultdict(list)
    for segment in segments:
        by_speaker[segment.get("speaker"), segment["channel"]].append(segment)
    texts = [row.get("text") or "", row.get("raw_text") or ""]
    for parts in (segments, words, *by_speaker.values()):
        texts.append(" ".join((part["text"] or "").strip() for part in parts))
    hidden = {key for text in texts for key in _found_words(text)}

    def replace(word: re.Match[str]) -> str:
        ending = word[0][len(word[0].rstrip(".,?!")) :]
        return MARK + ending if _key(word[0]) in hidden else word[0]

    for part, key in places:
        part[key] = re.sub(r"\S+", replace, part[key])
    return row


def _found_words(text: str) -> Iterator[str]:
    """The words that a span touches, whole and in the parts that their punctuation separates."""
    is_hidden = bytearray(len(text))
    for start, end in find(text):
        is_hidden[start:end] = b"\1" * (end - start)
    for word in re.finditer(r"\S+", text):
        if any(is_hidden[word.start() : word.end()]):
            yield from filter(None, [_key(word[0]), *re.findall(r"\w\w+", word[0].casefold())])


def _key(word: str) -> str:
    return re.sub(r"\W", "", word.casefold())
