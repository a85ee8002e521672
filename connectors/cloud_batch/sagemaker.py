"""SageMaker Batch Transform, through boto3."""

import difflib
import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from botocore import exceptions

from shardwork.connectors import uris
from shardwork.connectors.cloud_batch.service import Found, Status, Submission, TransientError
from shardwork.connectors.endpoints.calls import excerpt
from shardwork.connectors.endpoints.sagemaker import TRANSIENT_ERRORS, aws_client, no_credentials
from shardwork.connectors.errors import FatalError, RowError, SetupError, describe
from shardwork.connectors.stores.client import Stores
from shardwork.connectors.stores.driver import Entry
from shardwork.connectors.threads import thread_map

_NOT_THE_ROWS = re.compile(r"InternalServerError|Capacity|\bping\b|insufficient", re.IGNORECASE)
_NOT_SPACE = re.compile(r"\S")


class _Refused(FatalError):
    def __init__(self, code: str, text: str) -> None:
        super().__init__(f"SageMaker refused: {code}: {text}")
        self.not_found = code == "ResourceNotFound" or bool(re.search("not f(i|ou)nd", text))


class BatchTransform:
    idempotent = True
    loses_whole_files = True

    def __init__(
        self, region: str | None, endpoint_url: str | None, request: Mapping[str, Any]
    ) -> None:
        """`request` has those arguments of CreateTransformJob that all its jobs share."""
        self._client, self._request = aws_client("sagemaker", region, endpoint_url, 60), request

    def check(self) -> None:
        known = self._client.meta.service_model.shape_for("TransformInstanceType").enum
        if (wanted := self._request["TransformResources"]["InstanceType"]) not in known:
            close = ", ".join(difflib.get_close_matches(wanted, known)) or known[0]
            raise SetupError(
                f"backend.instance_type: Batch Transform has no {wanted}. It has such as {close}. "
                "If the type is new, upgrade boto3."
            )
        try:
            with suppress(TransientError), _translate_errors():
                self._client.describe_model(ModelName=self._request["ModelName"])
        except _Refused as error:
            # The right to start a job does not include the right to describe its model.
            if error.not_found:
                raise SetupError(
                    f"backend.model must name a model, not an endpoint. {error}"
                ) from None

    def find(self, submission: Submission) -> str | None:
        try:
            about = self._describe(submission.name)
        except _Refused as error:
            if error.not_found:
                return None
            raise
        if about["TransformOutput"]["S3OutputPath"] != submission.output:
            raise FatalError(f"The transform job {submission.name} exists, and is not this run's.")
        return submission.name

    def submit(self, submission: Submission, write: Callable[[str, bytes], None]) -> str:
        prefix, manifest = _prefix(submission), f"{submission.folder}/manifest.json"
        names = [uri.removeprefix(prefix) for uri in submission.inputs]
        write(manifest, json.dumps([{"prefix": prefix}, *names]).encode())
        several = submission.lines and submission.batch_size > 1
        request = {
            **self._request,
            "TransformJobName": submission.name,
            "BatchStrategy": "MultiRecord" if several else "SingleRecord",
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
        # Work is shared out by object, so further instances would stand idle.
        resources = self._request["TransformResources"]
        count = min(resources["InstanceCount"], len(names))
        request["TransformResources"] = {**resources, "InstanceCount": count}
        try:
            with _translate_errors():
                self._client.create_transform_job(**request)
        except _Refused:
            # A name in use may come back under several codes.
            with suppress(_Refused):
                if self.find(submission):
                    return submission.name
            raise
        return submission.name

    def status(self, job: str) -> Status:
        about = self._describe(job)
        state, reason = about.get("TransformJobStatus", "Unknown"), about.get("FailureReason", "")
        if state in ("Completed", "Failed"):
            return Status(state, "aborted" if _NOT_THE_ROWS.search(reason) else "finished", reason)
        return Status(state, "cancelled" if state == "Stopped" else None)

    def results(self, submission: Submission, status: Status, stores: Stores) -> Iterator[Found]:
        by_name, prefix = defaultdict(list), _prefix(submission)
        for uri in submission.inputs:
            by_name[uris.name(uri)].append(uri)

        def read(entry: Entry) -> list[Found]:
            path = entry.uri.removeprefix(submission.output).removesuffix(".out")
            # The documents disagree on which folders of a key survive in its output's.
            alike = (
                [prefix + path]
                if prefix + path in submission.inputs
                else [
                    uri
                    for uri in by_name.get(uris.name(path), ())
                    if f"/{path}".endswith(uri.removeprefix(prefix[:-1]))
                    or uri.endswith(f"/{path}")
                ]
            )
            if len(alike) != 1 or not entry.uri.endswith(".out"):
                return []
            return _answers(submission, alike[0], stores.read(entry.uri))

        for found in thread_map(read, stores.list(submission.output)):
            yield from found

    def how_to_cancel(self, job: str) -> str:
        region = self._client.meta.region_name
        return f"aws sagemaker stop-transform-job --region {region} --transform-job-name {job}"

    def _describe(self, name: str) -> Any:
        with _translate_errors():
            return self._client.describe_transform_job(TransformJobName=name)


def _prefix(submission: Submission) -> str:
    return f"s3://{uris.split(submission.folder)[0]}/"


def _answers(submission: Submission, uri: str, data: bytes) -> list[Found]:
    """Answers carry no key, so those of a file count only if there is one for each of its lines."""
    keys = submission.inputs[uri]
    try:
        text, answers = data.decode("utf-8-sig").strip(), []
        decoder, at = json.JSONDecoder(), 0
        while at < len(text):
            answer, at = decoder.raw_decode(text, at)
            answers.append(answer)
            at = following.start() if (following := _NOT_SPACE.search(text, at)) else at
    except (ValueError, RecursionError):
        problem = "The reply is not JSON."
    else:
        if len(answers) == len(keys):
            return [Found(*pair) for pair in zip(keys, answers, strict=True)]
        problem = f"The reply has {len(answers)} answer(s) for {len(keys)} row(s)."
    error = RowError("bad_response", f"{problem} {excerpt(data, ())}")
    return [Found(key, error=error) for key in keys]


@contextmanager
def _translate_errors() -> Iterator[None]:
    try:
        yield
    except exceptions.ClientError as error:
        code, text = (error.response["Error"].get(name) or "" for name in ("Code", "Message"))
        status = error.response["ResponseMetadata"]["HTTPStatusCode"]
        if status >= 500 or status in (408, 429) or "Throttl" in code:
            raise TransientError(f"{code}: {text}") from error
        raise _Refused(code, text) from error
    except TRANSIENT_ERRORS as error:
        raise TransientError(describe(error)) from error
    except exceptions.BotoCoreError as error:
        raise no_credentials(error) from error
