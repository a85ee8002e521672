"""Cuts new files into units that take seconds each, with several for every worker."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from shardwork.connectors.records import Piece
from shardwork.connectors.stores import Entry
from shardwork.connectors.threads import overlapped
from shardwork.jobs.spec import Job

_UNITS_PER_WORKER = 4
_CALLING_SECONDS = 10
_RECORD_FILES_PER_UNIT = 256


@dataclass(frozen=True)
class UnitSize:
    fewest_rows: int
    most_rows: int
    most_bytes: int
    workers: int

    @classmethod
    def choose(cls, job: Job, workers: int, gpu: bool) -> "UnitSize":
        if rows := job.resources.unit_rows:
            return cls(rows, rows, 256 << 20, workers)
        media = job.task != "predict" or job.input.media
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
        return min(max(self.share(total), self.fewest_rows), self.most_rows)


def cut_media(files: Sequence[Entry], size: UnitSize) -> Iterator[list[Piece]]:
    """Each unit takes a share of what is left, so the last are small and workers end together."""
    fixed = size.fewest_rows == size.most_rows
    bytes_left, index = sum(file.size for file in files), 0
    while index < len(files):
        share = size.most_bytes if fixed else max(size.share(bytes_left), size.most_bytes // 8)
        room = min(share, size.most_bytes)
        unit: list[Piece] = []
        for file in files[index : index + size.rows(len(files) - index)]:
            if unit and file.size > room:
                break
            unit.append(Piece.whole(file, "media"))
            room -= file.size
            bytes_left -= file.size
        index += len(unit)
        yield unit


def cut_records(
    files: Sequence[Entry], size: UnitSize, cut: Callable[[Entry, int], list[Piece]]
) -> Iterator[list[Piece]]:
    """Large files are split by `cut`, into pieces of so many rows, and small ones share a unit."""
    # The largest file tells how many rows the corpus has for its bytes.
    largest = max(files, key=lambda file: file.size)
    sample = cut(largest, size.most_rows)
    total_bytes = sum(file.size for file in files)
    rows = size.rows(sum(piece.rows for piece in sample) * total_bytes // max(largest.size, 1))

    def pieces_of(file: Entry) -> list[Piece]:
        return sample if file == largest and rows == size.most_rows else cut(file, rows)

    shared: list[Piece] = []
    for pieces in overlapped(pieces_of, files):
        together = [*shared, pieces[0]]
        if shared and (
            len(pieces) > 1
            or len(together) > _RECORD_FILES_PER_UNIT
            or sum(piece.rows for piece in together) > rows
            or sum(piece.size for piece in together) > size.most_bytes
        ):
            yield shared
            shared = []
        if len(pieces) > 1:
            yield from ([piece] for piece in pieces)
        else:
            shared += pieces
    if shared:
        yield shared
