"""A simulation of the real coordinator, limiters and retrying clients, on a virtual clock."""

import asyncio
import random
import selectors
from collections import Counter
from dataclasses import dataclass, field

from shardwork.connectors.endpoints.calls import (
    Call,
    CallError,
    Demand,
    EndpointReply,
    Exchange,
    Receipt,
)
from shardwork.connectors.errors import FatalError
from shardwork.connectors.ratelimit.budget import Spending
from shardwork.connectors.ratelimit.controls import ControlCall
from shardwork.connectors.ratelimit.coordinator import Quota, RateCoordinator
from shardwork.connectors.ratelimit.limiter import RateLimiter
from shardwork.connectors.ratelimit.retrying_client import RetryingClient


class _VirtualClock(selectors.DefaultSelector):
    """A selector that advances the clock instead of waiting."""

    now = 1000.0

    def select(self, timeout=None):
        assert timeout is not None, "nothing is left that could happen"
        self.now += max(timeout, 1e-7)
        assert self.now < 100_000, "it never ends"
        return []


def simulate(work, seed=0):
    """Run a coroutine on the virtual clock."""
    random.seed(seed)
    selector = _VirtualClock()
    loop = asyncio.SelectorEventLoop(selector)
    loop.time = lambda: selector.now

    async def write_slowly(executor, write):
        """In place of a thread. A write that is cancelled has not happened."""
        await asyncio.sleep(0.03)
        return write()

    loop.run_in_executor = write_slowly
    with asyncio.Runner(loop_factory=lambda: loop) as runner:
        return runner.run(work)


def throttle(wait=0):
    return CallError("throttled", "429", wait, overloaded=True)


def bucket(rate, burst, wait=0):
    """A token bucket. `rate` may be a function of the time."""
    tokens, then = burst, 0.0

    def judge(now, row, server):
        nonlocal tokens, then
        tokens = min(tokens + (now - then) * (rate(now) if callable(rate) else rate), burst)
        then = now
        if tokens < server.cost(row):
            return throttle(wait)
        tokens -= server.cost(row)
        return None

    return judge


def windows(count, seconds, wait=False):
    """A fixed-window limit of `count` calls. With `wait`, a throttle has a Retry-After."""
    used = Counter()

    def judge(now, row, server):
        used[now // seconds] += 1
        if used[now // seconds] <= count:
            return None
        return throttle(seconds - now % seconds if wait else 0)

    return judge


class MemoryLedger:
    def __init__(self):
        self.entries = {}

    def read(self):
        return dict(self.entries)

    def write(self, worker, spending):
        self.entries[worker] = spending

    def total(self):
        return Spending.total(self.entries.values())


@dataclass
class Server:
    """A model server. `judge(now, row, server)` returns a CallError, or None to answer."""

    judge: object = lambda now, row, server: None
    latency: object = lambda server: random.uniform(0.03, 0.07)
    request_bytes: object = lambda row: 8
    cost: object = lambda row: 1
    """What a call takes from a `bucket`."""
    demand: object = lambda row: Demand()
    tokens: object = lambda row: None
    """The `usage` of a row's reply."""
    calls: list = field(default_factory=list)
    """Each one's time, row and whether it was answered."""
    in_flight: int = 0
    max_in_flight: int = 0
    secrets = ()

    async def send(self, call):
        now, row = asyncio.get_running_loop().time() - _VirtualClock.now, int(call.body)
        error = self.judge(now, row, self)
        self.calls.append((now, row, not error))
        if error:
            await asyncio.sleep(0.002)
            raise error
        self.in_flight += 1
        self.max_in_flight = max(self.max_in_flight, self.in_flight)
        try:
            await asyncio.sleep(self.latency(self))
        finally:
            self.in_flight -= 1
        return EndpointReply(call.body)

    def goodput(self, start=0, end=None):
        end = end or self.calls[-1][0]
        return sum(ok and start <= at <= end for at, _, ok in self.calls) / (end - start)

    @property
    def failed_share(self):
        return sum(not ok for _, _, ok in self.calls) / len(self.calls)

    @property
    def worst_second(self):
        times, first, worst = [at for at, _, _ in self.calls], 0, 0
        for last, at in enumerate(times):
            while times[first] <= at - 1:
                first += 1
            worst = max(worst, last - first + 1)
        return worst


def backfill(
    server,
    rows,
    quota=None,
    workers=3,
    dies_at=None,
    dying=1,
    outage_timeout=600,
    timeout=300,
    seed=0,
):
    """Run a job. Returns each row's cause (None for a success), and any message of a stop.

    So many workers are `dying` at `dies_at`, and the rows that they held are left out.
    """

    async def run():
        loop = asyncio.get_running_loop()
        coordinator = RateCoordinator(quota or Quota())
        todo, outcomes, stops = iter(range(rows)), {}, set()

        async def link(report):
            await asyncio.sleep(random.uniform(0.001, 0.004))
            grant = coordinator.grant(report, loop.time())
            await asyncio.sleep(random.uniform(0.001, 0.004))
            return grant

        def exchange(row):
            return Exchange(
                Call(b"%*d" % (server.request_bytes(row), row), "text/plain"),
                int,
                demand=server.demand(row),
                receipt=lambda row: Receipt(server.tokens(row)),
            )

        async def rows_from_all_over():
            for row in range(rows)[:: -(rows // 16 + 1)]:
                yield ControlCall(exchange(row), is_known_good=False)

        async def worker(number):
            await asyncio.sleep(0.37 * number)
            before = asyncio.all_tasks()
            limiter = RateLimiter(link, quota)
            (reporter,) = asyncio.all_tasks() - before
            client = RetryingClient(server, limiter, timeout, outage_timeout, rows_from_all_over)
            unsent = asyncio.Semaphore(32)

            async def ask(row):
                released = False

                def sent():
                    nonlocal released
                    if not released:
                        released = True
                        unsent.release()

                try:
                    assert await client.send(exchange(row), sent) == row
                    outcomes[row] = None
                except CallError as error:
                    outcomes[row] = error.cause
                except FatalError:
                    pass
                finally:
                    sent()

            try:
                async with asyncio.TaskGroup() as group:
                    while await unsent.acquire() and not limiter.stop:
                        if (row := next(todo, None)) is None:
                            break
                        group.create_task(ask(row))
            except asyncio.CancelledError:
                reporter.cancel()
                if limiter._recorder:
                    limiter._recorder.cancel()
                return
            await limiter.report()
            await limiter.record_spending()
            stops.add(limiter.stop and limiter.stop.message)

        tasks = [asyncio.create_task(worker(number)) for number in range(workers)]
        for task in tasks[:dying] if dies_at else ():
            loop.call_later(dies_at, task.cancel)
        await asyncio.wait(tasks)
        for task in tasks:
            task.cancelled() or task.result()
        return outcomes, max(filter(None, stops), default=None)

    return simulate(run(), seed)
