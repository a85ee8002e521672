"""Tar shards in WebDataset's layout: a record is the consecutive members that share a key."""

from collections.abc import Generator, Iterator
from contextlib import closing, suppress
from itertools import islice

from shardwork.connectors.formats import base, compression
from shardwork.connectors.formats.base import Fields, InputFormat, Split
from shardwork.connectors.formats.batches import DictRows, RowBatch, batched
from shardwork.connectors.formats.tar_members import BLOCK, TarCut, TarWalk, header_size
from shardwork.connectors.formats.tar_records import key_and_extension, tar_records
from shardwork.connectors.stores.client import Stores

_NO_FIELDS = frozenset[str]()
_SAMPLE_RECORDS = 64
_SEARCH_BYTES = 256 << 10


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
        is_large = rest.size - rest.start > stores.tuning.tar_walk_bytes
        with closing(tar_records(stores, rest, _NO_FIELDS)) as records:
            if compression.is_compressed(rest.uri) or not is_large:
                spans = ((one.position, one.position + one.size) for one in records)
                yield from base.split_at_rows(rest, spans, max_rows, max_bytes)
                return
            sample = list(islice(records, min(max_rows, _SAMPLE_RECORDS) + 1))
        record_bytes = max((sample[-1].position - rest.start) / max(len(sample) - 1, 1), BLOCK)
        step = max(min(round((max_rows - 1) * record_bytes), max_bytes), 1)
        split: Split | None = rest
        while split:
            end = _next_key(stores, split, split.start + step) if len(sample) > 1 else None
            rows = max(round(((end or rest.size) - split.start) / record_bytes), 1)
            yield (split := split._replace(end=end, rows=rows))
            split = split.rest


TAR = Tar()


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
