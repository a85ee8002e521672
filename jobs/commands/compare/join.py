"""Joins the rows of two outputs by id. Rows that share an id are paired in order of source."""

from collections.abc import Iterable, Iterator
from itertools import chain, islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardwork.jobs.commands.buckets import bucket_count, bucketed

OF_B = "(of B) "
"""What the second output's columns begin with."""

_PAIRS_AT_ONCE = 16_384
_BYTES_AT_ONCE = 4 << 20


class Pairing:
    def __init__(self) -> None:
        self.alone, self.repeats = [0, 0], False

    def pairs(self, a: Iterable[pa.Table], b: Iterable[pa.Table], rows: int) -> Iterator[pa.Table]:
        a = iter(a)
        first = list(islice(a, 1))
        row_bytes = max(sum(table.nbytes // max(len(table), 1) for table in first), 1)
        a, count = chain(first, a), bucket_count(rows, row_bytes)
        at_once = max(min(_PAIRS_AT_ONCE, _BYTES_AT_ONCE // row_bytes), 1)
        for old, new in zip(bucketed(a, "id", count), bucketed(b, "id", count), strict=True):
            keys = self._keys(old, "a"), self._keys(new, "b")
            joined = keys[0].join(keys[1], ["id", "nth"], join_type="inner").sort_by("a")
            self.alone = [
                n + len(side) - len(joined) for n, side in zip(self.alone, keys, strict=True)
            ]
            if not (old and new):
                continue
            names = [*old.column_names, *(OF_B + name for name in new.column_names)]
            # Taking rows from many chunks would join them anew each time.
            old, new = old.combine_chunks(), new.combine_chunks()
            for some in joined.to_batches(at_once):
                yield pa.table([*old.take(some["a"]).columns, *new.take(some["b"]).columns], names)

    def _keys(self, rows: pa.Table | None, side: str) -> pa.Table:
        ids = rows["id"].combine_chunks() if rows else pa.array([], pa.string())
        places, nth = np.arange(len(ids)), np.zeros(len(ids), np.int64)
        if rows and pc.count_distinct(ids).as_py() < len(ids):
            self.repeats = True
            # A shorter offset is a smaller one.
            work = pa.table(
                {"id": ids, "size": pc.binary_length(rows["source"]), "at": rows["source"]}
            )
            places = pc.sort_indices(
                work, [(name, "ascending") for name in work.column_names]
            ).to_numpy()
            ids = ids.take(places)
            begins = np.concatenate([[True], pc.not_equal(ids[1:], ids[:-1]).to_numpy(False)])
            steps = np.arange(len(ids))
            nth = steps - np.maximum.accumulate(np.where(begins, steps, 0))
        return pa.table({"id": ids, "nth": nth, side: places})
