"""A command's standard output, which its reader may close and a disk may have no room for."""

import io
import sys
from typing import Any, TextIO


class ReaderLeft(SystemExit):
    """Nobody reads the output any more, as after `| head`. That is no failure."""


class Stdout(io.FileIO):
    """Descriptor 1. After a write has failed, it drops the rest."""

    def __init__(self) -> None:
        super().__init__(1, "w", closefd=False)
        self.error: OSError | None = None
        """Why output that somebody expects is missing."""
        self._has_failed = False

    def text(self) -> TextIO:
        """What replaces `sys.stdout`, with the same encoding and buffering."""
        by_line = self.isatty() or getattr(sys.stdout, "write_through", False)
        encoding = getattr(sys.stdout, "encoding", None)
        return io.TextIOWrapper(
            io.BufferedWriter(self), encoding, "backslashreplace", line_buffering=by_line
        )

    def write(self, data: Any, /) -> int:
        if not self._has_failed:
            try:
                return super().write(data)
            except OSError as error:
                self._has_failed = True
                if isinstance(error, ConnectionError):
                    raise ReaderLeft from None
                self.error = error
        return len(data)
