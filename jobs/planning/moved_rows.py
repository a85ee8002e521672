"""For a retry: finds failed rows in record files that have changed since, by their keys."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardwork.connectors.formats.base import Split
from shardwork.connectors.formats.selection import pack_positions
from shardwork.connectors.stores.client import Stores
from shardwork.jobs.config.job import Job
from shardwork.jobs.messages import WorkItem
from shardwork.jobs.output import source_column
from shardwork.jobs.planning import discovery
from shardwork.jobs.planning.row_diff import keyed_batches

FailedRow = Mapping[str, str]


class MovedRows:
    """Where the records of some failed rows are now."""

    def __init__(
        self, stores: Stores, job: Job, rows: Sequence[FailedRow], files: set[str]
    ) -> None:
        """An id may have gone to any file. A chained row stays in its own, one of the `files`."""
        self._key = "id" if job.input.id else "source"
        self._places: dict[str, list[tuple[Split, int]]] = defaultdict(list)
        wanted = pa.array([row[self._key] for row in rows], pa.string())
        listed = discovery.list_job(stores, job).remaining()
        entries = [file for file in listed if job.input.id or file.uri in files]
        for file in discovery.as_splits(job, entries):
            for split, batch, keys in keyed_batches(stores, job.input, file):
                for index in np.flatnonzero(pc.is_in(keys, wanted)).tolist():
                    self._places[keys[index].as_py()].append((split, batch.positions[index]))

    def work_item(self, unit: str, rows: Sequence[FailedRow], *, is_complete: bool) -> WorkItem:
        """The retry of those rows that were found. Each keeps its source."""
        positions: dict[Split, list[int]] = defaultdict(list)
        sources: dict[str, str] = {}
        for row in rows:
            places = {
                source_column.of_record(split.source_name, position): (split, position)
                for split, position in self._places.get(row[self._key], ())
            }
            # Of several records with one id, it is not known which has failed.
            if len(places) == 1 and next(iter(places)) not in sources:
                ((source, (split, position)),) = places.items()
                positions[split].append(position)
                sources[source] = row["source"]
        splits = [
            split._replace(rows=len(some), only=pack_positions(np.sort(some)))
            for split, some in positions.items()
        ]
        redo = frozenset(sources.values())
        return WorkItem(
            unit, splits, len(redo), True, redo, is_complete=is_complete, earlier_sources=sources
        )
