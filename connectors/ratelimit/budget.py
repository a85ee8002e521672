"""A limit on cost that holds across workers, runs and crashes.

A worker may spend only up to a cap. The coordinator keeps the sum of all caps within the limit, and
the worker stores its cap in the ledger before it uses it. So whenever a process dies, the ledger
has at least what it had spent.
"""

import math
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple, Protocol

from shardwork.connectors.endpoints.calls import Tokens

SPENT = "limits.max_cost is spent"

# So that a hundred calls at 0.01 fit a limit of 1.
_ROUNDING = 1 + 1e-9
# With more than this share left, cheaper calls get some seconds to turn up before a run stops.
_MUCH_LEFT = 0.1
_SECONDS_FOR_CHEAPER_CALLS = 3


class Tariff(NamedTuple):
    """The price of a call, and of each of its tokens."""

    per_request: float = 0
    per_input_token: float = 0
    per_output_token: float = 0

    @property
    def is_by_tokens(self) -> bool:
        return bool(self.per_input_token or self.per_output_token)

    def cost(self, tokens: Tokens) -> float:
        by_tokens = tokens.input * self.per_input_token + tokens.output * self.per_output_token
        return self.per_request + by_tokens


class Spending(NamedTuple):
    """What one worker, or all, have spent."""

    input_tokens: int = 0
    output_tokens: int = 0
    cost: float = 0
    reserved: float = 0
    """What may have been spent beyond `cost`, on calls with no known outcome."""

    @classmethod
    def total(cls, each: Iterable["Spending"]) -> "Spending":
        return cls._make(map(sum, zip(cls(), *each, strict=True)))

    @property
    def at_most(self) -> float:
        return self.cost + self.reserved


class Ledger(Protocol):
    """The stored spending of every worker that an output has had."""

    def read(self) -> Mapping[str, Spending]: ...

    def write(self, worker: str, spending: Spending) -> None: ...


class CapRequest(NamedTuple):
    """A worker's part of a report. Each amount is a total since the worker started."""

    held: float = 0
    """The cap that it keeps meanwhile."""
    needed: float = 0
    """The cap that lets its next call go."""
    wanted: float = 0
    is_settled: bool = True
    """Whether all that it holds is spent, so that it can give nothing back."""


class CostBudget:
    """The coordinator's record of the caps."""

    def __init__(self, max_cost: float, recorded: Mapping[str, Spending]) -> None:
        self._max_cost = max_cost
        self._caps = {worker: spending.at_most for worker, spending in recorded.items()}
        self._unsettled: set[str] = set()
        self._unsettled_at = -math.inf

    def cap(self, worker: str, request: CapRequest) -> float:
        """A worker's new cap. It grows only if that lets a call go."""
        self._caps[worker] = request.held
        available = self._available(worker)
        if request.needed <= available:
            self._caps[worker] = max(request.held, min(request.wanted, available))
        self._unsettled.discard(worker)
        if not request.is_settled or self._caps[worker] > request.held:
            self._unsettled.add(worker)
        return self._caps[worker]

    def why_spent(
        self, worker: str, request: CapRequest, live: Collection[str], now: float
    ) -> str | None:
        """The message to stop with, if this worker's next call will never fit."""
        if math.isinf(self._unsettled_at) or not self._unsettled.isdisjoint(live):
            self._unsettled_at = now
            return None
        if request.needed <= max(self._available(worker), request.held):
            return None
        left = max(self._max_cost - math.fsum(self._caps.values()), 0)
        advice = "To go on, raise it."
        if left > _MUCH_LEFT * self._max_cost:
            if now - self._unsettled_at < _SECONDS_FOR_CHEAPER_CALLS:
                return None
            advice += " To have very long rows fail, lower backend.request.max_bytes."
        return (
            f"{SPENT}: {left:.3g} of {self._max_cost:g} is left, and the next call may cost "
            f"{request.needed - request.held:.3g}. {advice}"
        )

    def _available(self, worker: str) -> float:
        others = math.fsum(self._caps.values()) - self._caps[worker]
        return self._max_cost * _ROUNDING - others
