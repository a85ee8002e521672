"""What the length fields of a container say about its size, and when they cannot be believed."""

import re
import struct
from functools import reduce
from typing import BinaryIO, Literal, NamedTuple

_MIN_PLACEHOLDER = 50_000_000
_ROUND_UNITS = (1 << 24, 10**7)
# A length may leave out the header, or be rounded to whole frames.
_PLACEHOLDER_SLACK = 128
# Fewer bytes after the audio are taken for padding.
_TRAILING_BYTES = 2048
_TAG = re.compile(rb"(?i)id3|LIST|APETAG")
_CONTAINER = re.compile(rb"RIFF|RF64|FORM|fLaC|OggS|.{4}ftyp", re.DOTALL)
_MAX_TAGS = 8
_ID3V1_BYTES, _APE_FRAME_BYTES = 128, 32
_OGG_PAGE = re.compile(rb"OggS\0(.).{8}(.{4}).{8}(.)", re.DOTALL)
_MAX_OGG_PAGE = 1 << 16
_END_OF_STREAM = 4

# Each has a length, which is that of the rest of the file or of one chunk.
_LENGTH_FIELDS: tuple[tuple[bytes, Literal["little", "big"], bool], ...] = (
    (rb"RIFF(.{4})", "little", True),
    (rb"FORM(.{4})", "big", True),
    (rb"\.snd.{4}(.{4})", "big", True),
    (rb"caff.*?data(.{8})", "big", True),
    (rb"riff.{12}(.{8})", "little", False),
    (rb"0&\xb2u.*?\xa1\xdc\xab\x8c.{36}(.{8})", "little", False),
    (rb"\x1aE\xdf\xa3.*?\x18S\x80g\x01(.{7})", "big", True),
)


def is_placeholder(length: int) -> bool:
    """Whether a length is one that a program writes before it knows: huge, and round."""
    if length < _MIN_PLACEHOLDER - _PLACEHOLDER_SLACK:
        return False
    if any(-_PLACEHOLDER_SLACK <= (1 << bits) - length <= 1 << 24 for bits in (31, 32, 56, 63, 64)):
        return True
    shifted = length + _PLACEHOLDER_SLACK
    return any(shifted % unit <= 2 * _PLACEHOLDER_SLACK for unit in _ROUND_UNITS)


def promised_bytes(head: bytes) -> int | None:
    """The least size of a whole file, or None if its format or its writer does not tell."""
    for pattern, order, follows in _LENGTH_FIELDS:
        if field := re.match(pattern, head, re.DOTALL):
            length = int.from_bytes(field[1], order)
            return None if is_placeholder(length) else length + follows * field.end()
    if field := re.match(rb"FLV.*?\x08filesize\0(.{8})", head, re.DOTALL):
        (size,) = struct.unpack(">d", field[1])
        return int(size) if 0 < size < 1e15 else None
    return None


def has_stale_header(file: BinaryIO, head: bytes) -> bool:
    """Return whether a WAV file has audio past the length in its header.

    An interrupted recorder leaves one, and so does joining two. A chunk or a tag is no audio.
    """
    if not re.match(rb"RIFF....WAVE", head, re.DOTALL):
        return False
    size, position, name = file.seek(0, 2), 12, b""
    while name != b"data":
        file.seek(position)
        name, length = file.read(4), int.from_bytes(file.read(4), "little")
        position += 8 + length + length % 2
        if (
            not (name.isascii() and name.decode().isprintable())
            or position > size - _TRAILING_BYTES
        ):
            return False
    # Some writers leave out the byte that pads a chunk.
    file.seek(position - 1)
    trailing = file.read(13)
    is_chunk = any(
        re.fullmatch(rb"(?!RIFF)[\w ]{4}", trailing[at : at + 4])
        and position + int.from_bytes(trailing[at + 4 : at + 8], "little") < size
        for at in (0, 1)
    )
    return not (is_chunk or _TAG.search(trailing) or position >= end_of_audio(file) - 1)


def start_of_audio(file: BinaryIO, head: bytes) -> int:
    """Where a container begins that has an ID3v2 tag before it, which only MPEG audio expects."""
    start = 0
    for _ in range(_MAX_TAGS):
        if not head.startswith(b"ID3"):
            break
        start += 10 + reduce(lambda size, byte: size << 7 | byte, head[6:10], 0)
        file.seek(start)
        padded = file.read(_TRAILING_BYTES)
        # An MP4 file begins with zeros of its own.
        head = padded if _CONTAINER.match(padded) else padded.lstrip(b"\0")
        start += len(padded) - len(head)
    return start if _CONTAINER.match(head) else 0


def ends_in_zeros(file: BinaryIO) -> bool:
    """As a file does that was given its size first, by a copy that was then interrupted."""
    file.seek(max(file.seek(0, 2) - _TRAILING_BYTES, 0))
    return not any(file.read())


def end_of_audio(file: BinaryIO) -> int:
    """Where the ID3v1 and APE tags at a file's end begin. A decoder may take them for audio."""
    size = file.seek(0, 2)
    file.seek(max(size - _ID3V1_BYTES - _APE_FRAME_BYTES, 0))
    tail, end = file.read(), size
    if tail[-_ID3V1_BYTES:].startswith(b"TAG"):
        tail, end = tail[:-_ID3V1_BYTES], end - _ID3V1_BYTES
    if (footer := tail[-_APE_FRAME_BYTES:]).startswith(b"APETAGEX") and len(
        footer
    ) == _APE_FRAME_BYTES:
        length, _, flags = struct.unpack("<III", footer[12:24])
        end -= length + _APE_FRAME_BYTES * (flags >> 31)
    return end if end > 0 else size


class OggEnd(NamedTuple):
    """What the last page of an Ogg file shows."""

    is_chained: bool
    """Whether it is of another stream than those that the file begins with."""
    is_cut: bool


def ogg_end(file: BinaryIO, head: bytes) -> OggEnd:
    position = file.tell()
    file.seek(max(file.seek(0, 2) - _MAX_OGG_PAGE, 0))
    tail = file.read()
    file.seek(position)
    pages = list(_OGG_PAGE.finditer(tail))
    if not pages:
        return OggEnd(is_chained=True, is_cut=False)
    (flags,), serial, (segments,) = pages[-1].groups()
    body = tail[pages[-1].end() :]
    first_serials = [page[2] for page in _OGG_PAGE.finditer(head)]
    extra = len(body) - segments - sum(body[:segments])
    # A recording of a live stream ends with any page, but with a whole one.
    is_cut = extra < 0 or (extra > 0 and not flags & _END_OF_STREAM)
    return OggEnd(serial not in first_serials, is_cut)
