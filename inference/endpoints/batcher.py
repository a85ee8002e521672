"""The sender of rows to an endpoint: it batches them, bisects failures and shrinks large rows."""

import asyncio
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter
from typing import NamedTuple

from shardwork.connectors.bisection import halves
from shardwork.connectors.endpoints.calls import (
    CallError,
    Demand,
    ErrorKind,
    Exchange,
    Receipt,
    excerpt,
)
from shardwork.connectors.errors import Cause, FatalError, RowError, describe
from shardwork.connectors.ratelimit.coordinator import StopRequest
from shardwork.connectors.ratelimit.limiter import RateLimiter
from shardwork.connectors.ratelimit.retrying_client import RetryingClient
from shardwork.inference.endpoints.requests import Chunk, RequestEncoder, RowRequest
from shardwork.inference.endpoints.responses import UNREADABLE, error_in
from shardwork.inference.endpoints.serialize import describe_call, json_bytes
from shardwork.inference.rows import Answer, BadAnswer

Outcome = Answer | RowError | None
"""What became of a row. None leaves it pending, because the run has stopped."""

_MAX_QUEUED_CALLS = 32
_MAX_ROWS_ENCODING = 16
_MAX_SHRINK_ATTEMPTS = 6
_ERROR_KINDS: dict[Cause, ErrorKind] = {"too_large": "too_large", "model_error": "model_error"}

_log = logging.getLogger(__name__)


class _FailedRequest(NamedTuple):
    """A row's error, with the size of the request that caused it."""

    error: RowError
    body_bytes: int


class _ReadReply(NamedTuple):
    """What a reply holds for each row of its batch, and for the limiter."""

    results: Sequence[Answer | BadAnswer | CallError]
    receipt: Receipt


def exchange(
    encoder: RequestEncoder, batch: Sequence[tuple[RowRequest, Chunk]], secrets: list[str]
) -> Exchange[_ReadReply]:
    """Build the call for a batch of chunks. Its parser raises if no response can be used."""

    def bad_response(error: Exception, reply: bytes) -> CallError:
        return CallError("bad_response", encoder.reader.complaint(error, reply, secrets))

    def read(body: bytes) -> _ReadReply:
        try:
            parsed = encoder.reader.parse(body)
            responses = encoder.responses(parsed, len(batch))
        except ValueError as error:
            raise bad_response(error, body) from None
        results: list[Answer | BadAnswer | CallError] = []
        for response, (request, chunk) in zip(responses, batch, strict=True):
            if reported := error_in(response):
                kind = _ERROR_KINDS.get(reported.cause, "rejected")
                results.append(CallError(kind, excerpt(f"{reported.cause}: {reported}", secrets)))
                continue
            try:
                results.append(encoder.read(response, request, chunk))
            except UNREADABLE as error:
                reply = body if len(batch) == 1 else json_bytes(response)
                results.append(bad_response(error, reply))
        errors = [result for result in results if isinstance(result, CallError)]
        if len(errors) == len(results):
            raise errors[0]
        may_repeat = not any(isinstance(result, BadAnswer) for result in results)
        return _ReadReply(results, Receipt(encoder.tokens(parsed), may_repeat))

    call = encoder.serializer.call([chunk.payload for _, chunk in batch])
    demand = Demand()
    if demands := [request.demand for request, _ in batch if request.demand]:
        pixels = sum(math.prod(chunk.size) for request, chunk in batch if request.measured)
        demand = Demand(sum(one.size for one in demands), demands[0].max_output, pixels)
    return Exchange(call, read, len(batch), describe_call, demand, attrgetter("receipt"))


