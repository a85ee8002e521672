"""Lets slow work say that it is alive, so that it is not taken for a hung row."""

from collections.abc import Callable
from contextvars import ContextVar

listener: ContextVar[Callable[[], None] | None] = ContextVar("listener", default=None)


def beat() -> None:
    if notify := listener.get():
        notify()
