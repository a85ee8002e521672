"""A threaded `map` for store requests, so that their latencies overlap."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

IN_FLIGHT = 32

A = TypeVar("A")
B = TypeVar("B")


def thread_map(
    call: Callable[[A], B], arguments: Iterable[A], max_in_flight: int = IN_FLIGHT
) -> Iterator[B]:
    """Like `map`, with up to `max_in_flight` calls running or waiting to be consumed."""
    pool = ThreadPoolExecutor(max_in_flight)
    futures: deque[Future[B]] = deque()
    try:
        for argument in arguments:
            futures.append(pool.submit(call, argument))
            if len(futures) == max_in_flight:
                yield futures.popleft().result()
        while futures:
            yield futures.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
