"""Cuts new files into units that take seconds each, with several for every worker."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from shardwork.connectors.formats.base import Split
from shardwork.connectors.formats.compression import is_compressed
from shardwork.connectors.formats.registry import format_of
from shardwork.connectors.threads import thread_map
from shardwork.jobs.config.job import Job

_UNITS_PER_WORKER = 4
_CALLING_SECONDS = 10
_RECORD_FILES_PER_UNIT = 256
_MOST_PIECES_AT_ONCE = 512
_FILES_WORTH_OPENING = 256

Cut = Callable[[Split, int, int], list[Split]]
"""Cuts the rest of a file into pieces of so many rows, and gives at most so many."""


@dataclass(frozen=True)
class UnitSize:
    min_rows: int
    max_rows: int
    max_bytes: int
    workers: int

    @classmethod
    def choose(cls, job: Job, workers: int, gpu: bool) -> "UnitSize":
        if rows := job.resources.unit_rows:
            return cls(rows, rows, 256 << 20, workers)
        media = job.has_media
        if job.managed:
            # A unit's lines are one file, and the service shares work out by file.
            return cls(16, 128 if media else 4096, 64 << 20, job.managed.machines)
        if endpoint := job.endpoint:
            rate, slots, _ = endpoint.ceilings
            # Some seconds of a stated rate, or enough rounds of calls for any latency.
            calls = min(_CALLING_SECONDS * rate / workers, slots * (8 if media else 64))
            rows = int(
                min(max(calls, 4) * (endpoint.request.batch_size or 1), 256 if media else 2048)
            )
            return cls(min(rows, 16), rows, 32 << 20, workers)
        if job.backend.type == "prepare":
            return cls(256, 8192, 128 << 20, workers)
        if (
            job.backend.type == "python"
            and job.task != "predict"
            and not (gpu or job.reads_records)
        ):
            # Bytes bound the work, so that tiny files do not each make a tiny part.
            return cls(4, 256, 8 << 20, workers)
        if job.task == "transcribe":
            return cls(32, 512, 128 << 20, workers) if gpu else cls(4, 32, 8 << 20, workers)
        if getattr(job.backend, "tile", None):
            return cls(1, 4 if gpu else 1, 64 << 20, workers)
        if job.task == "detect":
            return cls(16, 80, 256 << 20, workers) if gpu else cls(2, 16, 64 << 20, workers)
        if job.input.media:
            return cls(16, 1024 if gpu else 256, 64 << 20, workers)
        return cls(16, 8192, 16 << 20, workers)

    def share(self, amount: int) -> int:
        return amount // (_UNITS_PER_WORKER * self.workers)

    def rows(self, total: int) -> int:
        return min(max(self.share(total), self.min_rows), self.max_rows)


def group_media(files: Sequence[Split], size: UnitSize, taper: bool) -> Iterator[list[Split]]:
    """To `taper`, each unit takes a share of what is left, so that the workers end together."""
    taper &= size.min_rows < size.max_rows
    bytes_left, index = sum(file.size for file in files), 0
    while index < len(files):
        room, rows = size.max_bytes, size.max_rows
        if taper:
            room = min(max(size.share(bytes_left), room // 8), room)
            rows = size.rows(len(files) - index)
        unit: list[Split] = []
        for file in files[index : index + rows]:
            if unit and file.size > room:
                break
            unit.append(file)
            room -= file.size
            bytes_left -= file.size
        index += len(unit)
        yield unit


def split_records(
    files: Sequence[Split], size: UnitSize, taper: bool, cut: Cut, sample_splits: int
) -> Iterator[list[Split]]:
    """Large files are split as they are read, and small ones share a unit."""
    # The largest file tells how many rows the corpus has for its bytes.
    largest = max(files, key=lambda file: file.size)
    sample = cut(largest, size.max_rows, sample_splits)
    # A file that cannot be read counts as one row.
    is_whole = not largest.start and sample[-1].end is None
    can_guess = is_whole and len(files) > _FILES_WORTH_OPENING
    can_guess &= sample[0].rows > 1 or largest.size < size.max_bytes // _RECORD_FILES_PER_UNIT
    rows_a_byte = sum(split.rows for split in sample) / max(largest.size, 1)
    rows = size.max_rows
    if taper and is_whole:
        rows = size.rows(round(rows_a_byte * sum(file.size for file in files)))

    def first_splits(file: Split) -> list[Split]:
        if file == largest and rows == size.max_rows:
            return sample
        guess = max(round(file.size * rows_a_byte), 1)
        alike = (file.format, is_compressed(file.uri)) == (
            largest.format,
            is_compressed(largest.uri),
        )
        # The driver cannot open each of a million small files.
        if can_guess and alike and 2 * guess <= rows and file.size < size.max_bytes // 16:
            return [file._replace(rows=guess)] if not file.start else cut(file, rows, 2)
        return cut(file, rows, 2)

    shared: list[Split] = []
    shared_rows = shared_bytes = 0
    for splits in thread_map(first_splits, files):
        first = splits[0]
        alone = first.start or first.end is not None or format_of(first).has_own_keys
        if shared and (
            alone
            or len(shared) == _RECORD_FILES_PER_UNIT
            or shared_rows + first.rows > rows
            or shared_bytes + first.size > size.max_bytes
        ):
            yield shared
            shared, shared_rows, shared_bytes = [], 0, 0
        if alone:
            yield from ([split] for split in _with_the_rest(splits, rows, cut))
        else:
            shared.append(first)
            shared_rows, shared_bytes = shared_rows + first.rows, shared_bytes + first.size
    if shared:
        yield shared


def _with_the_rest(splits: list[Split], rows: int, cut: Cut) -> Iterator[Split]:
    yield from splits
    while rest := splits[-1].rest:
        splits = cut(rest, rows, min(4 * len(splits), _MOST_PIECES_AT_ONCE))
        yield from splits
