"""Vertex AI batch prediction, as a job of its own or as a pipeline, through its SDK."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from google.api_core import exceptions
from google.auth.exceptions import GoogleAuthError, TransportError
from google.cloud import aiplatform_v1

from shardwork.connectors import uris
from shardwork.connectors.cloud_batch.service import KEY, Found, Status, Submission, TransientError
from shardwork.connectors.endpoints.calls import excerpt
from shardwork.connectors.endpoints.vertex import credentials_for
from shardwork.connectors.errors import FatalError, RowError, describe
from shardwork.connectors.stores.client import Stores

LABEL = "shardwork-job"
CALL_SECONDS = 45

_ONCE: dict[str, Any] = {"retry": None, "timeout": CALL_SECONDS}
_DELETED = Status("deleted", "cancelled")
_MOST_NAMED_FILES = 1000
_OUTPUT_FILE = re.compile(r"prediction|error")


class Placement(NamedTuple):
    """What all the jobs of one run share."""

    project: str
    location: str
    model: str
    """The id, perhaps with @version."""
    machine_type: str
    replicas: int
    accelerator_type: str | None
    accelerator_count: int
    service_account: str | None
    parameters: dict[str, Any]

    @property
    def parent(self) -> str:
        return f"projects/{self.project}/locations/{self.location}"


class Prediction(NamedTuple):
    """What one job reads and writes."""

    name: str
    sources: Sequence[str]
    output: str
    batch_size: int
    format: str = "jsonl"
    key_field: str = ""


class BatchPrediction:
    idempotent = False
    loses_whole_files = False

    def __init__(self, place: Placement, endpoint_url: str | None) -> None:
        self._place = place
        self._url = (endpoint_url or f"https://{place.location}-aiplatform.googleapis.com").rstrip(
            "/"
        )
        self._client = self._connect(aiplatform_v1.JobServiceClient)

    def check(self) -> None:
        """Listing is how a job is found again, so a run that may not list must not submit."""
        with _translate_errors():
            self._labelled("none")

    def find(self, submission: Submission) -> str | None:
        with _translate_errors():
            jobs = self._labelled(submission.name)
        if len(jobs) > 1:
            raise FatalError(f"Several jobs have the label {LABEL}={submission.name}: {jobs}.")
        return jobs[0] if jobs else None

    def submit(self, submission: Submission, write: Callable[[str, bytes], None]) -> str:
        place, asked = self._place, _prediction(submission, write)
        machine = {
            "machine_type": place.machine_type,
            "accelerator_type": place.accelerator_type,
            "accelerator_count": place.accelerator_count,
        }
        job = aiplatform_v1.BatchPredictionJob(
            display_name=asked.name,
            labels={LABEL: asked.name},
            model=f"{place.parent}/models/{place.model}",
            input_config={"instances_format": asked.format, "gcs_source": {"uris": asked.sources}},
            instance_config={"key_field": asked.key_field} if asked.key_field else None,
            output_config={
                "predictions_format": "jsonl",
                "gcs_destination": {"output_uri_prefix": asked.output},
            },
            dedicated_resources={"machine_spec": machine, "starting_replica_count": place.replicas},
            manual_batch_tuning_parameters={"batch_size": asked.batch_size},
            service_account=place.service_account,
        )
        if place.parameters:
            job.model_parameters = place.parameters
        with _translate_errors():
            create = self._client.create_batch_prediction_job
            return str(create(parent=place.parent, batch_prediction_job=job, **_ONCE).name)

    def status(self, job: str) -> Status:
        # The SDK's own wait never ends on PARTIALLY_SUCCEEDED or EXPIRED.
        with _translate_errors():
            try:
                about = self._client.get_batch_prediction_job(name=job, **_ONCE)
            except exceptions.NotFound:
                return _DELETED
        state, counts = _word(about.state), about.completion_stats
        status = Status(
            state,
            reason=about.error.message,
            answered=counts.successful_count,
            output=about.output_info.gcs_output_directory or None,
        )
        if state == "CANCELLED":
            return status._replace(ending="cancelled")
        if state not in ("SUCCEEDED", "PARTIALLY_SUCCEEDED", "FAILED", "EXPIRED"):
            return status
        tried = "SUCCEEDED" in state or counts.failed_count
        return status._replace(
            ending="finished" if tried and counts.incomplete_count <= 0 else "aborted"
        )

    def results(self, submission: Submission, status: Status, stores: Stores) -> Iterator[Found]:
        folder = f"{status.output.rstrip('/')}/" if status.output else submission.output
        for entry in stores.list(folder):
            if entry.size and _OUTPUT_FILE.match(uris.name(entry.uri)):
                with stores.open(entry.uri, entry.size) as file:
                    yield from (_found(line) for line in file if line.strip())

    def how_to_cancel(self, job: str) -> str:
        token = '-H "Authorization: Bearer $(gcloud auth print-access-token)"'
        return f"curl -X POST {token} {uris.redact(self._url)}/v1/{job}:cancel"

    def _connect(self, client: Any) -> Any:
        credentials, options = credentials_for(self._url), {"api_endpoint": self._url}
        return client(credentials=credentials, transport="rest", client_options=options)

    def _labelled(self, name: str) -> list[str]:
        request = {"parent": self._place.parent, "filter": f"labels.{LABEL}={name}"}
        jobs = self._client.list_batch_prediction_jobs(request, **_ONCE)
        return [job.name for job in jobs if job.labels.get(LABEL) == name]


class PipelinePrediction(BatchPrediction):
    idempotent = True

    def __init__(self, place: Placement, endpoint_url: str | None) -> None:
        super().__init__(place, endpoint_url)
        self._pipelines = self._connect(aiplatform_v1.PipelineServiceClient)

    def check(self) -> None:
        from shardwork.connectors.cloud_batch.vertex_pipeline import compiled

        compiled(self._place, Prediction("check", ["gs://check/a"], "gs://check/b", 1))
        super().check()

    def find(self, submission: Submission) -> str | None:
        name = f"{self._place.parent}/pipelineJobs/{submission.name}"
        with _translate_errors():
            try:
                return str(self._pipelines.get_pipeline_job(name=name, **_ONCE).name)
            except exceptions.NotFound:
                return None

    def submit(self, submission: Submission, write: Callable[[str, bytes], None]) -> str:
        from shardwork.connectors.cloud_batch.vertex_pipeline import compiled, parameter_values

        place, asked = self._place, _prediction(submission, write)
        job = aiplatform_v1.PipelineJob(
            display_name=asked.name,
            labels={LABEL: asked.name},
            pipeline_spec=compiled(place, asked),
            service_account=place.service_account,
        )
        job.runtime_config.gcs_output_directory = f"{submission.folder}/pipeline"
        job.runtime_config.parameter_values.update(parameter_values(asked))
        request = {"parent": place.parent, "pipeline_job": job, "pipeline_job_id": asked.name}
        with _translate_errors():
            try:
                return str(self._pipelines.create_pipeline_job(request, **_ONCE).name)
            except exceptions.Conflict:
                return f"{place.parent}/pipelineJobs/{asked.name}"

    def status(self, job: str) -> Status:
        with _translate_errors():
            try:
                about = self._pipelines.get_pipeline_job(name=job, **_ONCE)
            except exceptions.NotFound:
                return _DELETED
            state = _word(about.state)
            if state not in ("SUCCEEDED", "FAILED"):
                return Status(state, "cancelled" if state == "CANCELLED" else None)
            started = self._labelled(uris.name(job))
        # A pipeline can fail while the prediction that it started runs on, and that one knows why.
        if started:
            return super().status(started[0])
        return Status(state, "finished" if state == "SUCCEEDED" else "aborted", about.error.message)


def _prediction(submission: Submission, write: Callable[[str, bytes], None]) -> Prediction:
    files = list(submission.inputs)
    asked = Prediction(submission.name, files, submission.output.rstrip("/"), submission.batch_size)
    if submission.lines:
        named = files if len(files) <= _MOST_NAMED_FILES else [f"{submission.folder}/in/*.jsonl"]
        return asked._replace(sources=named, key_field=KEY)
    write(
        listing := f"{submission.folder}/files.txt", "".join(f"{uri}\n" for uri in files).encode()
    )
    return asked._replace(sources=[listing], format="file-list")


def _found(line: bytes) -> Found:
    """A custom container's errors come as text that names no row."""
    try:
        result = json.loads(line)
    except (ValueError, RecursionError):
        result = None
    if not isinstance(result, dict):
        return Found(None, error=RowError("rejected", excerpt(line, ())))
    instance = result.get("instance", result)
    # An error line may be the instance itself, with the user's own fields in it.
    key = (instance.get(KEY) if isinstance(instance, dict) else instance) or result.get("key")
    key, error = key if isinstance(key, str) else None, result.get("error") or result.get("status")
    if "prediction" in result and not error:
        return Found(key, result["prediction"])
    said = excerpt(json.dumps(error), ())
    return Found(key, error=RowError("rejected", f"The service says: {said}"))


def _word(state: Any) -> str:
    return str(getattr(state, "name", state)).partition("_STATE_")[2]


@contextmanager
def _translate_errors() -> Iterator[None]:
    try:
        yield
    except exceptions.GoogleAPICallError as error:
        if not error.code or error.code >= 500 or error.code in (408, 429):
            raise TransientError(excerpt(str(error), ())) from error
        raise FatalError(f"Vertex AI refused: {excerpt(str(error), ())}") from error
    except (OSError, TransportError) as error:
        raise TransientError(excerpt(describe(error), ())) from error
    except GoogleAuthError as error:
        raise FatalError(f"{error} Check the Google credentials.") from error
