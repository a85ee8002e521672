"""The commands that run a job, or a sample of one."""

import signal
from collections.abc import Callable
from typing import Annotated, Any

import typer

from shardwork.jobs.cli.options import (
    AllowChange,
    Causes,
    InputArgument,
    JobArgument,
    Json,
    Limit,
    Mode,
    OutputArgument,
    Overwrite,
    Set,
    Text,
)
from shardwork.jobs.cli.output import interrupt, plain_errors, show, show_result
from shardwork.jobs.config.job import Job
from shardwork.jobs.config.load import build_job, read_job
from shardwork.jobs.monitoring.logs import capturing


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


def detect(
    corpus: InputArgument,
    output: OutputArgument,
    model: Annotated[
        str | None, typer.Option(help="A detection model. [default: facebook/detr-resnet-50]")
    ] = None,
    threshold: Annotated[
        float | None, typer.Option(help="Minimum confidence score. [default: 0.5]")
    ] = None,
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


def embed(
    corpus: InputArgument,
    output: OutputArgument,
    model: Annotated[
        str | None, typer.Option(help="A transformers model. [default: by the kind of input]")
    ] = None,
    text: Text = None,
    mode: Mode = None,
    limit: Limit = None,
    overwrite: Overwrite = False,
    allow_change: AllowChange = False,
    overrides: Set = None,
    as_json: Json = False,
) -> None:
    """Embed images or texts, with no job file."""
    backend = {"model": model, "mode": mode}
    options = {"limit": limit, "overwrite": overwrite, "allow_change": allow_change}
    _execute(lambda: _job("embed", corpus, output, backend, overrides, text), options, as_json)


def classify(
    corpus: InputArgument,
    output: OutputArgument,
    model: Annotated[
        str | None, typer.Option(help="A transformers model. [default: by the kind of input]")
    ] = None,
    text: Text = None,
    top_k: Annotated[int | None, typer.Option(help="Labels for each row. [default: 5]")] = None,
    mode: Mode = None,
    limit: Limit = None,
    overwrite: Overwrite = False,
    allow_change: AllowChange = False,
    overrides: Set = None,
    as_json: Json = False,
) -> None:
    """Label images or texts, with no job file."""
    backend = {"model": model, "top_k": top_k, "mode": mode}
    options = {"limit": limit, "overwrite": overwrite, "allow_change": allow_change}
    _execute(lambda: _job("classify", corpus, output, backend, overrides, text), options, as_json)


def plan(
    job: JobArgument,
    sample: Annotated[int, typer.Option(min=1, max=10_000, help="Rows to try.")] = 32,
    price_per_hour: Annotated[
        float | None, typer.Option(min=0, max=1e9, help="The price of all the machines together.")
    ] = None,
    price_per_request: Annotated[
        float | None, typer.Option(min=0, max=1e9, help="The price of one call.")
    ] = None,
    allow_change: AllowChange = False,
    overrides: Set = None,
    as_json: Json = False,
) -> None:
    """Check a job, try a sample, and estimate its failures, time and cost. It writes no row."""
    signal.signal(signal.SIGTERM, interrupt)
    with plain_errors(as_json):
        loaded = read_job(job, overrides or ())
        from shardwork.jobs.commands.plan import estimate, text
        from shardwork.jobs.driver.preflight import Runtime

        options = estimate.EstimateOptions(sample, price_per_hour, price_per_request, allow_change)
        with capturing() as terminal:
            found = estimate.estimate(loaded, options, Runtime(terminal))
    show_result(found, text.estimate_lines(found), as_json)


def prepare(
    job: JobArgument,
    destination: Annotated[str, typer.Argument(metavar="DEST", help="A folder or bucket prefix.")],
    limit: Limit = None,
    overwrite: Overwrite = False,
    allow_change: AllowChange = False,
    overrides: Set = None,
    as_json: Json = False,
) -> None:
    """Validate a job's input once, and pack it into large parts that any job can read."""
    from shardwork.jobs.commands.prepare import preparation

    options = {"limit": limit, "overwrite": overwrite, "allow_change": allow_change}
    _execute(lambda: preparation(job, destination, overrides or ()), options, as_json)


def retry(
    target: Annotated[str, typer.Argument(metavar="JOB_OR_OUTPUT", help="A job file or output.")],
    causes: Causes = None,
    allow_change: AllowChange = False,
    overrides: Set = None,
    as_json: Json = False,
) -> None:
    """Run failed rows again, and replace them in place."""
    from shardwork.jobs.commands.status import job_to_retry

    options = {"retry": True, "causes": causes or (), "allow_change": allow_change}
    _execute(lambda: job_to_retry(target, overrides or ()), options, as_json)


def _job(
    task: str,
    corpus: str,
    output: str,
    flags: dict[str, Any],
    overrides: list[str] | None,
    text: str | None = None,
) -> Job:
    backend = {key: value for key, value in flags.items() if value is not None}
    input = corpus if text is None else {"uri": corpus, "text": text}
    settings = {"task": task, "input": input, "output": output, "backend": backend}
    return build_job(settings, overrides or ())


def _execute(make_job: Callable[[], Job], options: dict[str, Any], as_json: bool) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, interrupt)
    with plain_errors(as_json):
        job = make_job()
        from shardwork.jobs.driver.options import RunOptions
        from shardwork.jobs.driver.preflight import Runtime
        from shardwork.jobs.driver.run import execute

        with capturing() as terminal:
            summary = execute(job, RunOptions(**options), Runtime(terminal))
        show(summary, as_json)
