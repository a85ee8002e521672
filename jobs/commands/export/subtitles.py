"""A transcript as SRT or WebVTT, and a file name for it that stays inside its folder."""

import hashlib
import html
import re
import unicodedata
from collections.abc import Container, Iterator
from typing import Any

from shardwork.inference.media.audio.formats import EXTENSIONS

_UNSAFE = re.compile(r'[\x00-\x1f\x7f<>:"|?*]|^[. ]|[. ]$')
_NAME_BYTES = 120
_MOST_FOLDERS = 5


def stem(id: str) -> str:
    """The id's folders are kept, and a recording's extension is not, so players find the file."""
    base, dot, extension = id.rpartition(".")
    names = re.split(r"[/\\]+", base if dot and extension.lower() in EXTENSIONS else id)
    short = (name.encode()[:_NAME_BYTES].decode(errors="ignore") for name in names if name)
    *folders, last = [_UNSAFE.sub("_", name) for name in short] or ["_"]
    # A folder must not take the name of another row's file.
    folders = [re.sub(r"(?i)\.(srt|vtt)$", r"_\1", name) for name in folders[-_MOST_FOLDERS:]]
    return "/".join([*folders, last])


def key(stem: str) -> str:
    """Equal for names that some file system would not tell apart."""
    return unicodedata.normalize("NFD", stem).casefold()


def file_name(row: dict[str, Any], clashes: Container[str], format: str) -> str:
    name = stem(row["id"])
    if key(name) in clashes:
        name += "-" + hashlib.sha256(row["source"].encode()).hexdigest()[:16]
    return f"{name}.{format}"


def subtitles(row: dict[str, Any], format: str) -> str:
    lines = ["WEBVTT\n"] if format == "vtt" else []
    for number, (start, end, channel, text) in enumerate(_cues(row), 1):
        times = " --> ".join(_time(seconds, format) for seconds in (start, max(end, start + 0.001)))
        if format == "vtt":
            voice = "" if channel is None else f"<v Channel {channel}>"
            lines.append(f"{times}\n{voice}{html.escape(text, quote=False)}\n")
        else:
            # SRT has no escapes. An invisible word joiner keeps a player from seeing a tag.
            inert = re.sub(r"([<{]|--(?=>))", "\\1\u2060", text)
            lines.append(
                f"{number}\n{times}\n{'' if channel is None else f'[{channel}] '}{inert}\n"
            )
    return "\n".join(lines)


def _cues(row: dict[str, Any]) -> Iterator[tuple[float, float, int | None, str]]:
    whole = [{"start": 0, "end": row["duration"], "channel": None, "text": row["text"]}]
    for one in row["segments"] or whole:
        if text := " ".join((one["text"] or "").split()):
            start = one["start"] or 0
            yield (
                start,
                row["duration"] or start if one["end"] is None else one["end"],
                one["channel"],
                text,
            )


def _time(seconds: float, format: str) -> str:
    whole, thousandths = divmod(round(min(max(0, seconds), 1e9) * 1000), 1000)
    clock = f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}"
    return f"{clock}{'.' if format == 'vtt' else ','}{thousandths:03}"
