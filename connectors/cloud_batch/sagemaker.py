"""SageMaker Batch Transform, through boto3."""

import difflib
import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from botocore import exceptions

from shardwork.connectors import uris
from shardwork.connectors.aws import AwsErrorReply, configuration_error
from shardwork.connectors.cloud_batch.service import (
    CloudJobSpec,
    CloudJobStatus,
    CloudResult,
    TransientError,
)
from shardwork.connectors.endpoints.calls import excerpt
from shardwork.connectors.endpoints.sagemaker import TRANSIENT_ERRORS, aws_client
from shardwork.connectors.errors import FatalError, RowError, SetupError, describe
from shardwork.connectors.stores.client import Stores
from shardwork.connectors.stores.driver import Entry
from shardwork.connectors.threads import thread_map

# Failure reasons that are about the service or the instance, and not about the rows.
_SERVICE_FAILURE = re.compile(r"InternalServerError|Capacity|\bping\b|insufficient", re.IGNORECASE)
_NOT_SPACE = re.compile(r"\S")


class _SageMakerRefusal(FatalError):
    """An error reply from SageMaker that is not transient."""

    def __init__(self, code: str, text: str) -> None:
        super().__init__(f"SageMaker refused: {code}: {text}")
        self.not_found = code == "ResourceNotFound" or bool(re.search("not f(i|ou)nd", text))


class BatchTransform:
    """The `BatchService` that runs SageMaker transform jobs."""

    idempotent = True
    loses_whole_files = True

    def __init__(
        self, region: str | None, endpoint_url: str | None, request: Mapping[str, Any]
    ) -> None:
        """Make a client whose jobs all share the CreateTransformJob arguments in `request`."""
        self._client = aws_client("sagemaker", region, endpoint_url, timeout=60)
        self._request = request

    def check(self) -> None:
        known = self._client.meta.service_model.shape_for("TransformInstanceType").enum
        wanted = self._request["TransformResources"]["InstanceType"]
        if wanted not in known:
            close = ", ".join(difflib.get_close_matches(wanted, known)) or known[0]
            raise SetupError(
                f"backend.instance_type: Batch Transform has no {wanted}. Similar types: {close}. "
                "If the type is new, upgrade boto3."
            )
        try:
            with suppress(TransientError), _translate_errors():
                self._client.describe_model(ModelName=self._request["ModelName"])
        except _SageMakerRefusal as error:
            # Permission to start a job does not include permission to describe its model.
            if error.not_found:
                raise SetupError(
                    f"backend.model must name a model, not an endpoint. {error}"
                ) from None

    def find(self, submission: CloudJobSpec) -> str | None:
        try:
            description = self._describe(submission.name)
        except _SageMakerRefusal as error:
            if error.not_found:
                return None
            raise
        if description["TransformOutput"]["S3OutputPath"] != submission.output:
            raise FatalError(f"The transform job {submission.name} exists, and is not this run's.")
        return submission.name

    def submit(self, submission: CloudJobSpec, write: Callable[[str, bytes], None]) -> str:
        prefix = _bucket_prefix(submission)
        manifest = f"{submission.folder}/manifest.json"
        names = [uri.removeprefix(prefix) for uri in submission.inputs]
        write(manifest, json.dumps([{"prefix": prefix}, *names]).encode())
        multi_record = submission.lines and submission.batch_size > 1
        request = {
            **self._request,
            "TransformJobName": submission.name,
            "BatchStrategy": "MultiRecord" if multi_record else "SingleRecord",
            "TransformInput": {
                "DataSource": {"S3DataSource": {"S3DataType": "ManifestFile", "S3Uri": manifest}},
                "ContentType": submission.content_type,
                "SplitType": "Line" if submission.lines else "None",
            },
            "TransformOutput": {
                **self._request["TransformOutput"],
                "S3OutputPath": submission.output,
                "AssembleWith": "Line" if submission.lines else "None",
            },
        }
        # Work is distributed by object, so further instances would be idle.
        resources = self._request["TransformResources"]
        count = min(resources["InstanceCount"], len(names))
        request["TransformResources"] = {**resources, "InstanceCount": count}
        try:
            with _translate_errors():
                self._client.create_transform_job(**request)
        except _SageMakerRefusal:
            # A name in use may come back under multi_record codes.
            with suppress(_SageMakerRefusal):
                if self.find(submission):
                    return submission.name
            raise
        return submission.name

    def status(self, job: str) -> CloudJobStatus:
        description = self._describe(job)
        state = description.get("TransformJobStatus", "Unknown")
        reason = description.get("FailureReason", "")
        if state in ("Completed", "Failed"):
            return CloudJobStatus(
                state, "aborted" if _SERVICE_FAILURE.search(reason) else "finished", reason
            )
        return CloudJobStatus(state, "cancelled" if state == "Stopped" else None)

    def results(
        self, submission: CloudJobSpec, status: CloudJobStatus, stores: Stores
    ) -> Iterator[CloudResult]:
        prefix = _bucket_prefix(submission)
        inputs_by_name = defaultdict(list)
        for uri in submission.inputs:
            inputs_by_name[uris.name(uri)].append(uri)

        def possible_inputs(path: str) -> list[str]:
            if prefix + path in submission.inputs:
                return [prefix + path]
            # AWS's documents disagree on which folders of an input's key its output's key keeps.
            return [
                uri
                for uri in inputs_by_name.get(uris.name(path), ())
                if f"/{path}".endswith(uri.removeprefix(prefix[:-1])) or uri.endswith(f"/{path}")
            ]

        def read(entry: Entry) -> list[CloudResult]:
            inputs = possible_inputs(entry.uri.removeprefix(submission.output).removesuffix(".out"))
            if len(inputs) != 1 or not entry.uri.endswith(".out"):
                return []
            return _match_answers(submission.inputs[inputs[0]], stores.read(entry.uri))

        for found in thread_map(read, stores.list(submission.output)):
            yield from found

    def how_to_cancel(self, job: str) -> str:
        region = self._client.meta.region_name
        return f"aws sagemaker stop-transform-job --region {region} --transform-job-name {job}"

    def _describe(self, name: str) -> Any:
        with _translate_errors():
            return self._client.describe_transform_job(TransformJobName=name)


