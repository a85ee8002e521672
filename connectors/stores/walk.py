"""Lists prefixes side by side, and the large folders below them too."""

from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from shardwork.connectors import uris
from shardwork.connectors.stores.client import Stores
from shardwork.connectors.stores.driver import Entry, Page
from shardwork.connectors.threads import IN_FLIGHT

# A page that spans more folders than this shows that a request for each would be mostly empty.
_MOST_FOLDERS_IN_A_PAGE = 8


class _Request(NamedTuple):
    origin: int
    prefix: str
    token: object = None
    shallow: bool = False


def walk(stores: Stores, begun: Sequence[tuple[str, Page]]) -> Iterator[tuple[int, list[Entry]]]:
    """Goes on from each prefix's first page. Gives pages with the position of their prefix.

    The order is the same each time, and no more than IN_FLIGHT pages are fetched ahead.
    """
    waiting: deque[_Request] = deque()
    for origin, (prefix, page) in enumerate(begun):
        yield origin, _follow(_Request(origin, prefix), page, waiting)
    pool = ThreadPoolExecutor(IN_FLIGHT)
    ahead: deque[tuple[_Request, Future[Page]]] = deque()
    try:
        while waiting or ahead:
            while waiting and len(ahead) < IN_FLIGHT:
                request = waiting.popleft()
                ahead.append((request, pool.submit(stores.page, *request[1:])))
            request, answer = ahead.popleft()
            yield request.origin, _follow(request, answer.result(), waiting)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _follow(request: _Request, page: Page, waiting: deque[_Request]) -> list[Entry]:
    """Queues what a page leads to, and gives those of its entries that will not come again."""
    if page.token and not (request.token or request.shallow) and _splits_well(request.prefix, page):
        waiting.appendleft(request._replace(shallow=True))
        return []
    if page.token:
        waiting.append(request._replace(token=page.token))
    waiting.extendleft(_Request(request.origin, folder) for folder in reversed(page.folders))
    return page.entries


def _splits_well(prefix: str, page: Page) -> bool:
    if uris.scheme(prefix) == "file":
        return False
    below = (entry.uri[len(prefix) :].partition("/") for entry in page.entries)
    return 0 < len({name for name, slash, _ in below if slash}) <= _MOST_FOLDERS_IN_A_PAGE
