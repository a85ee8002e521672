"""Vertex AI batch prediction, as a job of its own or as a pipeline, through its SDK."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

from google.api_core import exceptions
from google.auth.exceptions import GoogleAuthError
from google.cloud import aiplatform_v1

from shardwork.connectors import uris
from shardwork.connectors.cloud_batch.service import (
    KEY,
    CloudJobSpec,
    CloudJobStatus,
    CloudResult,
    TransientError,
    UnreadOutput,
    list_output,
)
from shardwork.connectors.cloud_batch.vertex_spec import LABEL, PredictionSpec, VertexPlacement
from shardwork.connectors.endpoints.calls import excerpt
from shardwork.connectors.endpoints.vertex import credentials_for
from shardwork.connectors.errors import FatalError, RowError, StoreError, describe
from shardwork.connectors.stores.client import Stores
from shardwork.connectors.stores.driver import Entry
from shardwork.connectors.stores.gcs_credentials import credentials_error

CALL_SECONDS = 45

_NO_RETRY: dict[str, Any] = {"retry": None, "timeout": CALL_SECONDS}
_DELETED = CloudJobStatus("deleted", "cancelled", is_inferred=True)
_MAX_NAMED_FILES = 1000
_OUTPUT_FILE = re.compile(r"prediction|error")


class BatchPrediction:
    """The `BatchService` that runs Vertex AI batch prediction jobs."""

    idempotent = False
    loses_whole_files = False

    def __init__(self, place: VertexPlacement, endpoint_url: str | None) -> None:
        self._place = place
        url = endpoint_url or f"https://{place.location}-aiplatform.googleapis.com"
        self._url = url.rstrip("/")

    @cached_property
    def _client(self) -> Any:
        """Made at the first call, so that an outage of its credentials' server is waited for."""
        return self._connect(aiplatform_v1.JobServiceClient)

    def check(self) -> None:
        """Check the permission to list jobs, without which a job could not be found again."""
        with _translate_errors():
            self._jobs_with_label("none")

    def find(self, submission: CloudJobSpec) -> str | None:
        with _translate_errors():
            jobs = self._jobs_with_label(submission.name)
        if len(jobs) > 1:
            raise FatalError(f"Several jobs have the label {LABEL}={submission.name}: {jobs}.")
        return jobs[0] if jobs else None

    def submit(self, submission: CloudJobSpec, write: Callable[[str, bytes], None]) -> str:
        place = self._place
        prediction = _prediction(submission, write)
        machine = {
            "machine_type": place.machine_type,
            "accelerator_type": place.accelerator_type,
            "accelerator_count": place.accelerator_count,
        }
        job = aiplatform_v1.BatchPredictionJob(
            display_name=prediction.name,
            labels={LABEL: prediction.name},
            model=f"{place.parent}/models/{place.model}",
            input_config={
                "instances_format": prediction.format,
                "gcs_source": {"uris": prediction.sources},
            },
            instance_config={"key_field": prediction.key_field} if prediction.key_field else None,
            output_config={
                "predictions_format": "jsonl",
                "gcs_destination": {"output_uri_prefix": prediction.output},
            },
            dedicated_resources={"machine_spec": machine, "starting_replica_count": place.replicas},
            manual_batch_tuning_parameters={"batch_size": prediction.batch_size},
            service_account=place.service_account,
        )
        if place.parameters:
            job.model_parameters = place.parameters
        with _translate_errors():
            create = self._client.create_batch_prediction_job
            return str(create(parent=place.parent, batch_prediction_job=job, **_NO_RETRY).name)

    def status(self, job: str) -> CloudJobStatus:
        # The SDK's own wait never ends on PARTIALLY_SUCCEEDED or EXPIRED.
        with _translate_errors():
            try:
                description = self._client.get_batch_prediction_job(name=job, **_NO_RETRY)
            except exceptions.NotFound:
                return _DELETED
        state = _state_name(description.state)
        counts = description.completion_stats
        status = CloudJobStatus(
            state,
            reason=description.error.message,
            answered=counts.successful_count,
            output=description.output_info.gcs_output_directory or None,
        )
        if state == "CANCELLED":
            return status._replace(ending="cancelled")
        if state not in ("SUCCEEDED", "PARTIALLY_SUCCEEDED", "FAILED", "EXPIRED"):
            return status
        has_run = "SUCCEEDED" in state or counts.failed_count
        return status._replace(
            ending="finished" if has_run and counts.incomplete_count <= 0 else "aborted"
        )

    def results(
        self, submission: CloudJobSpec, status: CloudJobStatus, stores: Stores
    ) -> Iterator[CloudResult]:
        folder = f"{status.output.rstrip('/')}/" if status.output else submission.output
        unanswered = {key for keys in submission.inputs.values() for key in keys}
        total, lines, strays = len(unanswered), 0, []
        for entry in list_output(stores, folder):
            if not entry.size:
                continue
            if not _OUTPUT_FILE.match(uris.name(entry.uri)):
                strays.append(entry.uri)
                continue
            for result in _read_file(stores, entry):
                lines += 1
                if result.error is None and result.key in unanswered:
                    unanswered.remove(result.key)
                elif result.error is None:
                    strays[:1] = [entry.uri]
                yield result
        if not unanswered:
            return
        if strays:
            raise UnreadOutput(f"Not all that is in {strays[0]} can be matched to a request.")
        found = total - len(unanswered)
        if found < (status.answered or 0):
            raise UnreadOutput(f"It reports {status.answered:,} answers, and {found:,} were found.")
        if "SUCCEEDED" in status.state and not lines:
            raise UnreadOutput(f"Nothing is listed in {folder}.")

    def how_to_cancel(self, job: str) -> str:
        token = '-H "Authorization: Bearer $(gcloud auth print-access-token)"'
        return f"curl -X POST {token} {uris.redact(self._url)}/v1/{job}:cancel"

    def _connect(self, client: Any) -> Any:
        try:
            credentials = credentials_for(self._url)
        except FatalError as error:
            cause = error.__cause__
            if isinstance(cause, GoogleAuthError):
                _raise_if_outage(cause)
            raise
        options = {"api_endpoint": self._url}
        return client(credentials=credentials, transport="rest", client_options=options)

    def _jobs_with_label(self, name: str) -> list[str]:
        request = {"parent": self._place.parent, "filter": f"labels.{LABEL}={name}"}
        jobs = self._client.list_batch_prediction_jobs(request, **_NO_RETRY)
        return [job.name for job in jobs if job.labels.get(LABEL) == name]


