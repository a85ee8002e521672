"""The ASGI application: SageMaker's routes, Vertex AI's routes, and the limits on requests."""

import asyncio
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor

from starlette.applications import Starlette
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from shardwork.inference.serving.batcher import Batcher
from shardwork.inference.serving.requests import Refusal, refusal, reply
from shardwork.inference.serving.service import Service
from shardwork.inference.settings import ServingLimits

_UPLOAD_SECONDS = 60
_MEBIBYTE = 1 << 20
_SAGEMAKER = "/invocations"
_FULL_BODIES_AT_ONCE = 4


class Server:
    """Its routes answer 503 until `load` has ended, since Vertex wants the port open at once."""

    def __init__(self, limits: ServingLimits, environment: Mapping[str, str]) -> None:
        self._limits = limits
        self._in_batch_job = environment.get("SAGEMAKER_BATCH", "").lower() == "true"
        self._ready: tuple[Service, Batcher] | None = None
        self._requests = self._bytes = 0
        health = {"/ping", "/health", _route(environment.get("AIP_HEALTH_ROUTE") or "/ping")}
        predict = {
            _SAGEMAKER,
            "/predict",
            _route(environment.get("AIP_PREDICT_ROUTE") or "/predict"),
        }
        routes = [
            *(Route(path, self._health) for path in health),
            *(Route(path, self._predict, methods=["POST"]) for path in predict),
            Route("/execution-parameters", self._parameters),
        ]
        self.app = Starlette(routes=routes, exception_handlers={Refusal: _refused})

    async def load(self, load: Callable[[], Service]) -> None:
        # torch keeps its number of threads for each thread that calls it.
        model_thread = ThreadPoolExecutor(1, "model")
        service = await asyncio.get_running_loop().run_in_executor(model_thread, load)
        self._ready = service, Batcher(service, model_thread, self._limits.row_timeout)

    @property
    def fault(self) -> str | None:
        return self._ready[1].fault if self._ready else None

    def _working(self) -> tuple[Service, Batcher]:
        if not self._ready:
            raise Refusal(503, "The model is loading.")
        return self._ready

    async def _health(self, request: Request) -> Response:
        self._working()
        return JSONResponse({})

    async def _parameters(self, request: Request) -> Response:
        # SageMaker allows 100 MB in flight, and 6 a request unless its job says otherwise.
        payload = max(min(self._limits.max_body_bytes // _MEBIBYTE, 6), 1)
        return JSONResponse(
            {
                "MaxConcurrentTransforms": min(self._limits.max_queued_requests, 16),
                "BatchStrategy": "MULTI_RECORD",
                "MaxPayloadInMB": payload,
            }
        )

    async def _predict(self, request: Request) -> Response:
        service, batcher = self._working()
        content_type = service.dialect.accept(request.headers.get("content-type", ""))
        size = int(request.headers.get("content-length", self._limits.max_body_bytes))
        self._fits(size)
        # Before the body is read, so that a flood takes no memory.
        if self._requests >= self._limits.max_queued_requests:
            raise Refusal(429, "The queue is full (limits.max_queued_requests).")
        if self._bytes + size > _FULL_BODIES_AT_ONCE * self._limits.max_body_bytes:
            raise Refusal(429, "The queue is full (four times limits.max_body_bytes).")
        self._requests, self._bytes = self._requests + 1, self._bytes + size
        try:
            from_vertex = request.url.path != _SAGEMAKER
            asked = service.dialect.parse(await self._body(request), content_type, from_vertex)
            if (results := await batcher.answer(asked, request.is_disconnected)) is None:
                raise Refusal(408, "The client has gone.")
            status, body, media_type = reply(asked, results, self._in_batch_job)
        except asyncio.CancelledError:
            raise Refusal(503, "The server is stopping.") from None
        finally:
            self._requests, self._bytes = self._requests - 1, self._bytes - size
        return Response(body, status, media_type=media_type)

    async def _body(self, request: Request) -> bytes:
        chunks, size = [], 0
        try:
            async with asyncio.timeout(_UPLOAD_SECONDS):
                async for chunk in request.stream():
                    self._fits(size := size + len(chunk))
                    chunks.append(chunk)
        except (TimeoutError, ClientDisconnect):
            raise Refusal(408, f"The body did not arrive within {_UPLOAD_SECONDS} s.") from None
        return b"".join(chunks)

    def _fits(self, size: int) -> None:
        if size > (most := self._limits.max_body_bytes):
            raise Refusal(413, f"The body is over limits.max_body_bytes ({most:,}).")


async def _refused(request: Request, error: Exception) -> Response:
    assert isinstance(error, Refusal)
    status, body, media_type = refusal(error)
    return Response(body, status, media_type=media_type)


def _route(path: str) -> str:
    return "/" + path.lstrip("/")
