"""The responses that a batch's cloud jobs have brought so far, and the rows that they make."""

import json
import sqlite3
from collections.abc import Iterable
from typing import NamedTuple

from shardwork.connectors.cloud_batch.service import CloudResult
from shardwork.connectors.endpoints.calls import excerpt
from shardwork.connectors.errors import RowError
from shardwork.inference.endpoints.requests import RequestEncoder, StagedRow
from shardwork.inference.endpoints.responses import UNREADABLE, error_in
from shardwork.inference.rows import Answer


class Collected(NamedTuple):
    """What one cloud job has added."""

    gained: int
    repeated: bool
    """Some request was answered that had been before."""
    remark: str
    """An error that names no row."""


class BatchResults:
    """Responses by key. They come in any order and may be large, so they wait in SQLite."""

    def __init__(self, encoder: RequestEncoder, keys: Iterable[str]) -> None:
        self.missing: dict[str, RowError | None] = dict.fromkeys(keys)
        """The unanswered requests, each with the service's latest error for it."""
        self.known_good: str | None = None
        """The key of a request that has been answered."""
        self._encoder = encoder
        self._failed: dict[str, RowError] = {}
        self._database = sqlite3.connect("")
        self._database.execute("create table answers (key primary key, answer)")

    def close(self) -> None:
        self._database.close()

    def add(self, results: Iterable[CloudResult]) -> Collected:
        missing_before = len(self.missing)
        repeated = False
        remark = ""
        for key, answer, error in results:
            if key is None:
                remark = remark or str(error or "")
            elif key not in self.missing:
                repeated = repeated or error is None
            elif error is not None:
                self.missing[key] = error
            else:
                del self.missing[key]
                row = (key, json.dumps(answer))
                self._database.execute("insert into answers values (?, ?)", row)
                self.known_good = self.known_good or key
        return Collected(missing_before - len(self.missing), repeated, remark)

    def fail(self, key: str, reason: str) -> None:
        """Give up on a request."""
        if key in self.missing:
            message = f"The service gave no answer for this row when it was sent alone. {reason}"
            self._failed[key] = self.missing.pop(key) or RowError("rejected", message.strip())

    def outcome(self, row: StagedRow) -> Answer | RowError | None:
        """A row's answer or error, or None while it waits for a response."""
        for key in row.keys:
            if key in self._failed:
                return self._failed[key]
        if any(key in self.missing for key in row.keys):
            return None
        answers = []
        for key, chunk in zip(row.keys, row.chunks, strict=True):
            query = self._database.execute("select answer from answers where key = ?", [key])
            (text,) = query.fetchone()
            response = json.loads(text)
            if error := error_in(response):
                return error
            try:
                answers.append(self._encoder.read(response, row.request, chunk))
            except UNREADABLE as problem:
                return RowError("bad_response", f"{excerpt(str(problem), ())} {excerpt(text, ())}")
        return self._encoder.join(row.request, row.chunks, answers)
