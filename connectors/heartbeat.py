"""The heartbeat by which slow work shows the watchdog that it has not hung."""

from collections.abc import Callable
from contextvars import ContextVar

listener: ContextVar[Callable[[], None] | None] = ContextVar("listener", default=None)


def beat() -> None:
    """Signal progress to the current listener, if there is one."""
    if notify := listener.get():
        notify()
