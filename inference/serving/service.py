"""A loaded model that answers rows as a batch job would, whichever server is in front of it."""

import logging
import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import pyarrow as pa

from shardwork.connectors.errors import Cause, RowError, describe
from shardwork.inference.backends.base import Model, answered
from shardwork.inference.cleaning import RAW_TEXT, Cleaner, spaces
from shardwork.inference.columns import as_table
from shardwork.inference.endpoints.serialize import json_bytes
from shardwork.inference.models.devices import is_out_of_memory
from shardwork.inference.serving.requests import Dialect, ParsedRequest
from shardwork.inference.tasks.base import Answer, LocalPreprocessor

Result = bytes | RowError
"""An answer is JSON already, which is far smaller than its Python objects."""

# Past this, rows that are decoded together keep their files, and the model decodes them again.
_DECODED_BYTES = 32 << 20

_log = logging.getLogger(__name__)


class Ready(NamedTuple):
    item: bytes
    """Pickled, since a model may change its items before it fails."""
    threshold: float | None


@dataclass(frozen=True)
class Service:
    dialect: Dialect
    task: LocalPreprocessor
    model: Model
    columns: pa.Schema
    cleaner: Cleaner
    scrub: Callable[[str], str]

    def answer(self, asked: ParsedRequest) -> list[Result]:
        """For a server that has one request at a time."""
        results: list[Result] = []
        for start in range(0, len(asked.items), self.model.batch_size):
            rows = self.prepare(asked, start)
            answers = iter(self.run([row for row in rows if isinstance(row, Ready)]))
            results += [next(answers) if isinstance(row, Ready) else row for row in rows]
        return results

    def prepare(self, asked: ParsedRequest, start: int) -> list[Ready | RowError]:
        """Validate and decode one batch of the request's rows."""
        rows: list[Ready | RowError] = []
        room = _DECODED_BYTES
        for given in asked.items[start : start + self.model.batch_size]:
            try:
                request, media, threshold = self.dialect.row(given, asked.parameters)
                item = self.task.encode(request, media, room)[0]
                item = item if threshold is None else replace(item, threshold=threshold)
                rows.append(ready := Ready(pickle.dumps(item), threshold))
                room = max(room - len(ready.item), 0)
            except Exception as error:
                rows.append(self._failure(error, "corrupt"))
        return rows

    def run(self, rows: Sequence[Ready]) -> list[Result]:
        """Split a failing batch until the row at fault stands alone."""
        if not rows:
            return []
        try:
            answers = answered(self.model, self.task, [pickle.loads(row.item) for row in rows])
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            if half := len(rows) // 2:
                return [*self.run(rows[:half]), *self.run(rows[half:])]
            if not isinstance(error, RowError):
                _log.warning("The model failed on a row. %s", self.scrub(describe(error)))
            return [self._failure(error, "model_error")]
        return [self._finished(*pair) for pair in zip(answers, rows, strict=True)]

    def _finished(self, answer: Answer, row: Ready) -> Result:
        try:
            return json_bytes(self._columns(answer, row))
        except Exception as error:
            return self._failure(error, "model_error")

    def _columns(self, answer: Answer, row: Ready) -> Answer:
        result: Answer = as_table([self.cleaner(answer)], self.columns).to_pylist()[0]
        if row.threshold is not None and (found := result["detections"]):
            result["detections"] = [one for one in found if _passes(one["score"], row.threshold)]
        if self.dialect.task == "transcribe":
            text, cleaned = result["text"], RAW_TEXT in result
            result["transcript"] = result[RAW_TEXT] if cleaned else text
            result["processed_transcript"] = text if cleaned else text and spaces(text)
        return result

    def _failure(self, error: BaseException, cause: Cause) -> RowError:
        if isinstance(error, RowError):
            return RowError(error.cause, self.scrub(error.message))
        cause = "unavailable" if is_out_of_memory(error) else cause
        return RowError(cause, self.scrub(describe(error)))


def _passes(score: Any, threshold: float) -> bool:
    return score is None or bool(score > threshold)
