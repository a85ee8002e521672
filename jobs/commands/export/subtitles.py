"""Transcripts as SRT or WebVTT, and file names for them that stay inside their folder."""

import hashlib
import html
import re
import unicodedata
from collections.abc import Container, Iterator
from typing import Any

from shardwork.inference.media.audio.formats import EXTENSIONS

_UNSAFE = re.compile(r'[\x00-\x1f\x7f<>:"|?*]|^[. ]|[. ]$')
_MAX_NAME_BYTES = 120
_MAX_FOLDERS = 5


def stem(id: str) -> str:
    """A safe relative path for an id. It drops an audio extension, so players find the file."""
    base, dot, extension = id.rpartition(".")
    path = base if dot and extension.lower() in EXTENSIONS else id
    names = [_safe_name(name) for name in re.split(r"[/\\]+", path) if name]
    *folders, last = names or ["_"]
    # A folder must not take the name of another row's file.
    folders = [re.sub(r"(?i)\.(srt|vtt)$", r"_\1", name) for name in folders[-_MAX_FOLDERS:]]
    return "/".join([*folders, last])


def collision_key(stem: str) -> str:
    """A key that is equal for names that some file system would not tell apart."""
    return unicodedata.normalize("NFD", stem).casefold()


def file_name(row: dict[str, Any], collisions: Container[str], format: str) -> str:
    """A row's file name, with a hash of its source if its key is among the `collisions`."""
    name = stem(row["id"])
    if collision_key(name) in collisions:
        name += "-" + hashlib.sha256(row["source"].encode()).hexdigest()[:16]
    return f"{name}.{format}"


def render(row: dict[str, Any], format: str) -> str:
    """The contents of a row's subtitle file."""
    blocks = ["WEBVTT\n"] if format == "vtt" else []
    for number, (start, end, channel, text) in enumerate(_cues(row), 1):
        times = f"{_timestamp(start, format)} --> {_timestamp(max(end, start + 0.001), format)}"
        if format == "vtt":
            voice = "" if channel is None else f"<v Channel {channel}>"
            blocks.append(f"{times}\n{voice}{html.escape(text, quote=False)}\n")
        else:
            voice = "" if channel is None else f"[{channel}] "
            # SRT has no escapes. An invisible word joiner keeps a player from seeing a tag.
            escaped = re.sub(r"([<{]|--(?=>))", "\\1\u2060", text)
            blocks.append(f"{number}\n{times}\n{voice}{escaped}\n")
    return "\n".join(blocks)


def _safe_name(name: str) -> str:
    return _UNSAFE.sub("_", name.encode()[:_MAX_NAME_BYTES].decode(errors="ignore"))


def _cues(row: dict[str, Any]) -> Iterator[tuple[float, float, int | None, str]]:
    """Yield the start, end, channel and text of each segment, or of the whole if it has none."""
    whole = {"start": 0, "end": None, "text": row["text"]}
    for segment in row["segments"] or [whole]:
        text = " ".join((segment["text"] or "").split())
        if not text:
            continue
        start = segment["start"] or 0
        end = segment["end"]
        if end is None:
            end = row.get("duration") or start
        yield start, end, segment.get("channel"), text


def _timestamp(seconds: float, format: str) -> str:
    whole, milliseconds = divmod(round(min(max(0, seconds), 1e9) * 1000), 1000)
    separator = "." if format == "vtt" else ","
    return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{separator}{milliseconds:03}"
