"""Groups new files into units that take seconds each, with several for every worker."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import accumulate, chain, islice

from shardwork.connectors import uris
from shardwork.connectors.blame import needs_control
from shardwork.connectors.errors import SetupError, StoreError
from shardwork.connectors.formats.base import Split
from shardwork.connectors.formats.compression import is_compressed
from shardwork.connectors.formats.registry import format_of, split_file
from shardwork.connectors.parts import partition_folder
from shardwork.connectors.stores.client import Stores
from shardwork.connectors.stores.outage import OutageProbe
from shardwork.connectors.threads import thread_map
from shardwork.inference.unit_size import UnitSize
from shardwork.jobs.config.job import Job, build_backend
from shardwork.jobs.executors.sizing import Pool
from shardwork.jobs.worker.media_rows import media_uris

_MAX_RECORD_FILES_PER_UNIT = 256
_MAX_SPLITS_AT_ONCE = 512
_MAX_FILES_TO_OPEN = 256
_MEDIA_FILES_TO_MEASURE = 64
_MAX_SAMPLE_SPLIT_ROWS = 8192

SplitFile = Callable[[Split, int, int], list[Split]]
"""Divides the rest of a file into splits of so many rows, and returns at most so many."""


def choose_unit_size(stores: Stores, job: Job, pool: Pool, sample: Sequence[Split]) -> UnitSize:
    """The user's `unit_rows`, or what the backend asks for."""
    workers = min(pool.max_workers, 4 * pool.min_workers + 4)
    if rows := job.resources.unit_rows:
        return UnitSize(rows, rows, 256 << 20, workers)
    backend = build_backend(job, stores)
    size = backend.unit_size(workers, gpu=bool(pool.gpus))
    if backend.profile.stores_input and job.input.media and not job.input.prepared:
        return _fit_to_media(stores, job, size, sample)
    return size


def plan_units(
    stores: Stores, job: Job, files: Sequence[Split], size: UnitSize, *, taper: bool
) -> Iterator[list[Split]]:
    """The units of some files. The last files `taper`, so that the workers end together."""
    if not job.partition_by:
        return _units(stores, job, files, size, taper=taper)
    partitions = defaultdict(list)
    for file in files:
        partitions[partition_folder(file.uri, job.partition_by)].append(file)
    return chain.from_iterable(
        _units(stores, job, some, size, taper=taper and number == len(partitions))
        for number, some in enumerate(partitions.values(), 1)
    )


def _units(
    stores: Stores, job: Job, files: Sequence[Split], size: UnitSize, *, taper: bool
) -> Iterator[list[Split]]:
    if not (job.reads_records and files):
        return group_media(files, size, taper=taper)
    probe = OutageProbe(stores, lambda: [file.uri for file in files])

    def split(rest: Split, rows: int, max_splits: int) -> list[Split]:
        try:
            return probe.read(
                rest.uri, lambda reader: split_file(reader, rest, rows, size.max_bytes, max_splits)
            )
        except StoreError as error:
            # If this error were transient, one worker would get all the rest of a large file.
            if rest.start and needs_control(error.cause):
                raise
            # Whoever reads the split meets the error again, and writes it as a row.
            return [rest]

    first_splits = _first_splits(files, size, split, stores.tuning.sample_splits, taper=taper)
    return _group_records(*first_splits, size, split)


def first_units(
    stores: Stores, job: Job, files: Sequence[Split], size: UnitSize, count: int
) -> tuple[list[list[Split]], list[Split]]:
    """Up to `count` units from the start of some files, and the splits that are left."""
    # Planning opens every record file that it is given.
    byte_ends = accumulate(file.size for file in files[: count * size.max_rows])
    head = files[: 1 + sum(end < count * size.max_bytes for end in byte_ends)]
    units = list(islice(plan_units(stores, job, head, size, taper=False), count))
    last_splits = {split.uri: split for unit in units for split in unit}
    left = (last_splits[file.uri].rest if file.uri in last_splits else file for file in files)
    return units, list(filter(None, left))


