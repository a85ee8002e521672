"""Chooses a file's reader by its content: `wave`, libsndfile for PCM and FLAC, else FFmpeg."""

import io
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from typing import BinaryIO

import av
import soundfile

from shardwork.connectors.errors import RowError
from shardwork.connectors.stores.ranged import open_ranged
from shardwork.inference.media.audio.ffmpeg import FfmpegAudio, open_container, track_error
from shardwork.inference.media.audio.headers import (
    end_of_audio,
    ends_in_zeros,
    has_stale_header,
    start_of_audio,
)
from shardwork.inference.media.audio.pcm import open_sndfile, plain_wav, sndfile_audio
from shardwork.inference.media.audio.source import AudioBlock, SourceAudio

_HEAD_BYTES = 1024
# Fewer bytes after a FLAC file's last declared frame are a tag.
_MAX_FLAC_TRAILER = 1024


@contextmanager
def open_audio(file: BinaryIO, offset: float, track: int | None) -> Iterator[SourceAudio]:
    """Open the file's audio at `offset` seconds. A decoding error is raised as a RowError."""
    head = file.read(_HEAD_BYTES)
    if not head:
        raise RowError("corrupt", "The file is empty.")
    try:
        with ExitStack() as stack:
            if start := start_of_audio(file, head):
                file = stack.enter_context(_part(file, start, file.seek(0, 2)))
                head = file.read(_HEAD_BYTES)
            is_stale = has_stale_header(file, head)
            source = None if is_stale else _pcm_or_flac(stack, file, head, offset)
            if source and track:
                raise track_error(track, 1)
            if not source:
                # For a slice of a large file, reading its end would cost a request.
                if not offset or isinstance(file, io.BytesIO):
                    file = stack.enter_context(_without_tags(file))
                container = stack.enter_context(open_container(file, ignore_length=is_stale))
                source = FfmpegAudio(container, file, head, track).source(offset)
            # A server would trust a stale header, and decode only the start.
            yield source._replace(container="") if is_stale or start else source
    except soundfile.LibsndfileError as error:
        message = f"The audio is damaged or truncated: {error.error_string}"
        raise RowError("corrupt", message) from error
    except av.FFmpegError as error:
        message = f"Not audio that can be decoded ({error.strerror}). It starts with {head[:16]!r}."
        raise RowError("corrupt", message) from error


def _without_tags(file: BinaryIO) -> AbstractContextManager[BinaryIO]:
    end = end_of_audio(file)
    return nullcontext(file) if end == file.seek(0, 2) else _part(file, 0, end)


def _part(file: BinaryIO, start: int, end: int) -> AbstractContextManager[BinaryIO]:
    def read(position: int, length: int) -> bytes:
        file.seek(start + position)
        return file.read(length)

    return open_ranged(read, end - start, 1 << 13)


def _pcm_or_flac(
    stack: ExitStack, file: BinaryIO, head: bytes, offset: float
) -> SourceAudio | None:
    if source := plain_wav(file, head, offset):
        return source
    if not (sound_file := open_sndfile(file, head)):
        return None
    source = sndfile_audio(stack.enter_context(sound_file), head, offset)
    return _whole_flac(source, file, head, offset) if source.container == "flac" else source


def _whole_flac(source: SourceAudio, file: BinaryIO, head: bytes, offset: float) -> SourceAudio:
    """libsndfile keeps to the header's length. Where the frames do not, FFmpeg takes over."""
    rest: list[FfmpegAudio] = []

    def blocks() -> Iterator[AudioBlock]:
        assert source.declared_seconds is not None
        position = offset
        with suppress(soundfile.LibsndfileError):
            for block in source.blocks:
                position += len(block.frames) / block.rate
                yield block
        is_short = position < source.declared_seconds - 1e-6
        read_up_to = file.tell()
        if not is_short and file.seek(0, 2) - read_up_to <= _MAX_FLAC_TRAILER:
            return
        with _without_tags(file) as audio, open_container(audio) as container:
            rest.append(FfmpegAudio(container, audio, head, None))
            yield from rest[0].blocks(position, may_seek=False)
        if is_short and rest[0].has_inner_damage:
            raise RowError("corrupt", "The audio is damaged: some of its frames are unreadable.")

    def lacks_bytes() -> bool:
        return rest[0].ends_in_damage or not rest[0].packet_bytes or ends_in_zeros(file)

    return source._replace(blocks=blocks(), lacks_bytes=lacks_bytes)
