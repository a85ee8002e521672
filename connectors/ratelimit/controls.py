"""The calls that a worker can send as controls, to tell a bad row from an outage."""

from collections import deque
from collections.abc import AsyncIterator, Callable
from typing import NamedTuple

from shardwork.connectors.endpoints.calls import Exchange

_REMEMBERED_CALLS = 3


class ControlCall(NamedTuple):
    """A call whose answer is thrown away."""

    exchange: Exchange[object]
    is_known_good: bool


class ControlCalls:
    """A worker's latest successful calls, followed by those that `find` yields."""

    def __init__(self, find: Callable[[], AsyncIterator[ControlCall]]) -> None:
        self.has_known_good = False
        self._find = find
        self._latest: deque[Exchange[object]] = deque(maxlen=_REMEMBERED_CALLS)
        self._untaken: AsyncIterator[ControlCall] | None = None
        self._is_exhausted = False

    @property
    def latest_bytes(self) -> int:
        """The length of the latest call that has succeeded."""
        return len(self._latest[0].call.body) if self._latest else 0

    def remember(self, exchange: Exchange[object]) -> None:
        """Keep a call that has succeeded. It is the next control."""
        if exchange in self._latest:
            self._latest.remove(exchange)
        self._latest.appendleft(exchange)
        self.has_known_good = True
        self._untaken = None

    async def take(self) -> ControlCall | None:
        """The next control, or None if all have been taken since the last success."""
        self._untaken = self._untaken or self._all()
        control = await anext(self._untaken, None)
        self._is_exhausted = control is None
        if control and control.is_known_good:
            self.has_known_good = True
        return control

    def renew(self) -> None:
        """Start again if all have been taken. Another worker may have written a success by now."""
        if self._is_exhausted:
            self._is_exhausted = False
            self._untaken = None

    async def _all(self) -> AsyncIterator[ControlCall]:
        for exchange in list(self._latest):
            yield ControlCall(exchange, is_known_good=True)
        async for control in self._find():
            yield control
