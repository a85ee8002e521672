"""The standard streams may be closed, full or a broken pipe. None of that ends a run."""

import io
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, TextIO, cast


class _LossyStream:
    """A text stream that drops what it cannot write."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        with suppress(OSError, ValueError):
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        flush(self._stream)

    def isatty(self) -> bool:
        with suppress(OSError, ValueError):
            return self._stream.isatty()
        return False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def lossy(stream: TextIO | None) -> TextIO:
    """The stream, for messages that are not worth an error."""
    if isinstance(stream, _LossyStream):
        return stream
    if stream is None:
        stream = io.StringIO()
    elif id(stream) in (id(sys.__stderr__), id(sys.__stdout__)):
        # Python keeps what it could not write, tries it again at exit, and then exits 120.
        with suppress(OSError, ValueError):
            stream = unbuffered(stream.fileno(), stream.encoding)
    return cast(TextIO, _LossyStream(stream))


def flush(stream: TextIO | None) -> None:
    """Flush a stream, if it can be."""
    if stream:
        with suppress(OSError, ValueError):
            stream.flush()


def unbuffered(descriptor: int, encoding: str | None = None) -> TextIO:
    """A text stream that leaves its descriptor open."""
    raw = io.FileIO(descriptor, "w", closefd=False)
    return io.TextIOWrapper(raw, encoding, "backslashreplace", write_through=True)


@contextmanager
def standard_descriptors() -> Iterator[None]:
    """Fill those of 0, 1 and 2 that are closed, or the next file opened would be printed to."""
    with ExitStack() as filled:
        while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
            filled.callback(os.close, descriptor)
        os.close(descriptor)
        yield


def make_output_lossy() -> None:
    """In a process that prints to the log: a full disk must not fail the code that prints."""
    sys.stdout, sys.stderr = lossy(sys.stdout), lossy(sys.stderr)
