"""The responses that a batch's cloud jobs have brought so far, and the rows that they make."""

import json
import pickle
import sqlite3
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from shardwork.connectors.cloud_batch.service import CloudResult, UnreadOutput
from shardwork.connectors.errors import RowError, StoreError
from shardwork.inference.endpoints.requests import Chunk, RequestEncoder, RowRequest, StagedRow
from shardwork.inference.endpoints.responses import UNQUOTED, UNREADABLE, error_in
from shardwork.inference.rows import Answer


@dataclass
class Collected:
    """What one cloud job has added."""

    gained: int = 0
    control_passed: bool = False
    """A request that is known to be good got a good answer."""
    errors: dict[str, RowError] = field(default_factory=dict)
    responded: set[str] = field(default_factory=set)
    """The keys whose error is in a response of their own, so that no other request caused it."""
    remark: str = ""
    """An error that names no row."""
    unread: str = ""
    """Why the job may have written more than has been read."""


class BatchResults:
    """Answers by key. They come in any order and may be large, so they wait in SQLite."""

    def __init__(self, encoder: RequestEncoder) -> None:
        self.missing: dict[str, int] = {}
        """The unanswered requests, each with the number of working jobs in which it has failed."""
        self.known_good: str | None = None
        """The key of one of the batch's requests that has a good answer."""
        self._encoder = encoder
        self._failed: dict[str, RowError] = {}
        self._database = sqlite3.connect("")
        self._database.execute("create table requests (key primary key, request)")
        self._database.execute("create table answers (key primary key, answer)")

    def close(self) -> None:
        self._database.close()

    def expect(self, row: StagedRow) -> None:
        for key, chunk in zip(row.keys, row.chunks, strict=True):
            self.missing[key] = 0
            self._put("requests", key, (row.request, chunk))

    def expect_control(self, key: str, request: RowRequest, chunk: Chunk) -> None:
        """Expect a response that belongs to none of the batch's rows."""
        self._put("requests", key, (request.without_media(), chunk.without_body()))

    def add(self, results: Iterable[CloudResult]) -> Collected:
        collected = Collected()
        try:
            for result in results:
                self._add(result, collected)
        except (UnreadOutput, StoreError) as error:
            collected.unread = str(error)
        return collected

    def fail(self, key: str, error: RowError) -> None:
        """Give up on a request."""
        del self.missing[key]
        self._failed[key] = error

    def outcome(self, row: StagedRow) -> Answer | RowError | None:
        """A row's answer or error, or None while it waits for a response."""
        for key in row.keys:
            if key in self._failed:
                return self._failed[key]
        if any(key in self.missing for key in row.keys):
            return None
        answers = [self._get("answers", key) for key in row.keys]
        return self._encoder.join(row.request, row.chunks, answers)

    def _add(self, result: CloudResult, collected: Collected) -> None:
        key, response, error = result
        if key is None or not (request := self._get("requests", key)):
            collected.remark = collected.remark or str(error or "")
            return
        if error and error.cause == "bad_response" and not self._encoder.reader.quotes:
            error = RowError(error.cause, UNQUOTED)
        outcome = error or self._read(response, *request)
        if key not in self.missing:
            collected.control_passed |= not isinstance(outcome, RowError)
        elif isinstance(outcome, RowError):
            collected.errors[key] = outcome
            if not error:
                collected.responded.add(key)
        else:
            del self.missing[key]
            self._put("answers", key, outcome)
            self.known_good = self.known_good or key
            collected.gained += 1

    def _read(self, response: Any, request: RowRequest, chunk: Chunk) -> Answer | RowError:
        try:
            return error_in(response) or self._encoder.read(response, request, chunk)
        except UNREADABLE as problem:
            message = self._encoder.reader.complaint(problem, json.dumps(response), ())
            return RowError("bad_response", message)

    def _put(self, table: str, key: str, value: object) -> None:
        self._database.execute(f"replace into {table} values (?, ?)", (key, pickle.dumps(value)))

    def _get(self, table: str, key: str) -> Any:
        found = self._database.execute(f"select * from {table} where key = ?", [key]).fetchone()
        return found and pickle.loads(found[1])
