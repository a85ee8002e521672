"""What the rounds have brought so far, by key, and the rows that it makes."""

import json
import sqlite3
from collections.abc import Iterable
from typing import Any, NamedTuple

from shardwork.connectors.cloud_batch.service import Found
from shardwork.connectors.endpoints.calls import excerpt
from shardwork.connectors.errors import RowError
from shardwork.inference.endpoints.requests import RequestEncoder
from shardwork.inference.endpoints.responses import UNREADABLE, error_in
from shardwork.inference.tasks.base import Answer
from shardwork.jobs.cloud_batch.pending_rows import StagedRow


class Added(NamedTuple):
    gained: int
    repeated: bool
    """Some request was answered that had been before."""
    remark: str
    """An error that names no row."""


class BatchResults:
    """Answers come in any order and may not fit in memory, so they wait in a temporary database."""

    def __init__(self, task: RequestEncoder, keys: Iterable[str]) -> None:
        self._task = task
        self._database = sqlite3.connect("")
        self._database.execute("create table answers (key primary key, answer)")
        self.missing: dict[str, RowError | None] = dict.fromkeys(keys)
        """With what the service last said of each."""
        self.witness: str | None = None
        """A request that has been answered."""
        self._failed: dict[str, RowError] = {}

    def close(self) -> None:
        self._database.close()

    def add(self, results: Iterable[Found]) -> Added:
        before, repeated, remark = len(self.missing), False, ""
        for key, answer, error in results:
            if key is None:
                remark = remark or str(error or "")
            elif key not in self.missing:
                repeated |= error is None
            elif error is not None:
                self.missing[key] = error
            else:
                del self.missing[key]
                self._database.execute(
                    "insert into answers values (?, ?)", (key, json.dumps(answer))
                )
                self.witness = self.witness or key
        return Added(before - len(self.missing), repeated, remark)

    def fail(self, key: str, reason: str) -> None:
        if key in self.missing:
            message = f"The service gave no answer for this row when it was sent alone. {reason}"
            self._failed[key] = self.missing.pop(key) or RowError("rejected", message.strip())

    def outcome(self, asked: StagedRow) -> Answer | RowError | None:
        """None while it waits for an answer."""
        if failed := next(filter(None, map(self._failed.get, asked.keys)), None):
            return failed
        if any(key in self.missing for key in asked.keys):
            return None
        read = []
        for key, chunk in zip(asked.keys, asked.chunks, strict=True):
            (text,) = self._database.execute(
                "select answer from answers where key = ?", [key]
            ).fetchone()
            answer: Any = json.loads(text)
            if error := error_in(answer):
                return error
            try:
                read.append(self._task.read(answer, asked.upload, chunk))
            except UNREADABLE as problem:
                return RowError("bad_response", f"{excerpt(str(problem), ())} {excerpt(text, ())}")
        return self._task.join(asked.upload, asked.chunks, read)
