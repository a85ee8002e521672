"""Walks the members of a tar file.

`tarfile` stops without a word at a damaged header or an early end, and cannot start in the middle.
"""

import re
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

from shardwork.connectors.formats.compression import DAMAGE

BLOCK = 512

# An archive ends with two blocks of zeros, and more up to the end of a record.
_END_MARKER, _RECORD = 2 * BLOCK, 20 * BLOCK
_MAX_PADDING = _END_MARKER + _RECORD
_MAX_NAME_BYTES = 1 << 20
_PAX_RECORD = re.compile(rb"(?:^|\n)\d+ (path|size)=([^\n]*)")
_FILES, _LINKS = b"0\x007", b"12S"
_LONG_NAME, _PAX = ord("L"), ord("x")
_DESCRIBES_ANOTHER = b"LKxg"


class TarMember(NamedTuple):
    """A file or a link, or a stretch in which no header can be read."""

    offset: int
    """Of its first header."""
    name: str
    """Of a damaged stretch, what stands where a name would be."""
    size: int = 0
    is_link: bool = False
    is_damaged: bool = False


class TarCut(Exception):
    """The file ends, or cannot be decompressed, before the archive does."""


class TarWalk:
    """The members from one offset on. A member's data is skipped unless it is asked for."""

    def __init__(self, file: BinaryIO, offset: int) -> None:
        self.offset = offset
        """How far the file has been read."""
        self.is_in_member = False
        self._file = file
        self._can_seek = file.seekable()

    def __iter__(self) -> Iterator[TarMember]:
        start, given = self.offset, dict[bytes, bytes]()
        is_damaged, zeros = False, 0
        while len(header := self._read(BLOCK)) == BLOCK:
            size = header_size(header)
            if size is None and not header.strip(b"\0"):
                zeros += BLOCK
                start, given = self.offset, {}
                continue
            # Zeros end an archive, but another may be joined to it.
            if zeros and not (is_damaged or _is_padding(zeros, start)):
                is_damaged = True
                yield TarMember(start - zeros, "", is_damaged=True)
            zeros = 0
            if size is None:
                if not is_damaged:
                    yield TarMember(start, _name(header, given), is_damaged=True)
                is_damaged, start, given = True, self.offset, {}
                continue
            is_damaged, kind = False, header[156]
            if kind in _DESCRIBES_ANOTHER:
                end = self.offset + _padded(size)
                data = self.data(min(size, _MAX_NAME_BYTES))
                if kind == _LONG_NAME:
                    given[b"path"] = data.rstrip(b"\0")
                elif kind == _PAX:
                    given |= dict(_PAX_RECORD.findall(data))
            else:
                size = int(given[b"size"]) if given.get(b"size", b"").isdigit() else size
                end = self.offset + _padded(size)
                if kind in _FILES or kind in _LINKS:
                    self.is_in_member = True
                    yield TarMember(start, _name(header, given), size, kind in _LINKS)
                start, given = end, {}
            self._skip_to(end)
            self.is_in_member = False
        if not (zeros or is_damaged):
            raise TarCut("it has no end marker")
        if zeros > _MAX_PADDING and not (is_damaged or _is_padding(zeros, start)):
            # They may have begun in the last member.
            self.is_in_member = True
            raise TarCut(f"its last {zeros:,} bytes are zeros")

    def data(self, size: int) -> bytes:
        """The data of the member that has just been given."""
        if len(data := self._read(size)) < size:
            raise TarCut(f"it ends {size - len(data):,} bytes before the end of a member")
        return data

    def _read(self, size: int) -> bytes:
        try:
            data = self._file.read(size)
        except DAMAGE as error:
            raise TarCut(str(error)) from None
        self.offset += len(data)
        return data

    def _skip_to(self, end: int) -> None:
        if self._can_seek and end - self.offset > BLOCK:
            self._file.seek(end - 1)
            self.offset = end - 1
        while self.offset < end:
            if not self._read(min(end - self.offset, 1 << 20)):
                raise TarCut("it ends in the middle of a member")


def header_size(header: bytes) -> int | None:
    """The size in a header, or None if its checksum does not show it to be one."""
    try:
        checksum = header[148:156]
        if int(checksum.strip(b"\0 "), 8) != sum(header) - sum(checksum) + 8 * ord(" "):
            return None
        if header[124] == 0x80:
            return int.from_bytes(header[125:136])
        return abs(int(header[124:136].strip(b"\0 ") or b"0", 8))
    except ValueError:
        return None


def _is_padding(zeros: int, end: int) -> bool:
    """Whether so many zeros end an archive whose records have the usual size, or a power of two."""
    if zeros <= _END_MARKER:
        return zeros == _END_MARKER
    is_usual = zeros <= _MAX_PADDING and not end % _RECORD
    return is_usual or not end % (1 << max((zeros - _END_MARKER).bit_length(), 14))


def _name(header: bytes, given: dict[bytes, bytes]) -> str:
    name = header[:100].partition(b"\0")[0]
    prefix = header[345:500].partition(b"\0")[0] if header[257:263] == b"ustar\0" else b""
    whole = given.get(b"path") or (prefix + b"/" + name if prefix else name)
    return whole.decode(errors="surrogateescape")


def _padded(size: int) -> int:
    return size + -size % BLOCK
