"""Transcripts as SRT, WebVTT or RTTM, and file names for them that stay inside their folder."""

import hashlib
import html
import re
import unicodedata
from collections.abc import Container, Iterator
from typing import Any

from shardwork.inference.media.audio.formats import EXTENSIONS
from shardwork.jobs.commands.export.cues import Layout, cues, spoken_segments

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


def recording_name(id: str) -> str:
    """For RTTM, whose fields are separated by spaces."""
    return "_".join(stem(id).split())


def unique(name: str, row: dict[str, Any], collisions: Container[str]) -> str:
    """A row's name, with a hash of its source if its key is among the `collisions`."""
    if collision_key(name) in collisions:
        name += "-" + hashlib.sha256(row["source"].encode()).hexdigest()[:16]
    return name


def render(row: dict[str, Any], format: str, layout: Layout) -> str:
    """The contents of a row's subtitle file."""
    speakers = {segment["speaker"] for segment in spoken_segments(row)} - {None}
    has_names = any(segment.get("speaker") for segment in row["segments"] or ())
    # WebVTT has a tag for the speaker, which takes no room.
    room = max(layout.max_line_chars // 2 - 3, 1)
    labels = {name: f"[{_shortened(name, room)}] " for name in speakers if format == "srt"}
    blocks = ["WEBVTT\n"] if format == "vtt" else []
    for number, (start, end, speaker, lines) in enumerate(cues(row, layout, labels), 1):
        times = f"{_timestamp(start, format)} --> {_timestamp(end, format)}"
        text = labels.get(speaker, "") + "\n".join(lines)
        if format == "vtt":
            name = speaker if has_names else f"Channel {speaker}"
            voice = f"<v {html.escape(name or '', quote=False)}>" if speaker else ""
            blocks.append(f"{times}\n{voice}{html.escape(text, quote=False)}\n")
        else:
            # SRT has no escapes. An invisible word joiner keeps a player from seeing a tag.
            escaped = re.sub(r"([<{]|--(?=>))", "\\1\u2060", text)
            blocks.append(f"{number}\n{times}\n{escaped}\n")
    return "\n".join(blocks)


def rttm_lines(row: dict[str, Any], name: str) -> Iterator[str]:
    """One for each segment that has a speaker or a channel."""
    for segment in sorted(spoken_segments(row), key=lambda segment: segment["start"]):
        if speaker := "_".join((segment["speaker"] or "").split()):
            times = f"{segment['start']:.3f} {segment['end'] - segment['start']:.3f}"
            yield f"SPEAKER {name} 1 {times} <NA> <NA> {speaker} <NA> <NA>\n"


def _shortened(name: str, length: int) -> str:
    """It keeps its end, where names that begin alike differ."""
    if len(name) <= length:
        return name
    kept = (length - 1) // 2
    return f"{name[: length - 1 - kept]}\u2026{name[len(name) - kept :]}"


def _safe_name(name: str) -> str:
    return _UNSAFE.sub("_", name.encode()[:_MAX_NAME_BYTES].decode(errors="ignore"))


def _timestamp(seconds: float, format: str) -> str:
    whole, milliseconds = divmod(round(min(max(0, seconds), 1e9) * 1000), 1000)
    separator = "." if format == "vtt" else ","
    return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{separator}{milliseconds:03}"
