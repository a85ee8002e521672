"""An object store in memory, and a driver's connection to it, which fails and lies."""

from itertools import count
from pathlib import Path

from shardwork.connectors.errors import StoreError
from shardwork.connectors.stores.driver import Entry, ListingPage

PAGE = b"<html><body><h1>We'll be right back.</h1></body></html>"

_LIES = {
    "page": ("empty", "stale", "cut short"),
    "stat": ("404", "stale"),
    "read": ("404", "empty", "stale", "cut short", "page"),
    "promote": ("404",),
    "delete": ("404",),
    "write": (),
}
_CALLS_BETWEEN_LIES = 25


class Killed(BaseException):
    """The driver is dead, so nothing that it still tries reaches the store."""


class Bucket:
    """The true state of the store. `on_change` is told of each key that changes."""

    def __init__(self, on_change):
        self.objects = {}
        self.earlier = {}
        """What each key held before its last change. None if it did not exist."""
        self._versions = count(1)
        self._on_change = on_change

    def put(self, uri, data, version=None):
        self.earlier[uri] = self.objects.get(uri)
        self.objects[uri] = (data, version or f"{len(data)}:{next(self._versions)}")
        self._on_change(uri)

    def remove(self, uri):
        if uri in self.objects:
            self.earlier[uri] = self.objects.pop(uri)
            self._on_change(uri)


class Connection:
    """One run's store driver. `before_call(number, method, uri)` may do anything to the world."""

    def __init__(self, bucket, machine, chance, before_call, *, failure_rate=0.0, lie_rate=0.0):
        self.is_dead = False
        self.away = ("", 0.0, "unavailable")
        """A prefix, the time until which it is away, and how that shows."""
        self.trace = []
        self._bucket, self._machine, self._chance = bucket, machine, chance
        self._before_call = before_call
        self._failure_rate, self._lie_rate = failure_rate, lie_rate
        self._lied_about = set()
        self._may_lie_from = 0

    def __call__(self, scheme):
        return self

    def page(self, prefix, token, shallow):
        lie = self._begin("page", prefix)
        objects = self._bucket.objects | (self._bucket.earlier if lie == "stale" else {})
        found = sorted(uri for uri, held in objects.items() if held and uri.startswith(prefix))
        found = {"empty": [], "cut short": found[: len(found) // 2]}.get(lie, found)
        found = [uri for uri in found if not self._is_gone(uri)]
        return ListingPage([Entry(uri, len(objects[uri][0]), objects[uri][1]) for uri in found])

    def stat(self, uri):
        held = self._held(uri, self._begin("stat", uri))
        return held and Entry(uri, len(held[0]), held[1])

    def read(self, uri, start, length):
        lie = self._begin("read", uri)
        if not (held := self._held(uri, lie)):
            raise StoreError("missing", "404")
        data = held[0][start:][:length]
        return {"empty": b"", "cut short": data[: len(data) // 2], "page": PAGE}.get(lie, data)

    def write(self, uri, data):
        self._begin("write", uri)
        self._bucket.put(uri, bytes(data))
        self._lose_reply()

    def upload(self, path, uri):
        self.write(uri, Path(path).read_bytes())

    def promote(self, source, target):
        if not (held := self._held(source, self._begin("promote", target))):
            raise StoreError("missing", "404")
        self._bucket.put(target, held[0])
        self._lose_reply()

    def delete(self, uri, version=None):
        if not (held := self._held(uri, self._begin("delete", uri))):
            raise StoreError("missing", "404")
        if version in (None, held[1]):
            self._bucket.remove(uri)
        self._lose_reply()

    def _begin(self, method, uri):
        """Returns the lie to tell, if any. A lie is told once: the next reply is true."""
        if not self.is_dead:
            self._before_call(len(self.trace), method, uri)
        if self.is_dead:
            raise Killed
        self.trace.append((method, uri))
        prefix, until, cause = self.away
        is_down = cause == "unavailable" and self._machine.now < until and uri.startswith(prefix)
        if is_down or self._chance.random() < self._failure_rate:
            raise StoreError("unavailable", "503")
        may_lie = len(self.trace) >= self._may_lie_from and uri not in self._lied_about
        # Most requests are for the lease, and would use up the lies.
        rate = self._lie_rate / (10 if "/runs/" in uri else 1)
        if not (may_lie and _LIES[method] and self._chance.random() < rate):
            return None
        self._lied_about.add(uri)
        self._may_lie_from = len(self.trace) + _CALLS_BETWEEN_LIES
        lie = self._chance.choice(_LIES[method])
        self.trace[-1] += (lie,)
        return lie

    def _held(self, uri, lie):
        if lie == "404" or self._is_gone(uri):
            return None
        held = self._bucket.objects.get(uri)
        return self._bucket.earlier.get(uri, held) if lie == "stale" else held

    def _is_gone(self, uri):
        prefix, until, cause = self.away
        return cause == "missing" and self._machine.now < until and uri.startswith(prefix)

    def _lose_reply(self):
        if self._chance.random() < self._failure_rate:
            raise StoreError("unavailable", "The connection was reset.")
