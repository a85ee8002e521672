"""Asks an endpoint about rows: in batches that are split, and in portions that are made smaller."""

import asyncio
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from shardwork.connectors.bisection import halves
from shardwork.connectors.endpoints.calls import CallError, ErrorKind, excerpt
from shardwork.connectors.errors import Cause, FatalError, RowError, describe
from shardwork.connectors.ratelimit.coordinator import StopRequest
from shardwork.connectors.ratelimit.limiter import RateLimiter
from shardwork.connectors.ratelimit.retrying_client import Exchange, RetryingClient
from shardwork.inference.endpoints.requests import Chunk, RequestEncoder, RowRequest
from shardwork.inference.endpoints.responses import UNREADABLE, error_in
from shardwork.inference.endpoints.serialize import form_of, json_bytes
from shardwork.inference.rows import Answer

Outcome = Answer | RowError | None
"""None for a row that the run stopped before."""

_CALLS_AHEAD = 32
_ROWS_BEING_READ = 16
_SMALLER_TRIES = 6
_KINDS: dict[Cause, ErrorKind] = {"too_large": "too_large", "model_error": "model_error"}

_log = logging.getLogger(__name__)


class _Unreadable(CallError):
    """A reply with an answer for each row, of which none can be used."""

    is_per_row = True

    def __init__(self, faults: Sequence[CallError]) -> None:
        super().__init__("bad_response", str(faults[0]))
        self.faults = faults


class _Failure(NamedTuple):
    error: RowError
    size: int


def exchange(
    task: RequestEncoder, pairs: Sequence[tuple[RowRequest, Chunk]], secrets: list[str]
) -> Exchange[Sequence[Answer | CallError]]:
    def bad(error: Exception, reply: bytes) -> CallError:
        return CallError(
            "bad_response", f"{excerpt(str(error), secrets)} {excerpt(reply, secrets)}"
        )

    def read(body: bytes) -> Sequence[Answer | CallError]:
        try:
            answers = task.reader.answers(body, len(pairs))
        except ValueError as error:
            raise bad(error, body) from None
        found: list[Answer | CallError] = []
        for answer, pair in zip(answers, pairs, strict=True):
            if named := error_in(answer):
                kind = _KINDS.get(named.cause, "rejected")
                found.append(CallError(kind, excerpt(f"{named.cause}: {named}", secrets)))
                continue
            try:
                found.append(task.read(answer, *pair))
            except UNREADABLE as error:
                found.append(bad(error, body if len(pairs) == 1 else json_bytes(answer)))
        if len(faults := [one for one in found if isinstance(one, CallError)]) == len(found):
            raise _Unreadable(faults)
        return found

    return Exchange(task.wire.call([chunk.entry for _, chunk in pairs]), read, len(pairs))


