"""Overlaps store requests, so that their latency is paid once and not once per object."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

IN_FLIGHT = 32

A = TypeVar("A")
B = TypeVar("B")


def thread_map(
    call: Callable[[A], B], arguments: Iterable[A], most: int = IN_FLIGHT
) -> Iterator[B]:
    """Like `map`, with up to `most` calls running or waiting to be consumed."""
    pool = ThreadPoolExecutor(most)
    ahead: deque[Future[B]] = deque()
    try:
        for argument in arguments:
            ahead.append(pool.submit(call, argument))
            if len(ahead) == most:
                yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
