"""What backends with a model in the worker share: loading it, and calling it."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import starmap
from pathlib import Path
from typing import Any

from shardwork.connectors.errors import RowError
from shardwork.inference.backends.base import (
    Answered,
    Backend,
    CrashGuard,
    Failed,
    Items,
    RowOutcome,
    Runner,
    S,
    WorkerEnv,
)
from shardwork.inference.rows import Answer, Answers, Model


class LocalBackend(Backend[S]):
    """A backend that loads a model. `serve` takes only these."""

    @abstractmethod
    def load(self, pin: str | None, threads: int, gpu: bool) -> Model: ...

    def model_files(self, pin: str | None) -> dict[str, Path]:
        """The files that a container needs in order to load the model, by their paths below it."""
        return {}

    def open(self, env: WorkerEnv) -> Runner:
        model = self.load(env.pin, env.threads, env.gpu)
        return LocalRunner(model, self.context.task.complete)


def call_model(model: Model, complete: Callable[[Any, Answer], Answer], items: Any) -> Answers:
    """One batch's answers, with the columns that the task adds."""
    answers = model(items)
    if not isinstance(answers, list | tuple):
        return answers
    for kind in set(map(type, answers)):
        if not issubclass(kind, dict):
            raise TypeError(f"each answer must be a dict, not {kind.__name__}")
    return list(starmap(complete, zip(items, answers, strict=True)))


@dataclass(frozen=True)
class LocalRunner(Runner):
    """Calls a model batch by batch, under the guard."""

    model: Model
    complete: Callable[[Any, Answer], Answer]

    def run(self, items: Items, guard: CrashGuard) -> Iterator[RowOutcome]:
        call = partial(call_model, self.model, self.complete)
        for rows, result in guard.run(call, items, self.model.batch_size):
            yield as_outcome(rows, result)


def as_outcome(rows: Sequence[int], result: Any) -> RowOutcome:
    """One of the guard's results."""
    return Failed(rows[0], result) if isinstance(result, RowError) else Answered(rows, result)
