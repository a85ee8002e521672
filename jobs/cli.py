"""The `shardwork` command. Heavy imports wait until a command needs them."""

import importlib
import io
import json
import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from types import FrameType
from typing import Annotated, Any, Literal, get_args

import typer

from shardwork.connectors.errors import Cause, SetupError
from shardwork.inference.settings import DEFAULT_DETECTOR
from shardwork.jobs.errors import EXPECTED, JobError, ShardworkError, Stopped, public_error
from shardwork.jobs.jobfile import build_job, read_job
from shardwork.jobs.spec import Job
from shardwork.jobs.summary import Summary
from shardwork.jobs.terminal import capturing, printable

app = typer.Typer(
    help="Batch inference on Ray Data: one Parquet row per input row, whatever crashes.",
    epilog="Exit status: 0 done; 1 stopped, and resumable; 2 a mistake in the command or job; "
    "3 too many rows failed.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _known_causes(causes: list[str] | None) -> list[str] | None:
    if unknown := set(causes or ()) - set(get_args(Cause)):
        raise typer.BadParameter(f"{unknown.pop()} is not one of {', '.join(get_args(Cause))}")
    return causes


JobArgument = Annotated[str, typer.Argument(metavar="JOB", help="A YAML job file, or its URL.")]
InputArgument = Annotated[str, typer.Argument(metavar="INPUT", help="A folder, glob or file.")]
OutputArgument = Annotated[str, typer.Argument(metavar="OUTPUT", help="A folder or bucket prefix.")]
Set = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Override a setting with a YAML value."),
]
Limit = Annotated[
    int | None, typer.Option(min=1, help="Stop when the output holds this many rows.")
]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Delete the output and start again.")]
AllowChange = Annotated[
    bool, typer.Option("--allow-change", help="Keep the landed rows although settings differ.")
]
Mode = Annotated[
    str | None,
    typer.Option(metavar="exact|fast", help="`fast` changes some answers. [default: exact]"),
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON document.")]
Causes = Annotated[
    list[str] | None,
    typer.Option("--cause", callback=_known_causes, help="Only rows with this cause. Repeatable."),
]


@app.command()
def run(
    job: JobArgument,
    limit: Limit = None,
    overwrite: Overwrite = False,
    allow_change: AllowChange = False,
    overrides: Set = None,
    as_json: Json = False,
) -> None:
    """Run or resume a job."""
    options = {"limit": limit, "overwrite": overwrite, "allow_change": allow_change}
    _execute(lambda: read_job(job, overrides or ()), options, as_json)


@app.command()
def transcribe(
    corpus: InputArgument,
    output: OutputArgument,
    model: Annotated[
        str | None, typer.Option(help="A speech model. [default: openai/whisper-small]")
    ] = None,
    language: Annotated[str | None, typer.Option(help="An ISO 639 code. [default: detect]")] = None,
    mode: Mode = None,
    limit: Limit = None,
    overwrite: Overwrite = False,
    allow_change: AllowChange = False,
    overrides: Set = None,
    as_json: Json = False,
) -> None:
    """Transcribe recordings, with no job file."""
    backend = {"model": model, "language": language, "mode": mode}
    options = {"limit": limit, "overwrite": overwrite, "allow_change": allow_change}
    _execute(lambda: _job("transcribe", corpus, output, backend, overrides), options, as_json)


@app.command()
def detect(
    corpus: InputArgument,
    output: OutputArgument,
    model: Annotated[
        str | None, typer.Option(help=f"A detection model. [default: {DEFAULT_DETECTOR}]")
    ] = None,
    threshold: Annotated[float | None, typer.Option(help="The least score. [default: 0.5]")] = None,
    mode: Mode = None,
    limit: Limit = None,
    overwrite: Overwrite = False,
    allow_change: AllowChange = False,
    overrides: Set = None,
    as_json: Json = False,
) -> None:
    """Find the objects in images, with no job file."""
    backend = {"model": model, "threshold": threshold, "mode": mode}
    options = {"limit": limit, "overwrite": overwrite, "allow_change": allow_change}
    _execute(lambda: _job("detect", corpus, output, backend, overrides), options, as_json)


@app.command()
def retry(
    target: Annotated[str, typer.Argument(metavar="JOB_OR_OUTPUT", help="A job file or output.")],
    causes: Causes = None,
    allow_change: AllowChange = False,
    overrides: Set = None,
    as_json: Json = False,
) -> None:
    """Run failed rows again, and replace them in place."""
    from shardwork.jobs.inspection import job_to_retry

    options = {"retry": True, "causes": causes or (), "allow_change": allow_change}
    _execute(lambda: job_to_retry(target, overrides or ()), options, as_json)


@app.command()
def status(output: OutputArgument, as_json: Json = False) -> None:
    """Show how far an output has come, also while it is being written."""
    from shardwork.jobs import inspection

    with _plain_errors(as_json):
        _show(inspection.status(output), as_json)


@app.command()
def failures(
    output: OutputArgument,
    causes: Causes = None,
    limit: Annotated[int | None, typer.Option(min=1, help="List at most this many rows.")] = None,
    as_json: Json = False,
) -> None:
    """List the failed rows: id, cause and message, separated by tabs."""
    from shardwork.jobs.inspection import failed_rows

    with _plain_errors(as_json):
        rows = islice(failed_rows(output, causes or ()), limit)
        if as_json:
            found = list(rows)
            print(json.dumps({"failed": len(found), "failures": found}))
            return
        count = 0
        for row in rows:
            print(*(printable(row[name]) for name in ("id", "error", "error_message")), sep="\t")
            count += 1
        if not count:
            print("No failed rows.", file=sys.stderr)


@app.command()
def serve(
    job: JobArgument,
    host: Annotated[str, typer.Option(help="0.0.0.0 lets other machines in.")] = "127.0.0.1",
    port: Annotated[
        int, typer.Option(min=0, max=65535, envvar=["AIP_HTTP_PORT", "SAGEMAKER_BIND_TO_PORT"])
    ] = 8080,
    overrides: Set = None,
) -> None:
    """Serve the job's local model, as SageMaker and Vertex AI expect of a container."""
    signal.signal(signal.SIGTERM, _interrupt)
    with _plain_errors(as_json=False):
        served = read_job(job, overrides or (), for_serving=True)
        from shardwork.jobs import serve

        with suppress(KeyboardInterrupt):
            serve.serve(served, host, port)
    # Python would wait for a model that is still loading, or hung.
    os._exit(0)


@app.command()
def render(
    target: Annotated[Literal["container", "vertex-pipeline"], typer.Argument(metavar="TARGET")],
    job: JobArgument,
    destination: Annotated[str, typer.Argument(metavar="DEST", help="A local folder or file.")],
    overrides: Set = None,
) -> None:
    """Write a `container` build folder, or a compiled `vertex-pipeline`."""
    with _plain_errors(as_json=False):
        if "://" in destination:
            raise SetupError("DEST must be a local path.")
        served = target == "container"
        rendered = read_job(job, overrides or (), for_serving=served, portable=served)
        module = importlib.import_module(f"shardwork.jobs.rendering.{target.replace('-', '_')}")
        try:
            print(module.render(rendered, Path(destination).expanduser()))
        except OSError as error:
            raise SetupError(f"{destination} cannot be written. {error}") from error


def _job(
    task: str, corpus: str, output: str, flags: dict[str, Any], overrides: list[str] | None
) -> Job:
    backend = {key: value for key, value in flags.items() if value is not None}
    settings = {"task": task, "input": corpus, "output": output, "backend": backend}
    return build_job(settings, overrides or ())


def _execute(make_job: Callable[[], Job], options: dict[str, Any], as_json: bool) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, _interrupt)
    with _plain_errors(as_json):
        job = make_job()
        from shardwork.jobs.run import Options, execute

        with capturing() as terminal:
            summary = execute(job, Options(**options), terminal)
        _show(summary, as_json)


def _interrupt(number: int, frame: FrameType | None) -> None:
    """The first signal stops in good order. A second one ends the process, which is safe too."""
    signal.signal(number, signal.SIG_DFL)
    raise KeyboardInterrupt


@contextmanager
def _plain_errors(as_json: bool) -> Iterator[None]:
    try:
        yield
        return
    except ShardworkError as error:
        failure = error
    except EXPECTED as error:
        failure = public_error(error)
    except KeyboardInterrupt:
        failure = Stopped("Interrupted.")
    summary = failure.summary
    if as_json or (not isinstance(failure, JobError) and (summary.rows or summary.pending)):
        _show(summary, as_json)
    print(*map(printable, str(failure).split("\n")), sep="\n", file=sys.stderr)
    raise typer.Exit(failure.exit_status)


def _show(summary: Summary, as_json: bool) -> None:
    if as_json:
        print(json.dumps(summary.model_dump()), flush=True)
        return
    from shardwork.jobs.reporting import summary_text

    print(summary_text(summary), flush=True)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="shardwork")
    except SystemExit as end:
        if end.code == Stopped.exit_status:
            # Python would wait for any thread that is still retrying a store.
            sys.stdout.flush()
            os._exit(Stopped.exit_status)
        raise