class RequestBatcher:
    """A worker's sender of requests. Create and use it on one event loop."""

    def __init__(
        self,
        encoder: RequestEncoder,
        client: RetryingClient,
        limiter: RateLimiter,
        secrets: list[str],
    ) -> None:
        self._encoder = encoder
        self._client = client
        self._limiter = limiter
        self._secrets = secrets
        # A short queue at the rate limiter bounds the memory, and lets a retry go out soon.
        self._queued_calls = asyncio.Semaphore(_MAX_QUEUED_CALLS)
        self._rows_encoding = asyncio.Semaphore(_MAX_ROWS_ENCODING)
        self._warned_of_size = False

    async def send_all(self, requests: Sequence[RowRequest], outcomes: list[Outcome]) -> None:
        """Send the rows concurrently. Each one's outcome is put in its place as it comes."""
        batches = (self._send_batch(requests, rows, outcomes) for rows in self._batches(requests))
        await asyncio.gather(*batches, return_exceptions=True)

    def _batches(self, requests: Sequence[RowRequest]) -> Iterator[list[int]]:
        """Group the rows within the limits of one request. A row of several chunks goes alone."""
        body_size = self._encoder.serializer.body_size
        max_rows = self._encoder.settings.batch_size or 1
        max_bytes = self._encoder.max_bytes
        batch: list[int] = []
        batch_bytes = 0
        for row, request in enumerate(requests):
            if not request.chunks or len(request.chunks) > 1:
                yield [row]
                continue
            row_bytes = len(request.chunks[0].payload.body)
            count = len(batch) + 1
            is_full = count > max_rows or body_size(batch_bytes + row_bytes, count) > max_bytes
            if batch and is_full:
                yield batch
                batch = []
                batch_bytes = 0
            batch.append(row)
            batch_bytes += row_bytes
        if batch:
            yield batch

    async def _send_batch(
        self,
        requests: Sequence[RowRequest],
        rows: list[int],
        outcomes: list[Outcome],
        *,
        queue: bool = True,
    ) -> None:
        """Fill in the rows' outcomes. A row fails only once it has been sent alone."""
        try:
            if len(rows) == 1:
                result = await self._send_row(requests[rows[0]], queue=queue)
                outcomes[rows[0]] = result.error if isinstance(result, _FailedRequest) else result
                return
            batch = [(requests[row], (requests[row].chunks or ())[0]) for row in rows]
            again: list[list[int]] = []
            try:
                results = await self._call(batch, await self._enqueue(queue=queue))
            except CallError:
                again.extend(halves(rows))
            else:
                for row, (request, chunk), reply in zip(rows, batch, results, strict=True):
                    if isinstance(reply, CallError):
                        again.append([row])
                    elif isinstance(reply, BadAnswer):
                        outcomes[row] = reply
                    else:
                        outcomes[row] = self._encoder.join(request, [chunk], [reply])
            retries = (self._send_batch(requests, some, outcomes, queue=False) for some in again)
            await asyncio.gather(*retries, return_exceptions=True)
        except RowError as error:
            outcomes[rows[0]] = error
        except FatalError as error:
            self._limiter.halt(StopRequest(str(error)))
        except Exception as error:
            message = excerpt(describe(error), self._secrets)
            self._limiter.halt(StopRequest(f"The endpoint cannot be called. {message}"))

    async def _send_row(self, request: RowRequest, *, queue: bool) -> Answer | _FailedRequest:
        """Send one row alone, and again in smaller requests if it is too large.

        The endpoint's limit may be below the one in the settings.
        """
        if request.chunks and len(request.chunks) == 1:
            dequeue = await self._enqueue(queue=queue)
            result = await self._call_alone(request, request.chunks[0], dequeue)
            result = self._join(request, request.chunks, [result])
        else:
            chunks = request.chunks or self._encoder.chunks(request, self._encoder.max_bytes)
            result = await self._send_chunks(request, iter(chunks))
        # Only audio and photos, which are measured, can be made smaller.
        if not request.measured:
            return result
        for _ in range(_MAX_SHRINK_ATTEMPTS):
            if not isinstance(result, _FailedRequest) or result.error.cause != "too_large":
                break
            self._warn_of_size(result.body_bytes)
            try:
                smaller = self._encoder.chunks(request, result.body_bytes // 2)
                result = await self._send_chunks(request, smaller)
            except RowError as error:
                if error.cause != "too_large":
                    raise
                break
        return result

    def _warn_of_size(self, body_bytes: int) -> None:
        if not self._warned_of_size:
            self._warned_of_size = True
            _log.warning(
                "The endpoint found a request too large, so its row is sent smaller. To avoid "
                "such calls, set backend.request.max_bytes to its limit (below %d).",
                body_bytes,
            )

    async def _send_chunks(
        self, request: RowRequest, chunks: Iterator[Chunk]
    ) -> Answer | _FailedRequest:
        """Send a row's chunks. Each is encoded once the queue has space, until one fails."""
        has_failed = False

        async def send(chunk: Chunk, dequeue: Callable[[], None]) -> Answer | _FailedRequest:
            nonlocal has_failed
            result = await self._call_alone(request, chunk, dequeue)
            if isinstance(result, _FailedRequest):
                has_failed = True
            return result

        sent = []
        tasks = []
        try:
            async with self._rows_encoding:
                while not has_failed:
                    chunk = None
                    dequeue = await self._enqueue()
                    try:
                        chunk = await self._encode_next(chunks)
                    finally:
                        if not chunk:
                            dequeue()
                    if not chunk:
                        break
                    tasks.append(asyncio.create_task(send(chunk, dequeue)))
                    sent.append(chunk.without_body())
        finally:
            await asyncio.gather(*tasks, return_exceptions=True)
        return self._join(request, sent, [task.result() for task in tasks])

    async def _encode_next(self, chunks: Iterator[Chunk]) -> Chunk | None:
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

    async def _enqueue(self, *, queue: bool = True) -> Callable[[], None]:
        """Wait for space in the queue, and return an idempotent function that frees it.

        Without `queue`, the call skips the queue.
        """
        if queue:
            await self._queued_calls.acquire()
        is_queued = queue

        def dequeue() -> None:
            nonlocal is_queued
            if is_queued:
                is_queued = False
                self._queued_calls.release()

        return dequeue

    async def _call(
        self, batch: Sequence[tuple[RowRequest, Chunk]], dequeue: Callable[[], None]
    ) -> Sequence[Answer | BadAnswer | CallError]:
        """Make one call, with its retries. Raises CallError for a batch that must be bisected."""
        try:
            reply = await self._client.send(exchange(self._encoder, batch, self._secrets), dequeue)
            return reply.results
        finally:
            dequeue()

    async def _call_alone(
        self, request: RowRequest, chunk: Chunk, dequeue: Callable[[], None]
    ) -> Answer | _FailedRequest:
        """Send one chunk, until it is answered or its row is to blame."""
        try:
            (answer,) = await self._call([(request, chunk)], dequeue)
        except CallError as error:
            call = self._encoder.serializer.call([chunk.payload])
            message = f"{error} The request was {describe_call(call)}."
            return _FailedRequest(RowError(error.cause, message), len(call.body))
        assert not isinstance(answer, CallError)
        return _FailedRequest(answer, 0) if isinstance(answer, BadAnswer) else answer

    def _join(
        self,
        request: RowRequest,
        chunks: Sequence[Chunk],
        results: Sequence[Answer | _FailedRequest],
    ) -> Answer | _FailedRequest:
        """Return the row's answer, or the failure of its first failed chunk."""
        answers = []
        for result in results:
            if isinstance(result, _FailedRequest):
                return result
            answers.append(result)
        return self._encoder.join(request, chunks, answers)
