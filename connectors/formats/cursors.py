"""Lets a piece read on from where this process left the piece before it.

A compressed file or a row group can be read only from its start. A worker gets a file's pieces in
order, so it passes over the file once, however many of them it reads.
"""

import threading
from collections import deque
from collections.abc import Callable, Generator, Hashable, Iterator, Sized
from typing import Any, Generic, TypeVar

T = TypeVar("T", bound=Sized)

_MOST_KEPT = 2
# A reader looks a little past its piece's end, into what the next piece needs.
_CHUNKS_REMEMBERED = 3


class _Cursor(Generic[T]):
    def __init__(self, chunks: Iterator[T]) -> None:
        self.chunks, self.end = chunks, 0
        self.recent: deque[tuple[int, T]] = deque(maxlen=_CHUNKS_REMEMBERED)


_kept: dict[Hashable, _Cursor[Any]] = {}
_keeping = threading.Lock()


def chunks_from(
    key: Hashable, start: int, begin: Callable[[], Iterator[T]], keep: bool
) -> Generator[tuple[int, T], None, None]:
    """The chunks that end after `start`, with their positions.

    `key` names the stream that `begin` reads from its start. With `keep`, closing this generator
    leaves the stream for the next call.
    """
    with _keeping:
        cursor = _kept.get(key)
        if cursor and cursor.recent[0][0] <= start:
            del _kept[key]
        else:
            cursor = _Cursor(begin())
    try:
        yield from [(at, chunk) for at, chunk in cursor.recent if at + len(chunk) > start]
        for chunk in cursor.chunks:
            cursor.recent.append((cursor.end, chunk))
            cursor.end += len(chunk)
            if cursor.end > start:
                yield cursor.recent[-1]
    except GeneratorExit:
        if keep:
            _keep(key, cursor)
        raise


def _keep(key: Hashable, cursor: _Cursor[Any]) -> None:
    with _keeping:
        _kept[key] = cursor
        while len(_kept) > _MOST_KEPT:
            del _kept[next(iter(_kept))]
