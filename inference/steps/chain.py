"""A job's steps in their order: checked on the driver, and loaded in a worker or a server."""

from __future__ import annotations

import os
import traceback
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple

from shardwork.connectors.errors import RowError, UserCodeError, describe
from shardwork.connectors.stores.client import Stores
from shardwork.inference.pinned_files import PinnedFiles
from shardwork.inference.rows import Answer
from shardwork.inference.steps.base import Step, StepCall, StepContext, StepPins

if TYPE_CHECKING:
    import pyarrow as pa


class StepRow(NamedTuple):
    """A row on its way into the steps. They get copies, so it can be tried again."""

    item: Any
    """What a `python` backend's preprocessor makes of it, if a step takes items."""
    columns: pa.Table
    """One row, with the kept columns and the answer's."""


@dataclass(frozen=True)
class Steps:
    """The steps of a job, `clean` first."""

    steps: Sequence[tuple[str, Step]]
    """Each with its name in the job."""
    stores: Stores
    folder: str
    quotes_rows: bool
    """Whether a message may quote a row's text, which a step or `drop` may be there to remove."""
    pins: StepPins = field(default_factory=StepPins)
    objects: Mapping[str, bytes] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.steps)

    def __iter__(self) -> Iterator[tuple[Step, StepContext]]:
        for name, step in self.steps:
            yield step, StepContext(name, self.stores, self.folder, self.pins, objects=self.objects)

    @property
    def take_items(self) -> bool:
        return any(step.takes_items for step, _ in self)

    @property
    def take_batches(self) -> bool:
        return any(step.takes_batches for step, _ in self)

    def check(self, import_timeout: float | None = None) -> list[pa.Field]:
        """Raise SetupError if one cannot work on this machine. Returns the columns they add."""
        return [
            column
            for step, context in self
            for column in step.check(replace(context, import_timeout=import_timeout))
        ]

    def files(self) -> list[PinnedFiles]:
        return [files for step, context in self for files in step.files(context)]

    def commits(self) -> dict[str, str]:
        """The commits of their hub models: those pinned already, and the latest of the others."""
        found = {step.hub_model: step.commit(context) for step, context in self if step.hub_model}
        return {model: commit for model, commit in found.items() if commit}

    def load(self, threads: int, gpu: bool) -> StepChain:
        calls = [
            _Loaded(f"{context.name}: {step.reference or step.type}", step.takes_items, call)
            for step, context in self
            for call in [step.load(context, threads, gpu)]
        ]
        return StepChain(calls, self.quotes_rows)


class _Loaded(NamedTuple):
    """One step, ready to be called."""

    label: str
    takes_items: bool
    call: StepCall


@dataclass(frozen=True)
class StepChain:
    """The loaded steps."""

    steps: Sequence[_Loaded]
    quotes_rows: bool

    def __call__(self, batch: Sequence[StepRow]) -> list[Answer]:
        """The rows after every step."""
        from shardwork.inference.media.plain import in_bounded_batches, plain_copy

        rows: list[Answer] = [row.columns.to_pylist()[0] for row in batch]
        for step in self.steps:
            if not step.takes_items:
                rows = self._call(step, [None] * len(rows), rows)
                continue
            left, rows = rows, []
            for items in in_bounded_batches([row.item for row in batch]):
                some = left[len(rows) :][: len(items)]
                rows += self._call(step, list(map(plain_copy, items)), some)
        return rows

    def _call(self, step: _Loaded, items: list[Any], rows: list[Answer]) -> list[Answer]:
        from shardwork.inference.models.devices import gpu_is_broken, is_out_of_memory

        count = len(rows)
        try:
            changed = step.call(items, rows)
        except KeyboardInterrupt:
            raise
        except RowError as error:
            raise RowError(error.cause, f"{step.label}: {error}") from None
        except BaseException as error:
            reason = describe(error) if self.quotes_rows else _without_text(error)
            message = f"{step.label} failed. {reason}"
            # The worker may be at fault, which is told from these kinds of error.
            if is_out_of_memory(error) or gpu_is_broken():
                raise MemoryError(message) from None
            raise UserCodeError("model_error", message) from None
        if not isinstance(changed, list | tuple) or len(changed) != count:
            raise RowError("model_error", f"{step.label} must return a list of {count} rows.")
        for row in changed:
            if not isinstance(row, dict):
                message = f"{step.label} must return each row as a dict, not {type(row).__name__}."
                raise RowError("model_error", message)
        return list(changed)


def _without_text(error: BaseException) -> str:
    """An exception's type and places. Its message may quote the row."""
    ours = os.path.dirname(__file__)
    frames = traceback.extract_tb(error.__traceback__)
    frames[:] = [frame for frame in frames if not frame.filename.startswith(ours)]
    places = [f"{os.path.basename(frame.filename)}, line {frame.lineno}" for frame in frames]
    where = " and then in ".join(dict.fromkeys(places[:1] + places[-1:]))
    return (
        f"{type(error).__name__}{where and ' in '}{where}. Its message is left out, since it may "
        "quote the row."
    )