class PipelinePrediction(BatchPrediction):
    """The `BatchService` that runs each batch prediction inside a Vertex AI pipeline."""

    idempotent = True

    @cached_property
    def _pipelines(self) -> Any:
        return self._connect(aiplatform_v1.PipelineServiceClient)

    def check(self) -> None:
        from shardwork.connectors.cloud_batch.vertex_pipeline import compile_pipeline

        compile_pipeline(self._place, PredictionSpec("check", ["gs://check/a"], "gs://check/b", 1))
        super().check()

    def find(self, submission: CloudJobSpec) -> str | None:
        name = f"{self._place.parent}/pipelineJobs/{submission.name}"
        with _translate_errors():
            try:
                return str(self._pipelines.get_pipeline_job(name=name, **_NO_RETRY).name)
            except exceptions.NotFound:
                return None

    def submit(self, submission: CloudJobSpec, write: Callable[[str, bytes], None]) -> str:
        from shardwork.connectors.cloud_batch.vertex_pipeline import (
            compile_pipeline,
            parameter_values,
        )

        place = self._place
        prediction = _prediction(submission, write)
        job = aiplatform_v1.PipelineJob(
            display_name=prediction.name,
            labels={LABEL: prediction.name},
            pipeline_spec=compile_pipeline(place, prediction),
            service_account=place.service_account,
        )
        job.runtime_config.gcs_output_directory = f"{submission.folder}/pipeline"
        job.runtime_config.parameter_values.update(parameter_values(prediction))
        request = {"parent": place.parent, "pipeline_job": job, "pipeline_job_id": prediction.name}
        with _translate_errors():
            try:
                return str(self._pipelines.create_pipeline_job(request, **_NO_RETRY).name)
            except exceptions.Conflict:
                return f"{place.parent}/pipelineJobs/{prediction.name}"

    def status(self, job: str) -> CloudJobStatus:
        with _translate_errors():
            try:
                description = self._pipelines.get_pipeline_job(name=job, **_NO_RETRY)
            except exceptions.NotFound:
                return _DELETED
            state = _state_name(description.state)
            if state not in ("SUCCEEDED", "FAILED", "CANCELLED"):
                return CloudJobStatus(state)
            started = self._jobs_with_label(uris.name(job))
        # A pipeline can end while the prediction that it started continues, so that one decides.
        if started:
            status = super().status(started[0])
        else:
            status = CloudJobStatus(state, "aborted", description.error.message, is_inferred=True)
        if state == "CANCELLED" and status.ending:
            return status._replace(ending="cancelled")
        return status


