"""A parallel listing of several prefixes, and of the large folders below them."""

from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from shardwork.connectors import uris
from shardwork.connectors.stores.client import Stores
from shardwork.connectors.stores.driver import Entry, ListingPage
from shardwork.connectors.threads import IN_FLIGHT


class _PageRequest(NamedTuple):
    """A page that is still to be listed."""

    root: int
    """The index of the prefix given to `walk` that it lies below."""
    prefix: str
    token: object = None
    shallow: bool = False


def walk(
    stores: Stores, first_pages: Sequence[tuple[str, ListingPage]]
) -> Iterator[tuple[int, list[Entry]]]:
    """Yield the objects below each prefix, a page at a time, with the index of that prefix.

    `first_pages` has each prefix with its first page. The order is the same each time, and at most
    IN_FLIGHT pages are prefetched.
    """
    max_folders = stores.tuning.listing_max_folders
    queue: deque[_PageRequest] = deque()
    for root, (prefix, page) in enumerate(first_pages):
        yield root, _follow(_PageRequest(root, prefix), page, queue, max_folders)
    pool = ThreadPoolExecutor(IN_FLIGHT)
    in_flight: deque[tuple[_PageRequest, Future[ListingPage]]] = deque()
    try:
        while queue or in_flight:
            while queue and len(in_flight) < IN_FLIGHT:
                request = queue.popleft()
                future = pool.submit(stores.page, request.prefix, request.token, request.shallow)
                in_flight.append((request, future))
            request, future = in_flight.popleft()
            yield request.root, _follow(request, future.result(), queue, max_folders)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def has_large_folders(prefix: str, page: ListingPage, max_folders: int) -> bool:
    """Whether a full page shows folders that are large enough to list in parallel.

    If it spans more than `max_folders`, a request for each would be mostly empty.
    """
    if uris.scheme(prefix) == "file":
        return False
    paths = (entry.uri[len(prefix) :].partition("/") for entry in page.entries)
    folders = {name for name, slash, _ in paths if slash}
    return 0 < len(folders) <= max_folders


def _follow(
    request: _PageRequest, page: ListingPage, queue: deque[_PageRequest], max_folders: int
) -> list[Entry]:
    """Queue the requests that follow a page, and return the entries that they will not repeat."""
    if page.token:
        is_first_page = not (request.token or request.shallow)
        if is_first_page and has_large_folders(request.prefix, page, max_folders):
            queue.appendleft(request._replace(shallow=True))
            return []
        queue.append(request._replace(token=page.token))
    queue.extendleft(_PageRequest(request.root, folder) for folder in reversed(page.folders))
    return page.entries
