"""Transcripts as SRT, WebVTT or RTTM."""

import html
import re
from collections.abc import Iterator
from typing import Any

from shardwork.jobs.commands.export.cues import Layout, cues, spoken_segments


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


def _timestamp(seconds: float, format: str) -> str:
    whole, milliseconds = divmod(round(min(max(0, seconds), 1e9) * 1000), 1000)
    separator = "." if format == "vtt" else ","
    return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{separator}{milliseconds:03}"
