"""A store driver that wraps the real one, so that a test can observe or fail any call."""

import weakref
from collections.abc import Callable
from typing import NamedTuple

from shardwork.connectors.stores.client import connect_driver

CHANGES = ("write", "upload", "promote", "delete")
"""The driver's methods that change a store. The others are `page`, `stat` and `read`."""

_live = weakref.WeakValueDictionary()


class StoreCall(NamedTuple):
    """One attempt at a call to a driver. `proceed()` makes it, and returns its result."""

    method: str
    uri: str
    """The object that it reads or changes (the source of `promote`), or the prefix of `page`."""
    arguments: tuple
    """The other arguments, in order."""
    proceed: Callable[[], object]


class Intercept:
    """A `connect` for `Stores` or `tuned`, whose drivers pass each call to `handle`.

    `handle(call)` returns the call's result or raises, and may be called from several threads:

        def deny_a(call):
            if call.method == "read" and call.uri.endswith("a.jsonl"):
                raise StoreError("denied", "no")
            return call.proceed()

        run(job, stores=tuned(connect=Intercept(deny_a)))

    It stays the same object when it is pickled, so it works with executors in this process only.
    """

    def __init__(self, handle=lambda call: call.proceed(), connect=connect_driver):
        self.calls = []
        """Every call so far."""
        self._handle = handle
        self._connect = connect
        _live[id(self)] = self

    def __call__(self, scheme):
        return _InterceptedDriver(self._connect(scheme), self._intercept)

    def __reduce__(self):
        return _find_live, (id(self),)

    def _intercept(self, call):
        self.calls.append(call)
        return self._handle(call)


def _find_live(key):
    return _live[key]


class _InterceptedDriver:
    def __init__(self, driver, intercept):
        self._driver = driver
        self._intercept = intercept

    def __getattr__(self, method):
        real = getattr(self._driver, method)

        def call(*arguments):
            others = list(arguments)
            uri = others.pop(1 if method == "upload" else 0)
            return self._intercept(StoreCall(method, uri, tuple(others), lambda: real(*arguments)))

        return call
