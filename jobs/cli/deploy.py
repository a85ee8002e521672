"""The commands that take a job elsewhere."""

import importlib
import json
import os
import signal
import sys
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Literal

import typer

from shardwork.connectors.errors import SetupError
from shardwork.jobs.cli.options import (
    AllowChange,
    JobArgument,
    Json,
    Limit,
    Overwrite,
    Set,
)
from shardwork.jobs.cli.output import interrupt, plain_errors, show
from shardwork.jobs.config.job import Job
from shardwork.jobs.config.load import read_job
from shardwork.jobs.errors import JobError, Stopped
from shardwork.jobs.summary import Summary


def serve(
    job: JobArgument,
    host: Annotated[
        str, typer.Option(help="The address to listen on. 0.0.0.0 allows remote clients.")
    ] = "127.0.0.1",
    port: Annotated[
        int, typer.Option(min=0, max=65535, envvar=["AIP_HTTP_PORT", "SAGEMAKER_BIND_TO_PORT"])
    ] = 8080,
    overrides: Set = None,
) -> None:
    """Serve the job's local model, as SageMaker and Vertex AI expect of a container."""
    signal.signal(signal.SIGTERM, interrupt)
    with plain_errors(as_json=False):
        served = read_job(job, overrides or (), for_serving=True)
        from shardwork.jobs.deploy import serve

        with suppress(KeyboardInterrupt):
            serve.serve(served, host, port)
    # Python would wait for a model that is still loading, or hung.
    os._exit(0)


def submit(
    job: JobArgument,
    address: Annotated[
        str, typer.Option(metavar="URL", envvar="RAY_API_SERVER_ADDRESS", help="Ray's dashboard.")
    ],
    detach: Annotated[bool, typer.Option("--detach", help="Return once it is submitted.")] = False,
    include: Annotated[
        list[str] | None, typer.Option(metavar="PATH", help="Also send this file or folder.")
    ] = None,
    env: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Pass this variable on to the job.")
    ] = None,
    limit: Limit = None,
    overwrite: Overwrite = False,
    allow_change: AllowChange = False,
    overrides: Set = None,
    as_json: Json = False,
) -> None:
    """Run a job on a Ray cluster, with Shardwork and your code sent along."""
    from shardwork.jobs.deploy.job_export import export_job
    from shardwork.jobs.deploy.submit import SubmittedJob

    signal.signal(signal.SIGTERM, interrupt)
    switches = {"--json": not detach, "--overwrite": overwrite, "--allow-change": allow_change}
    flags = [flag for flag, is_set in switches.items() if is_set]
    if limit:
        flags.insert(0, f"--limit={limit}")
    with plain_errors(as_json):
        sent = export_job(job, overrides or (), with_secrets=True)
        submission = SubmittedJob(address)
        submission.send(sent, flags, include or (), env or ())
        print(f"Submitted {submission.id}.", file=sys.stderr)
        if detach:
            about = {"id": submission.id, "address": submission.address}
            print(json.dumps(about) if as_json else submission.how_to_follow)
            return
        try:
            status, summary = submission.follow()
        except KeyboardInterrupt:
            raise Stopped(f"Interrupted. The job runs on.\n{submission.how_to_follow}") from None
    if summary and (as_json or status != JobError.exit_status):
        show(Summary(**summary), as_json)
    raise typer.Exit(status)


def render(
    target: Annotated[
        Literal["kuberay", "anyscale", "container", "vertex-pipeline"],
        typer.Argument(metavar="TARGET"),
    ],
    job: JobArgument,
    destination: Annotated[str, typer.Argument(metavar="DEST", help="A local folder or file.")],
    overrides: Set = None,
    name: Annotated[
        str | None, typer.Option(help="The job's name. [default: from the output]")
    ] = None,
    image: Annotated[
        str | None, typer.Option(help="The container image, with Shardwork and your code.")
    ] = None,
    service_account: Annotated[
        str | None, typer.Option(help="The service account that the nodes run as.")
    ] = None,
    namespace: Annotated[
        str | None, typer.Option(help="The Kubernetes namespace, or the Anyscale project.")
    ] = None,
    gpu: Annotated[
        str | None,
        typer.Option("--gpu", "--gpu-type", help="A GPU, such as L4, or a machine type."),
    ] = None,
    cloud: Annotated[
        Literal["aws", "gcp"] | None,
        typer.Option(help="The cloud to run in. [default: by the job's buckets]"),
    ] = None,
    max_nodes: Annotated[
        int | None, typer.Option(min=1, help="Maximum nodes in each worker group.")
    ] = None,
    on_demand: Annotated[bool, typer.Option("--on-demand", help="No spot workers.")] = False,
    patch: Annotated[str | None, typer.Option(metavar="FILE", help="YAML to merge in.")] = None,
    ray_version: Annotated[
        str | None,
        typer.Option(help="The image's Ray. [default: from its tag, or the one installed here]"),
    ] = None,
) -> None:
    """Write a `kuberay` or `anyscale` job, a `container` build folder, or a `vertex-pipeline`."""
    from shardwork.jobs.deploy.job_export import export_job
    from shardwork.jobs.deploy.render.cluster_spec import ClusterSpec, RenderOptions

    options = RenderOptions(
        name=name,
        image=image,
        service_account=service_account,
        namespace=namespace,
        gpu=gpu,
        cloud=cloud,
        max_nodes=max_nodes,
        on_demand=on_demand,
        patch=patch,
        ray_version=ray_version,
    )
    with plain_errors(as_json=False):
        path = _local_destination(destination, sources=(job, patch or job))
        subject: ClusterSpec | Job
        if target in ("kuberay", "anyscale"):
            subject = ClusterSpec(export_job(job, overrides or (), with_secrets=False), options)
        elif options != RenderOptions():
            raise SetupError(f"render {target} takes only --set.")
        else:
            served = target == "container"
            subject = read_job(job, overrides or (), for_serving=served, portable=served)
        module = importlib.import_module(f"shardwork.jobs.deploy.render.{target.replace('-', '_')}")
        try:
            print(module.render(subject, path))
        except OSError as error:
            raise SetupError(f"{destination} cannot be written. {error}") from error


def _local_destination(destination: str, sources: tuple[str, ...]) -> Path:
    """The path that `render` writes to, which must not be one of the files that it reads."""
    if "://" in destination:
        raise SetupError("DEST must be a local path.")
    path = Path(destination).expanduser()
    if path.exists() and any(Path(source).resolve() == path.resolve() for source in sources):
        raise SetupError(f"{destination} is the job or the patch file. Choose another DEST.")
    return path
