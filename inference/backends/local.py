"""What backends with a model in the worker share: batching, and isolating a row that raises."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import starmap
from pathlib import Path
from typing import Any

from shardwork.connectors.bisection import bisect
from shardwork.connectors.errors import Cause, FatalError, RowError, describe
from shardwork.connectors.retry import Retry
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
from shardwork.inference.models.devices import gpu_is_broken, is_out_of_memory
from shardwork.inference.rows import Answer, Answers, Model

_ATTEMPTS_OUT_OF_MEMORY = 10
_OUT_OF_MEMORY_ROWS_TO_STOP = 3


class LocalBackend(Backend[S]):
    """A backend that loads a model. `serve` takes only these."""

    @abstractmethod
    def load(self, pin: str | None, threads: int, gpu: bool) -> Model: ...

    def model_files(self, pin: str | None) -> list[Path]:
        """The files that a container needs in order to load the model."""
        return []

    def open(self, env: WorkerEnv) -> Runner:
        model = self.load(env.pin, env.threads, env.gpu)
        return LocalRunner(model, self.context.task.complete, env, self.context.stores.backoff)


def call_model(model: Model, complete: Callable[[Any, Answer], Answer], items: Any) -> Answers:
    """One batch's answers, with the columns that the task adds."""
    answers = model(items)
    if not isinstance(answers, list | tuple):
        return answers
    for kind in set(map(type, answers)):
        if not issubclass(kind, dict):
            raise TypeError(f"each answer must be a dict, not {kind.__name__}")
    return list(starmap(complete, zip(items, answers, strict=True)))


class LocalRunner(Runner):
    """Calls a model batch by batch, and bisects a batch that raises."""

    def __init__(
        self,
        model: Model,
        complete: Callable[[Any, Answer], Answer],
        env: WorkerEnv,
        backoff: Callable[[int], float],
    ) -> None:
        self._model = model
        self._complete = complete
        self._env = env
        self._backoff = backoff

    def run(self, items: Items, guard: CrashGuard) -> Iterator[RowOutcome]:
        out_of_memory = 0
        for batch in items.batches(self._model.batch_size):
            for rows, result in bisect(partial(self._answer, items, guard, batch), batch, RowError):
                if not isinstance(result, RowError):
                    yield Answered(rows, result)
                    continue
                if result.cause == "unavailable":
                    out_of_memory += 1
                has_success = self._env.has_success or not self._env.fail_fast or items.has_success
                if out_of_memory >= _OUT_OF_MEMORY_ROWS_TO_STOP and not has_success:
                    raise FatalError(f"The model has run out of memory on every row. {result}")
                yield Failed(rows[0], result)

    def _answer(
        self, items: Items, guard: CrashGuard, batch: Sequence[int], rows: Sequence[int]
    ) -> Answers:
        """Answer a batch or a part of it. A row that runs out of memory alone is retried."""
        is_first_try = rows is batch
        if len(rows) > 1:
            return self._call(items.take(rows, fresh=not is_first_try), rows, guard)

        def attempt() -> Answers:
            nonlocal is_first_try
            taken = items.take(rows, fresh=not is_first_try)
            is_first_try = False
            return self._call(taken, rows, guard)

        return Retry(lambda waits: self._backoff(waits + 1), _ATTEMPTS_OUT_OF_MEMORY).run(attempt)

    def _call(self, items: Any, rows: Sequence[int], guard: CrashGuard) -> Answers:
        """Call the model once. Whatever it raises becomes a RowError."""
        cause: Cause
        with guard.watch(rows):
            try:
                return call_model(self._model, self._complete, items)
            except (FatalError, KeyboardInterrupt):
                raise
            except RowError as error:
                cause, message = error.cause, error.message
            # Not only Exception: a model can exit, be cancelled, or panic in Rust.
            except BaseException as error:
                if gpu_is_broken():
                    guard.abandon(self._env.scrub(describe(error)))
                if len(rows) == 1:
                    self._env.log_traceback()
                cause = "unavailable" if is_out_of_memory(error) else "model_error"
                message = describe(error)
        # Raised out here, so that no traceback keeps the failed call's memory.
        raise RowError(cause, message)
