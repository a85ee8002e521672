"""Mends the bytes of an image that hold no pixels. Pixels that are missing stay an error."""

import io
import re
import zlib
from collections.abc import Iterator

from PIL import Image

_END_OF_IMAGE = b"\xff\xd9"
_START_OF_SCAN, _PROGRESSIVE = 0xDA, 0xC2
# Huffman and quantisation tables, a restart interval, a comment, or another scan.
_BETWEEN_SCANS = {0xC4, 0xDB, 0xDD, 0xFE, _START_OF_SCAN}
_MARKER = re.compile(rb"\xff[^\x00\xd0-\xd7\xff]")
_NOISE = b"\x5a\xc3\x96\x7e" * 16
# Where a restart marker is due, a decoder skips all up to the next one.
_FILLERS = (
    b"\0" * 64,
    _NOISE + b"".join(bytes([0xFF, code]) + _NOISE for code in range(0xD0, 0xD8)),
)
_ALL_COEFFICIENTS = 64

_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_PNG_END = b"\0\0\0\0IEND\xaeB`\x82"
_PNG_PIXEL_CHUNKS = (b"IHDR", b"PLTE", b"tRNS", b"IDAT")


def repaired(data: bytes) -> bytes | None:
    """A JPEG or PNG file with all the same pixels and nothing damaged, if it has them all."""
    if data.startswith(_PNG_SIGNATURE):
        return b"".join([_PNG_SIGNATURE, *_sound_chunks(data), _PNG_END])
    return _whole_jpeg(data) if data.startswith(b"\xff\xd8") else None


def _sound_chunks(data: bytes) -> Iterator[bytes]:
    """The chunks up to the end of the pixels, without damaged or needless metadata."""
    start, has_pixels = len(_PNG_SIGNATURE), False
    while name := data[start + 4 : start + 8]:
        end = start + 8 + int.from_bytes(data[start : start + 4])
        if has_pixels and name != b"IDAT":
            return
        has_pixels = name == b"IDAT"
        is_sound = zlib.crc32(data[start + 4 : end]).to_bytes(4) == data[end : end + 4]
        if name in _PNG_PIXEL_CHUNKS or (name == b"eXIf" and is_sound):
            yield data[start : end + 4]
        start = end + 4


def _whole_jpeg(data: bytes) -> bytes | None:
    end = _end_of_scans(data)
    if end is None:
        return None
    body = data[:end].rstrip(b"\xff")
    if end == len(data):
        # A copy that was interrupted may have left the rest of the file as zeros.
        body = body[: len(body.rstrip(b"\0")) + 2]
    return body + _FILLERS[0] + _END_OF_IMAGE if _has_whole_scans(body) else None


def ends_in_an_early_scan(data: bytes) -> bool:
    """Whether a progressive JPEG is cut short before its end marker, which only blurs it."""
    return _end_of_scans(data) is None and not _has_whole_scans(data.rpartition(_END_OF_IMAGE)[0])


def _has_whole_scans(body: bytes) -> bool:
    """The decoder makes up what a scan lacks, so it is given two different endings."""
    endings = (io.BytesIO(body + filler + _END_OF_IMAGE) for filler in _FILLERS)
    first, second = (Image.open(one, formats=["JPEG"]).tobytes() for one in endings)
    return first == second


def _end_of_scans(data: bytes) -> int | None:
    """Where the last scan's data ends. None if a scan is missing."""
    position, components, is_progressive = 2, 0, False
    finished: set[tuple[int, int]] = set()
    while marker := _MARKER.search(data, position):
        code, start = marker[0][1], marker.end()
        if finished and len(finished) >= components * _ALL_COEFFICIENTS:
            return marker.start()
        if finished and code not in _BETWEEN_SCANS:
            return None
        position = start + int.from_bytes(data[start : start + 2])
        segment = data[start + 2 : position]
        if position > len(data) or (
            code in (0xC0, 0xC1, _PROGRESSIVE, _START_OF_SCAN) and len(segment) < 6
        ):
            return None
        if code in (0xC0, 0xC1, _PROGRESSIVE):
            components, is_progressive = segment[5], code == _PROGRESSIVE
        elif code == _START_OF_SCAN:
            first, last, bits = segment[-3:] if is_progressive else (0, _ALL_COEFFICIENTS - 1, 0)
            if not bits % 16:
                finished |= {(one, at) for one in segment[1:-3:2] for at in range(first, last + 1)}
    return len(data) if finished and len(finished) >= components * _ALL_COEFFICIENTS else None
