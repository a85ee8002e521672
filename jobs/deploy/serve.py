"""The `serve` command: it loads a job's model and runs the server, without Ray."""

import asyncio
import os
import socket
import sys
from functools import partial
from typing import Any

from shardwork.connectors import secrets, uris
from shardwork.connectors.errors import FatalError, SetupError, describe, needs_extra
from shardwork.connectors.stores.client import Stores
from shardwork.inference.backends.local import LocalBackend
from shardwork.inference.serving.requests import RequestParser
from shardwork.inference.serving.service import Service
from shardwork.inference.serving.steps import ServedSteps
from shardwork.jobs.config.job import Job, build_backend, build_steps, task_of, with_absolute_paths
from shardwork.jobs.config.stores import stores_for
from shardwork.jobs.deploy.device import choose_device
from shardwork.jobs.errors import EXPECTED
from shardwork.jobs.output.schema import answer_schema, output_schema, step_columns, without

# SageMaker kills the process 30 s after it asks it to end.
_GRACE_SECONDS = 25


def local_backend(job: Job) -> LocalBackend[Any]:
    """Build the job's backend. Raises SetupError if its model is remote."""
    job = with_absolute_paths(job)
    backend = build_backend(job, stores_for(job, Stores()))
    if not isinstance(backend, LocalBackend):
        raise SetupError(f"Only a torch or python backend can be served, not {job.backend.type}.")
    return backend


def load_service(job: Job) -> Service:
    """Check the job's backend, and load its model."""
    backend = local_backend(job)
    scrub = partial(secrets.scrub, secrets=list(secrets.find(job.model_dump())))
    checked = backend.check(None)
    steps = build_steps(with_absolute_paths(job), backend.context.stores)
    schema = output_schema(job, {}, [*checked.columns, *steps.check()])
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    threads = max(int(job.resources.cpus_per_worker or cores or 1), 1)
    device = choose_device(job.resources.gpus_per_worker, expects_gpu=backend.profile.expects_gpu)
    print(f"Device: {device.description}.", file=sys.stderr, flush=True)
    try:
        model = backend.load(checked.pin, threads, device.is_gpu)
        chain = steps.load(threads, device.is_gpu)
    except EXPECTED:
        raise
    except (Exception, SystemExit) as error:
        raise FatalError(scrub(f"The model cannot be loaded. {describe(error)}")) from error
    task, answer = task_of(job), answer_schema(job, schema)
    plain = backend.context.plain_preprocessor
    return Service(
        RequestParser(task, job.input.media, job.input.audio_track, job.input.text),
        backend.preprocessor(checked.pin),
        model,
        ServedSteps(
            chain,
            step_columns(schema),
            list(job.input.keep),
            without(answer, job.drop).names,
            plain if steps.take_items else None,
        ),
        scrub,
    )


def serve(job: Job, host: str, port: int) -> None:
    """Serve the job's model until SIGINT or SIGTERM."""
    with needs_extra("serve", "`serve`"):
        import uvicorn

        from shardwork.inference.serving.app import Server

    local_backend(job).require_packages()
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=1024)
    except OSError as error:
        raise SetupError(f"Cannot listen on {host}, port {port}: {error.strerror}.") from error
    url = uris.redact(f"http://{host}:{listener.getsockname()[1]}")
    server = Server(job.limits, os.environ)
    config = uvicorn.Config(
        server.app,
        lifespan="off",
        log_level="warning",
        access_log=False,
        # Longer than the clouds' load balancers keep an idle connection.
        timeout_keep_alive=620,
        timeout_graceful_shutdown=_GRACE_SECONDS,
    )
    web = uvicorn.Server(config)

    async def watchdog() -> None:
        """Load the model, and stop the server if it dies.

        Vertex AI does not restart a container for a failing health check.
        """
        try:
            await server.load(partial(load_service, job))
            print(f"Ready. Post to {url}/invocations", file=sys.stderr, flush=True)
            while not (server.fatal_error or web.should_exit):
                await asyncio.sleep(0.2)
            if reason := server.fatal_error:
                web.config.timeout_graceful_shutdown = 0
                raise FatalError(reason)
            print(
                "Stopping, once the requests in flight are answered.", file=sys.stderr, flush=True
            )
        except Exception:
            web.should_exit = True
            raise

    async def run() -> None:
        watchdog_task = asyncio.create_task(watchdog())
        await web.serve([listener])
        if watchdog_task.done():
            watchdog_task.result()

    print(f"Listening on {url}, and loading the model.", file=sys.stderr, flush=True)
    asyncio.run(run())
