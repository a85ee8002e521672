"""A threaded `map` for store requests, so that their latencies overlap."""

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

IN_FLIGHT = 32

# Handing a call to a thread costs about this much.
_THREAD_SECONDS = 0.0002
# A busy machine makes any call wait now and then.
_SLOW_CALLS_TO_SWITCH = 3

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


def prefetch(call: Callable[[A], B], arguments: Iterable[A], *, is_local: bool) -> Iterator[B]:
    """`thread_map` over files. Local ones get threads only if reads wait, as on a network mount."""
    remaining = iter(arguments)
    slow_calls = 0
    for argument in remaining if is_local else ():
        began = time.monotonic() - time.thread_time()
        result = call(argument)
        waited = time.monotonic() - time.thread_time() - began
        yield result
        slow_calls = slow_calls + 1 if waited > _THREAD_SECONDS else max(slow_calls - 1, 0)
        if slow_calls == _SLOW_CALLS_TO_SWITCH:
            break
    yield from thread_map(call, remaining)