class RequestBatcher:
    def __init__(
        self, task: RequestEncoder, caller: RetryingClient, limiter: RateLimiter, secrets: list[str]
    ) -> None:
        self._task, self._caller, self._limiter, self._secrets = task, caller, limiter, secrets
        # A short queue at the gate bounds the memory, and lets a retry go out soon.
        self._ahead = asyncio.Semaphore(_CALLS_AHEAD)
        self._reading = asyncio.Semaphore(_ROWS_BEING_READ)
        self._told_of_size = False

    async def all(self, uploads: Sequence[RowRequest]) -> list[Outcome]:
        outcomes: list[Outcome] = [None] * len(uploads)
        batches = (self._settle(uploads, rows, outcomes) for rows in self._batches(uploads))
        await asyncio.gather(*batches, return_exceptions=True)
        return outcomes

    def _batches(self, uploads: Sequence[RowRequest]) -> Iterator[list[int]]:
        wire, most, size = self._task.wire, self._task.max_bytes, 0
        batch: list[int] = []
        for row, upload in enumerate(uploads):
            if not upload.chunks or len(upload.chunks) > 1:
                yield [row]
                continue
            length, count = len(upload.chunks[0].entry.body), len(batch) + 1
            if batch and (
                count > (wire.request.batch_size or 1) or wire.size(size + length, count) > most
            ):
                yield batch
                batch, size = [], 0
            batch.append(row)
            size += length
        if batch:
            yield batch

    async def _settle(
        self,
        uploads: Sequence[RowRequest],
        rows: list[int],
        into: list[Outcome],
        queue: bool = True,
    ) -> None:
        """Split a failing batch until the row at fault stands alone."""
        try:
            if len(rows) == 1:
                self._land(into, rows[0], await self._row(uploads[rows[0]], queue))
                return
            pairs = [(uploads[row], (uploads[row].chunks or ())[0]) for row in rows]
            try:
                read = await self._ask(pairs, await self._place(queue))
            except CallError:
                parts = (self._settle(uploads, half, into, queue=False) for half in halves(rows))
                await asyncio.gather(*parts, return_exceptions=True)
                return
            for row, (upload, chunk), one in zip(rows, pairs, read, strict=True):
                self._land(into, row, self._joined(upload, [chunk], [one]))
        except RowError as error:
            into[rows[0]] = error
        except FatalError as error:
            self._limiter.halt(StopRequest(str(error)))
        except Exception as error:
            message = excerpt(describe(error), self._secrets)
            self._limiter.halt(StopRequest(f"The endpoint cannot be called. {message}"))

    def _land(self, into: list[Outcome], row: int, result: Answer | _Failure) -> None:
        if isinstance(result, _Failure):
            into[row] = result.error
            self._limiter.record_failed_row(result.error.message)
        else:
            into[row] = result

    async def _row(self, upload: RowRequest, queue: bool) -> Answer | _Failure:
        """The endpoint's limit may be below the one in the settings, so smaller is tried too."""
        if upload.chunks and len(upload.chunks) == 1:
            read = await self._ask([(upload, upload.chunks[0])], await self._place(queue))
            result = self._joined(upload, upload.chunks, read)
        else:
            chunks = upload.chunks or self._task.chunks(upload, self._task.max_bytes)
            result = await self._in_chunks(upload, iter(chunks))
        for _ in range(_SMALLER_TRIES if upload.known else 0):
            if not isinstance(result, _Failure) or result.error.cause != "too_large":
                break
            if not self._told_of_size:
                self._told_of_size = True
                _log.warning(
                    "The endpoint found a request too large, so its row is sent smaller. To spare "
                    "such calls, set backend.request.max_bytes to its limit (below %d).",
                    result.size,
                )
            try:
                smaller = self._task.chunks(upload, result.size // 2)
                result = await self._in_chunks(upload, smaller)
            except RowError as error:
                if error.cause != "too_large":
                    raise
                break
        return result

    async def _in_chunks(self, upload: RowRequest, chunks: Iterator[Chunk]) -> Answer | _Failure:
        """Each is made when there is room for it, and no more are made after one has failed."""
        failures: list[_Failure] = []

        async def ask(chunk: Chunk, leave: Callable[[], None]) -> Answer | _Failure:
            (one,) = await self._ask([(upload, chunk)], leave)
            failures.extend([one] if isinstance(one, _Failure) else [])
            return one

        made, asked = [], []
        try:
            async with self._reading:
                while not failures:
                    leave, chunk = await self._place(), None
                    try:
                        chunk = await self._next(chunks)
                    finally:
                        if not chunk:
                            leave()
                    if not chunk:
                        break
                    asked.append(asyncio.create_task(ask(chunk, leave)))
                    made.append(chunk.without_body())
        finally:
            await asyncio.gather(*asked, return_exceptions=True)
        return self._joined(upload, made, [task.result() for task in asked])

    async def _next(self, chunks: Iterator[Chunk]) -> Chunk | None:
        if self._limiter.stop:
            raise FatalError(self._limiter.stop.message)
        try:
            return await asyncio.to_thread(lambda: next(chunks, None))
        except (RowError, FatalError):
            raise
        except Exception as error:
            # It was decoded once already, so the file has changed or memory has run out.
            cause: Cause = "unavailable" if isinstance(error, MemoryError) else "corrupt"
            raise RowError(cause, describe(error)) from error

    async def _place(self, queue: bool = True) -> Callable[[], None]:
        """Waits for a place in the queue, and gives the way to leave it."""
        held = [await self._ahead.acquire()] if queue else []

        def leave() -> None:
            if held and held.pop():
                self._ahead.release()

        return leave

    async def _ask(
        self, pairs: Sequence[tuple[RowRequest, Chunk]], leave: Callable[[], None]
    ) -> list[Answer | _Failure]:
        """Raises Fault for a batch that must be split."""
        try:
            one = exchange(self._task, pairs, self._secrets)
            read = await self._caller.send(one, leave)
        except _Unreadable as unreadable:
            read = unreadable.faults
        except CallError as fault:
            if len(pairs) > 1:
                raise
            read = [fault]
        finally:
            leave()

        def failure(fault: CallError) -> _Failure:
            error = fault.as_row_error()
            message = f"{error.message} The request was {form_of(one.call)}."
            return _Failure(RowError(error.cause, message), len(one.call.body))

        return [failure(each) if isinstance(each, CallError) else each for each in read]

    def _joined(
        self, upload: RowRequest, chunks: Sequence[Chunk], read: Sequence[Answer | _Failure]
    ) -> Answer | _Failure:
        answers = [one for one in read if not isinstance(one, _Failure)]
        if len(answers) < len(read):
            return next(one for one in read if isinstance(one, _Failure))
        return self._task.join(upload, chunks, answers)
