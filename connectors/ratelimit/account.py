"""A worker's spending: its totals, its cap under a budget, and its entry in the ledger."""

import asyncio
import math

from shardwork.connectors.endpoints.calls import Tokens
from shardwork.connectors.ratelimit.budget import CapRequest, Ledger, Spending

# GCS takes one write a second to a name.
_RECORD_SECONDS = 1.0
# A cap is ahead of the calls in flight by the lesser of these, which a crash then forfeits.
_SLACK_SECONDS = 2.0
_SLACK_SHARE = 0.005


class Account:
    """Create and use it on one event loop. With no `max_cost`, it only keeps the totals."""

    def __init__(self, worker: str, ledger: Ledger, max_cost: float | None) -> None:
        self._worker = worker
        self._ledger = ledger
        self._max_cost = max_cost
        self._clock = asyncio.get_running_loop().time

        self._spent = Spending()
        """Its `reserved` is for the calls that have ended with no word of their cost."""
        self._calls = 0
        self._in_flight = 0.0
        self._cap = 0.0
        self._recorded = Spending()
        self._recorded_cap = 0.0
        self._recorded_at = -math.inf
        self._recording = asyncio.Lock()
        self._recent_cost = 0.0
        self._requested_at = self._clock()

    @property
    def is_record_due(self) -> bool:
        if self._recording.locked() or self._entry() == self._recorded:
            return False
        is_running_out = self._recorded_cap < (self._committed + self._cap) / 2
        is_old = self._clock() - self._recorded_at >= _RECORD_SECONDS
        return is_old or bool(self._max_cost and is_running_out)

    def allows(self, at_most: float) -> bool:
        return not self._max_cost or self._committed + at_most <= min(self._cap, self._recorded_cap)

    def reserve(self, at_most: float) -> None:
        self._calls += 1
        self._in_flight += at_most

    def settle(self, at_most: float, cost: float | None, tokens: Tokens | None) -> None:
        """End a reservation. With an unknown `cost`, all of it stays reserved."""
        self._calls -= 1
        self._in_flight = self._in_flight - at_most if self._calls else 0
        spent, tokens = self._spent, tokens or Tokens()
        self._spent = Spending(
            spent.input_tokens + round(tokens.input),
            spent.output_tokens + round(tokens.output),
            spent.cost + (cost or 0),
            spent.reserved + (at_most if cost is None else 0),
        )
        self._recent_cost += at_most if cost is None else cost

    def request(self, next_call: float | None, more_calls: int) -> CapRequest:
        """Give up the part of the cap that is not wanted, and ask for what is.

        `next_call` is the most that it may cost, and `more_calls` how many could go at once.
        """
        now = self._clock()
        self._recent_cost *= math.exp((self._requested_at - now) / _SLACK_SECONDS)
        self._requested_at = now
        wanted = committed = self._committed
        needed = 0.0
        if self._max_cost and next_call is not None:
            needed = committed + next_call
            slack = min(self._recent_cost, _SLACK_SHARE * self._max_cost)
            wanted = committed + max(more_calls, 1) * next_call + slack
        is_blocked = not self._calls and self._cap < needed
        self._cap = committed if is_blocked else max(min(self._cap, wanted), committed)
        is_settled = not self._calls and self._cap == committed
        return CapRequest(self._cap, needed, wanted, is_settled)

    def set_cap(self, cap: float) -> None:
        self._cap = cap

    async def record(self) -> None:
        """Bring the ledger up to date. Raises what its store does."""
        async with self._recording:
            if (entry := self._entry()) == self._recorded:
                return
            cap = max(self._cap, self._committed)
            self._recorded_cap = min(self._recorded_cap, cap)
            await asyncio.to_thread(self._ledger.write, self._worker, entry)
            self._recorded, self._recorded_cap, self._recorded_at = entry, cap, self._clock()

    @property
    def _committed(self) -> float:
        return self._spent.at_most + self._in_flight

    def _entry(self) -> Spending:
        unused = max(self._cap - self._committed, 0) if self._max_cost else 0
        return self._spent._replace(reserved=self._spent.reserved + self._in_flight + unused)
