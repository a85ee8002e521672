"""A threaded `map` for store requests, so that their latencies overlap."""

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

IN_FLIGHT = 32

# Handing a call to a thread costs about this much.
_THREAD_SECONDS = 0.0002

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


def prefetch(call: Callable[[A], B], arguments: Iterable[A]) -> Iterator[B]:
    """Like `thread_map`, but with no threads while calls do not wait, as on a local disk."""
    remaining = iter(arguments)
    waited = -10 * _THREAD_SECONDS
    for argument in remaining:
        began = time.monotonic() - time.thread_time()
        result = call(argument)
        waited += time.monotonic() - time.thread_time() - began - _THREAD_SECONDS
        yield result
        if waited > 0:
            yield from thread_map(call, remaining)
