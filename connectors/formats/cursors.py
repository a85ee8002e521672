"""A cache of open streams, so that a split continues where this process ended the one before.

A compressed file or a row group can be read only from its start. A worker gets a file's splits in
order, so it reads the file once, however many of them it reads.
"""

import threading
from collections import deque
from collections.abc import Callable, Generator, Hashable, Iterator, Sized
from typing import Any, Generic, TypeVar

T = TypeVar("T", bound=Sized)

_MAX_CACHED = 2
# A reader looks a little past its split's end, into what the next split needs.
_RECENT_CHUNKS = 3


class _StreamCursor(Generic[T]):
    """An open stream of chunks, with its position and its latest chunks."""

    def __init__(self, chunks: Iterator[T]) -> None:
        self.chunks = chunks
        self.end = 0
        self.recent: deque[tuple[int, T]] = deque(maxlen=_RECENT_CHUNKS)


_cache: dict[Hashable, _StreamCursor[Any]] = {}
_cache_lock = threading.Lock()


def chunks_from(
    key: Hashable, start: int, open_stream: Callable[[], Iterator[T]], keep: bool
) -> Generator[tuple[int, T], None, None]:
    """Yield the chunks that end after `start`, with their positions.

    `key` names the stream that `open_stream` reads from its start. With `keep`, closing this
    generator caches the stream for the next call.
    """
    with _cache_lock:
        cursor = _cache.get(key)
        if cursor and cursor.recent[0][0] <= start:
            del _cache[key]
        else:
            cursor = _StreamCursor(open_stream())
    try:
        yield from [(at, chunk) for at, chunk in cursor.recent if at + len(chunk) > start]
        for chunk in cursor.chunks:
            cursor.recent.append((cursor.end, chunk))
            cursor.end += len(chunk)
            if cursor.end > start:
                yield cursor.recent[-1]
    except GeneratorExit:
        if keep:
            _add_to_cache(key, cursor)
        raise


def _add_to_cache(key: Hashable, cursor: _StreamCursor[Any]) -> None:
    with _cache_lock:
        _cache[key] = cursor
        while len(_cache) > _MAX_CACHED:
            del _cache[next(iter(_cache))]
