"""The runner that writes requests to a bucket for a batch service. Only their bodies go there."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial

from shardwork.connectors import uris
from shardwork.connectors.errors import RowError
from shardwork.connectors.media import StoredMedia
from shardwork.connectors.stores.client import Stores
from shardwork.connectors.threads import thread_map
from shardwork.inference.backends.base import (
    Answered,
    CrashGuard,
    Failed,
    Items,
    RowOutcome,
    Runner,
    RunStopping,
    Staged,
)
from shardwork.inference.endpoints.requests import Chunk, RequestEncoder, RowRequest, StagedRow
from shardwork.inference.rows import Answer


def lines_file(folder: str, name: str) -> str:
    """The URI of a staged file with one request a line."""
    return f"{folder}/in/{name}.jsonl"


@dataclass(frozen=True)
class StagingRunner(Runner):
    """Stages a shard as one JSON Lines file or, for raw media, as an object for each request."""

    encoder: RequestEncoder
    line: Callable[[str, bytes], bytes]
    """Makes a line from a request's key and body."""
    stores: Stores
    folder: str

    def run(self, items: Items, guard: CrashGuard) -> Iterator[RowOutcome]:
        stage = partial(self._stage_row, items)
        staged = thread_map(stage, items.rows()) if self._is_raw else map(stage, items.rows())
        lines: list[bytes] = []
        for outcome, row_lines in staged:
            lines += row_lines
            yield outcome
        if lines:
            self.stores.write(lines_file(self.folder, items.name), b"\n".join([*lines, b""]))

    @property
    def _is_raw(self) -> bool:
        return self.encoder.settings.encoding == "raw"

    def _stage_row(self, items: Items, row: int) -> tuple[RowOutcome, list[bytes]]:
        """The row's outcome, and its lines for the shard's file."""
        request: RowRequest = items.take([row])[0]
        staged = StagedRow(request.without_media(), [], [])
        lines = []
        try:
            for number, chunk in enumerate(self.encoder.all_chunks(request)):
                key = f"{items.name}-{row}-{number}"
                if self._is_raw:
                    key = self._stage_object(request, chunk, key)
                else:
                    lines.append(self._as_line(key, chunk.payload.body))
                staged.keys.append(key)
                staged.chunks.append(chunk.without_body())
        except RowError as error:
            return Failed(row, RowError(error.cause, error.message)), []
        return Staged(row, staged), lines

    def _as_line(self, key: str, body: bytes) -> bytes:
        if b"\n" in body:
            message = "The request holds a line break, and a batch service reads one a line."
            raise RowError("invalid_record", message)
        return self.line(key, body)

    def _stage_object(self, request: RowRequest, chunk: Chunk, name: str) -> str:
        """The URI of an object with the chunk's body, which is also the request's key."""
        if chunk.original and (uri := self._reusable_uri(request)):
            return uri
        uri = f"{self.folder}/in/{name}"
        self.stores.write(uri, chunk.payload.body)
        return uri

    def _reusable_uri(self, request: RowRequest) -> str | None:
        """The media's URI, if it is in the staging bucket under a name that a list can hold."""
        if not isinstance(request.media, StoredMedia):
            return None
        uri = request.media.uri
        bucket, key = uris.split(uri)
        if uris.scheme(uri) != uris.scheme(self.folder) or bucket != uris.split(self.folder)[0]:
            return None
        is_plain = uri.isprintable() and "//" not in key and not any(mark in uri for mark in "*?[")
        return uri if is_plain else None


class CollectedAnswers(Runner):
    """The runner for a shard whose items are what a cloud job has answered."""

    answers_any_row = False

    def run(self, items: Items, guard: CrashGuard) -> Iterator[RowOutcome]:
        rows = items.rows()
        outcomes = dict(zip(rows, items.take(rows), strict=True))
        yield from collected_outcomes(outcomes)
        if None in outcomes.values():
            raise RunStopping


def collected_outcomes(outcomes: Mapping[int, Answer | RowError | None]) -> Iterator[RowOutcome]:
    """Leaves out the rows that have no answer yet."""
    yield from (Failed(row, one) for row, one in outcomes.items() if isinstance(one, RowError))
    answers = {row: one for row, one in outcomes.items() if isinstance(one, dict)}
    yield Answered(list(answers), list(answers.values()))
