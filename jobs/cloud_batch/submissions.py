"""Describes each round's cloud job, and stages the files that a later round needs."""

import math
from collections.abc import Collection, Sequence
from functools import cached_property
from typing import Any

from shardwork.connectors.cloud_batch.service import BatchService, CloudJobSpec
from shardwork.connectors.errors import StoreError
from shardwork.connectors.stores.client import Stores
from shardwork.connectors.threads import thread_map
from shardwork.inference.backends.cloud_batch import CloudBatchBackend
from shardwork.inference.backends.staging_runner import lines_file
from shardwork.inference.endpoints.requests import Chunk, RowRequest, StagedRow
from shardwork.jobs.messages import RunContext
from shardwork.jobs.output.format import CloudBatch
from shardwork.jobs.worker.controls import find_controls

# Each round pays for machines to start, so groups shrink at once to about this many objects.
_FILES_PER_ROUND = 5000
_CONTROL = "control"


class Submissions:
    """The requests of one batch, and the ways to send them."""

    def __init__(
        self,
        context: RunContext,
        backend: CloudBatchBackend[Any],
        service: BatchService,
        batch: CloudBatch,
        stores: Stores,
    ) -> None:
        self.keys: dict[str, list[str]] = {}
        """By unit, in the order of its staged lines."""
        self._context = context
        self._backend = backend
        self._service = service
        self._batch = batch
        self._stores = stores
        self._has_lines = backend.stages_lines
        self._content_types: set[str] = set()

    def add(self, unit: str, rows: Collection[StagedRow]) -> None:
        self.keys[unit] = [key for row in rows for key in row.keys]
        self._content_types |= {chunk.payload.content_type for row in rows for chunk in row.chunks}

    @cached_property
    def earlier_success(self) -> tuple[RowRequest, Chunk] | None:
        """A request that the output holds as a success: the control of a batch that has none."""
        control = next(find_controls(self._context), None) if self._context.has_success else None
        if not (control and control.is_known_good):
            return None
        request = control.items[0]
        chunks = self._backend.preprocessor(None).all_chunks(request)
        return next(((request, chunk) for chunk in chunks), None)

    def key_of_earlier_success(self, number: int) -> str:
        return _CONTROL if self._has_lines else f"{self._batch.round_folder(number)}/in/{_CONTROL}"

    def first(self) -> CloudJobSpec:
        """The job for everything that the workers have staged."""
        inputs: dict[str, Sequence[str]]
        if self._has_lines:
            folder = self._batch.round_folder(1)
            inputs = {lines_file(folder, unit): keys for unit, keys in self.keys.items() if keys}
        else:
            inputs = {key: [key] for keys in self.keys.values() for key in keys}
        return self._spec(1, inputs, self._backend.batch_size)

    def again(self, number: int, wanted: Sequence[str], known_good: str | None) -> CloudJobSpec:
        """A job for some requests, and a control. That comes last, and shares a file with none."""
        inputs = self._regroup(number, wanted)
        if known_good:
            inputs |= self._regroup(number, [known_good], f"{_CONTROL}-")
        elif self.earlier_success:
            inputs |= self._stage_earlier_success(number, self.earlier_success[1])
        return self._spec(number, inputs, 1)

    def _spec(self, number: int, inputs: dict[str, Sequence[str]], batch_size: int) -> CloudJobSpec:
        return CloudJobSpec(
            name=f"{self._batch.name}-{number}",
            folder=self._batch.round_folder(number),
            inputs=inputs,
            lines=self._has_lines,
            content_type=self._backend.content_type(self._content_types),
            batch_size=batch_size,
        )

    def _stage_earlier_success(self, number: int, chunk: Chunk) -> dict[str, Sequence[str]]:
        self._content_types.add(chunk.payload.content_type)
        uri = key = self.key_of_earlier_success(number)
        data = chunk.payload.body
        if self._has_lines:
            uri = lines_file(self._batch.round_folder(number), _CONTROL)
            data = self._backend.line(key, data) + b"\n"
        self._stores.write(uri, data)
        return {uri: [key]}

    def _regroup(
        self, number: int, some: Sequence[str], prefix: str = ""
    ) -> dict[str, Sequence[str]]:
        """Copy some lines of the first round's files into smaller ones. Objects stay in place."""
        if not self._has_lines:
            return {key: [key] for key in some}
        folder, wanted = self._batch.round_folder(number), set(some)
        size = max(map(len, self.keys.values()))
        if self._service.loses_whole_files:
            quartered = size // 4 ** (number - 1)
            size = max(min(math.ceil(len(wanted) / _FILES_PER_ROUND), quartered), 1)
        inputs: dict[str, Sequence[str]] = {}
        for unit, keys in self.keys.items():
            if wanted.isdisjoint(keys):
                continue
            data = self._stores.read(lines_file(self._batch.round_folder(1), unit))
            all_lines = data.split(b"\n")[:-1]
            if len(all_lines) != len(keys):
                raise StoreError("corrupt", f"The staged file of unit {unit} has changed.")
            lines = [pair for pair in zip(keys, all_lines, strict=True) if pair[0] in wanted]
            groups = {
                lines_file(folder, f"{prefix}{unit}-{start}"): lines[start : start + size]
                for start in range(0, len(lines), size)
            }
            list(thread_map(self._write_group, groups.items()))
            inputs |= {uri: [key for key, _ in group] for uri, group in groups.items()}
        return inputs

    def _write_group(self, group: tuple[str, list[tuple[str, bytes]]]) -> None:
        uri, lines = group
        self._stores.write(uri, b"".join(line + b"\n" for _, line in lines))
