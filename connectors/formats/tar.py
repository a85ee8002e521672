"""Tar shards in WebDataset's layout: a record is the consecutive members that share a key."""

from collections.abc import Generator, Iterator
from contextlib import closing, suppress
from functools import lru_cache, partial
from itertools import chain

from shardwork.connectors.formats import base, compression
from shardwork.connectors.formats.base import Fields, InputFormat, Split
from shardwork.connectors.formats.batches import DictRows, RowBatch, batched
from shardwork.connectors.formats.tar_members import BLOCK, TarCut, TarWalk, header_size
from shardwork.connectors.formats.tar_records import key_and_extension, tar_records
from shardwork.connectors.stores.client import Stores
from shardwork.connectors.stores.driver import Entry
from shardwork.connectors.threads import thread_map

_NO_FIELDS = frozenset[str]()
_SAMPLE_BYTES = 512 << 10
_MIN_SAMPLE_RECORDS = 8
_SEARCH_BYTES = 128 << 10
_SEARCHES = 8


class Tar(InputFormat):
    """A record's position is the offset of its first header, after any decompression."""

    name = "tar"
    label = "tar"
    extensions = frozenset({"tar"})
    has_keys = True

    def matches(self, uri: str, named: bool) -> bool:
        return named and compression.extension(uri) in self.extensions

    def positions(self, split: Split) -> range:
        return range(split.start, 1 << 62 if split.end is None else split.end)

    def read(self, stores: Stores, split: Split, fields: Fields) -> Generator[RowBatch, None, None]:
        with closing(tar_records(stores, split, fields)) as records:
            yield from batched(records, DictRows)

    def split(
        self, stores: Stores, rest: Split, max_rows: int, max_bytes: int
    ) -> Generator[Split, None, None]:
        """A large plain file is split by bytes, at the keys that a search finds there."""
        if compression.is_compressed(rest.uri) or rest.size <= stores.tuning.tar_walk_bytes:
            with closing(tar_records(stores, rest, _NO_FIELDS)) as records:
                spans = ((one.position, one.position + one.size) for one in records)
                yield from base.split_at_rows(rest, spans, max_rows, max_bytes)
            return
        record_bytes = _record_bytes(stores, Entry(rest.uri, rest.size, rest.version))
        step = max(min(round((max_rows - 1) * record_bytes), max_bytes), round(record_bytes))
        targets = range(rest.start + step, rest.size - step // 4, step)
        split = rest
        search = partial(thread_map, partial(_next_key, stores, rest), max_in_flight=_SEARCHES)
        # Of most files, the planner first takes only two splits.
        for end in chain(search(targets[:2]), search(targets[2:]), [None]):
            if end is None or end > split.start:
                rows = max(round(((end or rest.size) - split.start) / record_bytes), 1)
                yield (split := split._replace(end=end, rows=rows))
                if not (following := split.rest):
                    return
                split = following


TAR = Tar()


@lru_cache(maxsize=256)
def _record_bytes(stores: Stores, file: Entry) -> float:
    """The mean size of a file's first records."""
    keys: dict[str, int] = {}
    with stores.open(file.uri, file.size, _SAMPLE_BYTES) as opened, suppress(TarCut):
        for offset, key in _keys(TarWalk(opened, 0)):
            keys.setdefault(key, offset)
            if offset > _SAMPLE_BYTES * 3 // 4 and len(keys) > _MIN_SAMPLE_RECORDS:
                break
    return max(max(keys.values()) / (len(keys) - 1), BLOCK) if len(keys) > 1 else file.size


def _next_key(stores: Stores, split: Split, offset: int) -> int | None:
    """The first offset past this one at which the key changes, if there is one."""
    offset -= offset % BLOCK
    with stores.open(split.uri, split.size, _SEARCH_BYTES) as file, suppress(TarCut):
        file.seek(offset)
        while len(block := file.read(BLOCK)) == BLOCK and header_size(block) is None:
            offset += BLOCK
        file.seek(offset)
        keys = _keys(TarWalk(file, offset))
        # The search may have passed the header that has the first member's whole name.
        next(keys, None)
        _, first = next(keys, (0, ""))
        return next((at for at, key in keys if key != first), None)
    return None


def _keys(walk: TarWalk) -> Iterator[tuple[int, str]]:
    sound = (member for member in walk if not member.is_damaged)
    return ((one.offset, named[0]) for one in sound if (named := key_and_extension(one)))
