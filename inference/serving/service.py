"""A loaded model that answers rows as a batch job would, whichever server is in front of it."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import pyarrow as pa

from shardwork.connectors.bisection import bisect
from shardwork.connectors.errors import Cause, RowError, describe
from shardwork.inference.backends.local import call_model
from shardwork.inference.endpoints.serialize import json_bytes
from shardwork.inference.models.devices import is_out_of_memory
from shardwork.inference.rows import Answer, Model, Preprocessor, RowInput, is_truncated
from shardwork.inference.serving.requests import ParsedRequest, RequestParser
from shardwork.inference.serving.steps import ServedSteps
from shardwork.inference.steps.chain import StepRow

ServedResult = bytes | RowError
"""A row's error, or its answer as JSON, which is far smaller than its Python objects."""

# Past this, rows that are decoded together keep their files, and the model decodes them again.
_MAX_DECODED_BYTES = 32 << 20

_log = logging.getLogger(__name__)


class PreprocessedRow(NamedTuple):
    """A row that is ready for the model."""

    item: Any
    input: RowInput
    step_item: Any = None


@dataclass(frozen=True)
class Service:
    """A loaded model, with all that turns a request's rows into its answers."""

    dialect: RequestParser
    """Released SageMaker handlers use it by this name."""
    preprocessor: Preprocessor
    model: Model
    steps: ServedSteps
    scrub: Callable[[str], str]

    def answer(self, parsed: ParsedRequest) -> list[ServedResult]:
        """Answer all of a request's rows, for a server that has one request at a time."""
        results: list[ServedResult] = []
        for start in range(0, len(parsed.items), self.model.batch_size):
            rows = self.preprocess(parsed, start)
            answers = iter(self.run([row for row in rows if isinstance(row, PreprocessedRow)]))
            results += [next(answers) if isinstance(row, PreprocessedRow) else row for row in rows]
        return results

    def preprocess(self, parsed: ParsedRequest, start: int) -> list[PreprocessedRow | RowError]:
        """Validate and decode one batch of the request's rows."""
        rows: list[PreprocessedRow | RowError] = []
        byte_budget = _MAX_DECODED_BYTES
        for raw in parsed.items[start : start + self.model.batch_size]:
            try:
                row, media = self.dialect.parse_row(raw, parsed.parameters)
                item, _ = self.preprocessor.encode(row, media, byte_budget)
                byte_budget = max(byte_budget - item.nbytes, 0)
                step_item = self.steps.item(row, media, byte_budget)
                byte_budget = max(byte_budget - (step_item.nbytes if step_item else 0), 0)
                rows.append(PreprocessedRow(item, row, step_item))
            except Exception as error:
                rows.append(self._row_error(error, "corrupt"))
        return rows

    def run(self, rows: Sequence[PreprocessedRow]) -> list[ServedResult]:
        """Answer one batch, and bisect it if the model raises."""
        results: list[ServedResult] = []
        if not rows:
            return results
        for batch, answers in bisect(self._call, list(rows), RowError):
            if isinstance(answers, RowError):
                results.append(answers)
            else:
                results += self._finish(batch, answers)
        return results

    def _call(self, rows: list[PreprocessedRow]) -> list[Answer]:
        try:
            items = [row.item for row in rows]
            answers = call_model(self.model, self.dialect.task.complete, items)
            return list(answers.to_pylist() if isinstance(answers, pa.RecordBatch) else answers)
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            if len(rows) == 1 and not isinstance(error, RowError):
                _log.warning("The model failed on a row. %s", self.scrub(describe(error)))
            raise self._row_error(error, "model_error") from None

    def _finish(
        self, rows: Sequence[PreprocessedRow], answers: Sequence[Answer]
    ) -> list[ServedResult]:
        """Apply the steps, and bisect the batch if one raises."""
        results: dict[int, ServedResult] = {}
        step_rows: dict[int, StepRow] = {}
        for place, (row, answer) in enumerate(zip(rows, answers, strict=True)):
            try:
                step_rows[place] = self.steps.before(row.input, row.step_item, answer)
            except Exception as error:
                results[place] = self._row_error(error, "model_error")

        def call(places: list[int]) -> list[Answer]:
            return self.steps.chain([step_rows[place] for place in places])

        for places, changed in bisect(call, list(step_rows), Exception):
            if isinstance(changed, Exception):
                results[places[0]] = self._row_error(changed, "model_error")
            else:
                for place, one in zip(places, changed, strict=True):
                    results[place] = self._serialize(one, rows[place])
        return [results[place] for place in range(len(rows))]

    def _serialize(self, answer: Answer, row: PreprocessedRow) -> ServedResult:
        """Return the answer as JSON, with the columns and types that a batch job would write."""
        try:
            served = self.dialect.task.served_answer(row.input, self.steps.after(answer))
            return json_bytes(served | {"truncated": True} if is_truncated(row.item) else served)
        except Exception as error:
            return self._row_error(error, "model_error")

    def _row_error(self, error: BaseException, cause: Cause) -> RowError:
        if isinstance(error, RowError):
            return RowError(error.cause, self.scrub(error.message))
        cause = "unavailable" if is_out_of_memory(error) else cause
        return RowError(cause, self.scrub(describe(error)))