def group_media(files: Sequence[Split], size: UnitSize, *, taper: bool) -> Iterator[list[Split]]:
    """Units of whole files. To `taper`, each unit takes a share of what is left."""
    bytes_left = sum(file.size for file in files)
    size = size.for_corpus(len(files))
    index = 0
    while index < len(files):
        byte_budget, rows = size.max_bytes, size.max_rows
        if taper and size.min_rows < size.max_rows:
            byte_budget = min(max(size.share(bytes_left), byte_budget // 8), byte_budget)
            rows = size.rows(len(files) - index)
        unit: list[Split] = []
        for file in files[index : index + rows]:
            if unit and file.size > byte_budget:
                break
            unit.append(file)
            byte_budget -= file.size
            bytes_left -= file.size
        index += len(unit)
        yield unit


def _first_splits(
    files: Sequence[Split], size: UnitSize, split: SplitFile, sample_splits: int, *, taper: bool
) -> tuple[Iterator[list[Split]], int]:
    """The first splits of each record file, and the rows of a unit."""
    # The largest file tells how many rows the corpus has for its bytes.
    largest = max(files, key=lambda file: file.size)
    sample_rows = min(size.max_rows, _MAX_SAMPLE_SPLIT_ROWS)
    sample = split(largest, sample_rows, sample_splits)
    is_whole = sample[-1].end is None
    rows_per_byte = (largest.first_row + sum(one.rows for one in sample)) / max(largest.size, 1)
    rows = size.max_rows
    if taper and is_whole:
        total = round(rows_per_byte * sum(file.size for file in files))
        rows = size.for_corpus(total).rows(total)
    # A file that cannot be read counts as one row, and says nothing of the others.
    is_typical = sample[0].rows > 1 or largest.size < size.max_bytes // _MAX_RECORD_FILES_PER_UNIT
    # A compressed file may hold thousands of times its size.
    decoded = sample[-1].decoded_bytes * sum(one.rows for one in sample) // max(sample[-1].rows, 1)
    expansion = max(decoded // max(largest.size, 1), 1)
    # The driver cannot open each of a million small files.
    may_estimate = is_whole and not largest.start and is_typical and len(files) > _MAX_FILES_TO_OPEN

    def first_splits(file: Split) -> list[Split]:
        if file == largest and rows == sample_rows:
            return sample
        estimate = max(round(file.size * rows_per_byte), 1)
        decoded_bytes = file.size * expansion
        is_small = 2 * estimate <= rows and decoded_bytes < size.max_bytes // 16
        if may_estimate and is_small and not file.start and _kind(file) == _kind(largest):
            return [file._replace(rows=estimate, decoded_bytes=decoded_bytes)]
        return split(file, rows, 2)

    return thread_map(first_splits, files), rows


def _kind(file: Split) -> tuple[str, bool]:
    return file.format, is_compressed(file.uri)


def _group_records(
    first_splits: Iterator[list[Split]], rows: int, size: UnitSize, split: SplitFile
) -> Iterator[list[Split]]:
    """Units of record files. Large files are split as they are read; small ones share a unit."""
    shared: list[Split] = []
    shared_rows = shared_bytes = 0
    for splits in first_splits:
        first = splits[0]
        first_bytes = max(first.size, first.decoded_bytes)
        is_alone = first.start or first.end is not None or format_of(first).has_own_keys
        if shared and (
            is_alone
            or len(shared) == _MAX_RECORD_FILES_PER_UNIT
            or shared_rows + first.rows > rows
            or shared_bytes + first_bytes > size.max_bytes
        ):
            yield shared
            shared, shared_rows, shared_bytes = [], 0, 0
        if is_alone:
            yield from ([one] for one in _with_the_rest(splits, rows, split))
        else:
            shared.append(first)
            shared_rows += first.rows
            shared_bytes += first_bytes
    if shared:
        yield shared


def _with_the_rest(splits: list[Split], rows: int, split: SplitFile) -> Iterator[Split]:
    yield from splits
    while rest := splits[-1].rest:
        splits = split(rest, rows, min(4 * len(splits), _MAX_SPLITS_AT_ONCE))
        yield from splits


def _fit_to_media(stores: Stores, job: Job, size: UnitSize, sample: Sequence[Split]) -> UnitSize:
    """Bound a unit by the bytes of its media. A manifest has no sizes, so a sample is measured."""

    def measure(uri: str) -> int:
        with suppress(StoreError, SetupError):
            if file := stores.with_credentials(uri).with_attempts(3).stat(uris.redact(uri)):
                return file.size
        return 0

    per_split = max(_MEDIA_FILES_TO_MEASURE // len(sample), 1)
    named = [uri for split in sample for uri in media_uris(stores, job, split, per_split)]
    # Slices of one recording share its bytes.
    total_bytes = sum(thread_map(measure, set(named)))
    if not total_bytes:
        return size
    rows = max(min(size.max_bytes * len(named) // total_bytes, size.max_rows), 1)
    return replace(size, min_rows=min(size.min_rows, rows), max_rows=rows)
