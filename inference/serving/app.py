"""The ASGI application: SageMaker's routes, Vertex AI's routes, and the limits on requests."""

import asyncio
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor

from starlette.applications import Starlette
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from shardwork.inference.serving.batcher import DynamicBatcher
from shardwork.inference.serving.requests import Refusal, refusal_reply, reply
from shardwork.inference.serving.service import Service
from shardwork.inference.settings import ServingLimits

_UPLOAD_SECONDS = 60
_MEBIBYTE = 1 << 20
_SAGEMAKER_ROUTE = "/invocations"
_MAX_QUEUED_FULL_BODIES = 4


class Server:
    """The web application in front of one model.

    Its routes answer 503 until `load` has ended, since Vertex AI wants the port open at once.
    """

    def __init__(self, limits: ServingLimits, environment: Mapping[str, str]) -> None:
        self._limits = limits
        self._in_batch_job = environment.get("SAGEMAKER_BATCH", "").lower() == "true"
        self._loaded: tuple[Service, DynamicBatcher] | None = None
        self._queued_requests = 0
        self._queued_bytes = 0
        health = {"/ping", "/health", _route(environment.get("AIP_HEALTH_ROUTE") or "/ping")}
        predict = {
            _SAGEMAKER_ROUTE,
            "/predict",
            _route(environment.get("AIP_PREDICT_ROUTE") or "/predict"),
        }
        routes = [
            *(Route(path, self._health) for path in health),
            *(Route(path, self._predict, methods=["POST"]) for path in predict),
            Route("/execution-parameters", self._execution_parameters),
        ]
        self.app = Starlette(routes=routes, exception_handlers={Refusal: _handle_refusal})

    async def load(self, load: Callable[[], Service]) -> None:
        """Load the model, on the thread that will run it."""
        # torch keeps its number of threads for each thread that calls it.
        model_thread = ThreadPoolExecutor(1, "model")
        service = await asyncio.get_running_loop().run_in_executor(model_thread, load)
        self._loaded = service, DynamicBatcher(service, model_thread, self._limits.row_timeout)

    @property
    def fatal_error(self) -> str | None:
        """The reason why this process can no longer answer, if there is one."""
        return self._loaded[1].fatal_error if self._loaded else None

    def _require_loaded(self) -> tuple[Service, DynamicBatcher]:
        if not self._loaded:
            raise Refusal(503, "The model is loading.")
        return self._loaded

    async def _health(self, request: Request) -> Response:
        self._require_loaded()
        return JSONResponse({})

    async def _execution_parameters(self, request: Request) -> Response:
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
        service, batcher = self._require_loaded()
        content_type = service.dialect.check_content_type(request.headers.get("content-type", ""))
        size = int(request.headers.get("content-length", self._limits.max_body_bytes))
        self._check_size(size)
        # Before the body is read, so that a flood takes no memory.
        if self._queued_requests >= self._limits.max_queued_requests:
            raise Refusal(429, "The queue is full (limits.max_queued_requests).")
        if self._queued_bytes + size > _MAX_QUEUED_FULL_BODIES * self._limits.max_body_bytes:
            raise Refusal(429, "The queue is full (four times limits.max_body_bytes).")
        self._queued_requests += 1
        self._queued_bytes += size
        try:
            from_vertex = request.url.path != _SAGEMAKER_ROUTE
            parsed = service.dialect.parse(
                await self._read_body(request), content_type, from_vertex=from_vertex
            )
            results = await batcher.answer(parsed, request.is_disconnected)
            if results is None:
                raise Refusal(408, "The client has disconnected.")
            status, body, media_type = reply(parsed, results, self._in_batch_job)
        except asyncio.CancelledError:
            raise Refusal(503, "The server is stopping.") from None
        finally:
            self._queued_requests -= 1
            self._queued_bytes -= size
        return Response(body, status, media_type=media_type)

    async def _read_body(self, request: Request) -> bytes:
        chunks = []
        size = 0
        try:
            async with asyncio.timeout(_UPLOAD_SECONDS):
                async for chunk in request.stream():
                    size += len(chunk)
                    self._check_size(size)
                    chunks.append(chunk)
        except (TimeoutError, ClientDisconnect):
            raise Refusal(408, f"The body did not arrive within {_UPLOAD_SECONDS} s.") from None
        return b"".join(chunks)

    def _check_size(self, size: int) -> None:
        max_bytes = self._limits.max_body_bytes
        if size > max_bytes:
            raise Refusal(413, f"The body is over limits.max_body_bytes ({max_bytes:,}).")


async def _handle_refusal(request: Request, error: Exception) -> Response:
    assert isinstance(error, Refusal)
    status, body, media_type = refusal_reply(error)
    return Response(body, status, media_type=media_type)


def _route(path: str) -> str:
    return "/" + path.lstrip("/")