def _bucket_prefix(submission: CloudJobSpec) -> str:
    return f"s3://{uris.split(submission.folder)[0]}/"


def _match_answers(keys: Sequence[str], data: bytes) -> list[CloudResult]:
    """Pair the answers in an output file with the keys of its input, by position.

    Answers carry no key, so they count only if there is exactly one for each input line.
    """
    try:
        answers = _parse_json_values(data.decode("utf-8-sig").strip())
    except (ValueError, RecursionError):
        problem = "The reply is not JSON."
    else:
        if len(answers) == len(keys):
            return [CloudResult(*pair) for pair in zip(keys, answers, strict=True)]
        problem = f"The reply has {len(answers)} answer(s) for {len(keys)} row(s)."
    error = RowError("bad_response", f"{problem} {excerpt(data, ())}")
    return [CloudResult(key, error=error) for key in keys]


def _parse_json_values(text: str) -> list[Any]:
    """Parse JSON values that follow one another, with or without white space between them."""
    decoder = json.JSONDecoder()
    values = []
    position = 0
    while position < len(text):
        value, position = decoder.raw_decode(text, position)
        values.append(value)
        if following := _NOT_SPACE.search(text, position):
            position = following.start()
    return values


@contextmanager
def _translate_errors() -> Iterator[None]:
    try:
        yield
    except exceptions.ClientError as error:
        code, text, status = AwsErrorReply.of(error)
        if status >= 500 or status in (408, 429) or "Throttl" in code:
            raise TransientError(f"{code}: {text}") from error
        raise _SageMakerRefusal(code, text) from error
    except TRANSIENT_ERRORS as error:
        raise TransientError(describe(error)) from error
    except exceptions.BotoCoreError as error:
        raise configuration_error(error) from error
