"""The `vertex-pipeline` target: a compiled pipeline that predicts on the job's JSONL unchanged."""

import re
from pathlib import Path

import yaml

from shardwork.connectors import secrets, uris
from shardwork.connectors.errors import SetupError
from shardwork.inference.backends.vertex_batch import VertexBatchBackend
from shardwork.jobs.config.job import Job, build_backend


def render(job: Job, destination: Path) -> str:
    """Write the compiled pipeline, and return the text to print."""
    backend = build_backend(job)
    if not isinstance(backend, VertexBatchBackend):
        raise SetupError("A Vertex pipeline needs a job with backend.type: vertex-batch.")
    settings = backend.settings
    if settings.request.body or job.input.media:
        raise SetupError(
            "A rendered pipeline sends each line of the input as it is, so it cannot apply "
            "request.body or input.media. Use `run` with backend.via: pipeline."
        )
    if any(secrets.find(settings.model_dump()["request"]["params"])):
        raise SetupError(
            "backend.request.params holds a secret, which a rendered pipeline would store. "
            "Give it to the model's container instead."
        )
    sources = [_source_pattern(uri, reads_records=job.reads_records) for uri in job.input.uri]
    placement = backend.placement()
    from shardwork.connectors.cloud_batch.vertex_pipeline import compile_pipeline
    from shardwork.connectors.cloud_batch.vertex_spec import PredictionSpec

    spec = PredictionSpec("shardwork-predict", sources, settings.staging, backend.batch_size)
    destination.parent.mkdir(parents=True, exist_ok=True)
    destination.write_text(yaml.safe_dump(compile_pipeline(placement, spec)))
    return f"Wrote {destination}. Its predictions go below {settings.staging}."


def _source_pattern(given: str, *, reads_records: bool) -> str:
    """Return the pattern of an input's JSONL files.

    Nothing is listed, so a name with no extension and no wildcard is taken for a folder.
    """
    uri = uris.absolute(given)
    is_file = re.search(r"[.*]", uris.name(uris.split(uri)[1])) and not given.endswith("/")
    if uris.scheme(uri) != "gs" or (is_file and not re.search(r"(?i)(\*|json|jsonl)$", uri)):
        raise SetupError(f"input: a pipeline reads plain JSONL in gs://, not {uris.display(uri)}.")
    if not (is_file or reads_records):
        raise SetupError("input: a pipeline reads JSONL instances, and not media. Name the files.")
    return uri if is_file else f"{uri}/*.jsonl"