def _prediction(submission: CloudJobSpec, write: Callable[[str, bytes], None]) -> PredictionSpec:
    """Describe a submission's job. Whole files are named in a list, which `write` stores."""
    files = list(submission.inputs)
    prediction = PredictionSpec(
        submission.name, files, submission.output.rstrip("/"), submission.batch_size
    )
    if submission.lines:
        if len(files) > _MAX_NAMED_FILES:
            files = [f"{submission.folder}/in/*.jsonl"]
        return prediction._replace(sources=files, key_field=KEY)
    file_list = f"{submission.folder}/files.txt"
    write(file_list, "".join(f"{uri}\n" for uri in files).encode())
    return prediction._replace(sources=[file_list], format="file-list")


def _read_file(stores: Stores, entry: Entry) -> Iterator[CloudResult]:
    with stores.open(entry.uri, entry.size) as file:
        yield from (_parse_result(line) for line in file if line.strip())
        if file.tell() != entry.size:
            raise UnreadOutput(f"{entry.uri} gave {file.tell():,} of its {entry.size:,} bytes.")


def _parse_result(line: bytes) -> CloudResult:
    """Parse one line of a job's output."""
    try:
        result = json.loads(line)
    except (ValueError, RecursionError):
        result = None
    if not isinstance(result, dict):
        # A custom container's errors come as text that names no row.
        return CloudResult(None, error=RowError("rejected", excerpt(line, ())))
    key = _key_of(result)
    error = result.get("error") or result.get("status")
    if "prediction" in result and not error:
        return CloudResult(key, result["prediction"])
    detail = excerpt(json.dumps(error), ())
    return CloudResult(key, error=RowError("rejected", f"The service says: {detail}"))


def _key_of(result: dict[str, Any]) -> str | None:
    # An error line may be the instance itself, with the user's own fields in it.
    instance = result.get("instance", result)
    key = instance.get(KEY) if isinstance(instance, dict) else instance
    key = key or result.get("key")
    return key if isinstance(key, str) else None


def _state_name(state: Any) -> str:
    """A state without its prefix, such as `FAILED` for `JOB_STATE_FAILED`."""
    return str(getattr(state, "name", state)).partition("_STATE_")[2]


@contextmanager
def _translate_errors() -> Iterator[None]:
    try:
        yield
    except exceptions.GoogleAPICallError as error:
        if not error.code or error.code >= 500 or error.code in (408, 429):
            raise TransientError(excerpt(str(error), ())) from error
        raise FatalError(f"Vertex AI refused: {excerpt(str(error), ())}") from error
    except OSError as error:
        raise TransientError(excerpt(describe(error), ())) from error
    except GoogleAuthError as error:
        _raise_if_outage(error)
        raise FatalError(f"{excerpt(str(error), ())} Check the Google credentials.") from error


def _raise_if_outage(error: GoogleAuthError) -> None:
    if isinstance(outage := credentials_error(error), StoreError):
        raise TransientError(str(outage)) from error
