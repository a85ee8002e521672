"""SageMaker Batch Transform, through boto3."""

import difflib
import json
import logging
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import Any

import boto3
import botocore.session
from botocore import exceptions

from shardwork.connectors import uris
from shardwork.connectors.aws import AwsErrorReply, configuration_error
from shardwork.connectors.cloud_batch.service import (
    CloudJobSpec,
    CloudJobStatus,
    CloudResult,
    TransientError,
    UnreadOutput,
    list_output,
)
from shardwork.connectors.endpoints.calls import excerpt
from shardwork.connectors.endpoints.sagemaker import TRANSIENT_ERRORS, aws_client
from shardwork.connectors.errors import FatalError, RowError, SetupError, StoreError, describe
from shardwork.connectors.stores import s3_credentials
from shardwork.connectors.stores.client import Stores
from shardwork.connectors.stores.driver import Entry
from shardwork.connectors.text import counted
from shardwork.connectors.threads import thread_map

# Failure reasons that are about the service or the instance, and not about the rows.
_SERVICE_FAILURE = re.compile(r"InternalServerError|Capacity|\bping\b|insufficient", re.IGNORECASE)
# How many of the files that a listing lacks are asked for by name.
_MAX_PROBES = 5000
_NOT_SPACE = re.compile(r"\S")
_AMI = "TransformAmiVersion"
# Not SAGEMAKER_TS_RESPONSE_TIMEOUT, which would also change the number of TorchServe's workers.
_SERVER_TIMEOUT = "SAGEMAKER_MODEL_SERVER_TIMEOUT"
_SERVER_TIMEOUT_DEFAULT = 60

_log = logging.getLogger(__name__)


class _SageMakerRefusal(FatalError):
    """An error reply from SageMaker that is not transient."""

    def __init__(self, code: str, text: str) -> None:
        super().__init__(f"SageMaker refused: {code}: {text}")
        self.code = code
        self.not_found = code == "ResourceNotFound" or bool(re.search("not f(i|ou)nd", text))


class BatchTransform:
    """The `BatchService` that runs SageMaker transform jobs."""

    idempotent = True
    loses_whole_files = True

    def __init__(
        self, region: str | None, endpoint_url: str | None, request: Mapping[str, Any]
    ) -> None:
        """Make a client whose jobs all share the CreateTransformJob arguments in `request`."""
        self._region = region
        self._endpoint_url = endpoint_url
        self._request = request
        self._client: Any = None
        self._credentials: Any = None

    def check(self) -> None:
        known = _api_shape("TransformInstanceType").enum
        wanted = self._request["TransformResources"]["InstanceType"]
        if wanted not in known:
            close = ", ".join(difflib.get_close_matches(wanted, known)) or known[0]
            raise SetupError(
                f"backend.instance_type: Batch Transform has no {wanted}. Similar types: {close}. "
                "If the type is new, upgrade boto3."
            )
        try:
            self._call("describe_model", ModelName=self._request["ModelName"])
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
        known = _api_shape("TransformResources").members
        if _AMI not in known and request["TransformResources"].pop(_AMI, None):
            _log.warning("This boto3 cannot choose the GPU driver, which may be old. Upgrade it.")
        if environment := self._environment():
            request["Environment"] = environment
        try:
            self._call("create_transform_job", **request)
        except _SageMakerRefusal as refusal:
            # A name in use may come back under several codes.
            with suppress(_SageMakerRefusal):
                if self.find(submission):
                    return submission.name
            if refusal.code == "ResourceInUse":
                raise TransientError(str(refusal)) from refusal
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
        outputs, strays = _match_outputs(submission, list_output(stores, submission.output))

        def read(uri: str) -> list[CloudResult]:
            entry = outputs[uri]
            data = stores.read(entry.uri)
            if len(data) != entry.size:
                raise UnreadOutput(f"{entry.uri} gave {len(data):,} of its {entry.size:,} bytes.")
            return _match_answers(submission.inputs[uri], data)

        for found in thread_map(read, outputs):
            yield from found
        prefix = _bucket_prefix(submission)
        absent = [
            f"{submission.output}{uri.removeprefix(prefix)}.out"
            for uri in submission.inputs
            if uri not in outputs
        ]
        if not absent:
            return
        if strays:
            raise UnreadOutput(
                f"It has {counted(len(strays), 'file')} named after no single input, such as "
                f"{strays[0]}. Give each a name like {absent[0]}."
            )
        # The service fails a job that leaves out any file.
        if status.state == "Completed":
            raise UnreadOutput(f"The listing lacks {counted(len(absent), 'file')}: {absent[0]}.")
        probes = absent[:: math.ceil(len(absent) / _MAX_PROBES)]
        if unlisted := next(filter(None, thread_map(partial(_probe, stores), probes)), None):
            raise UnreadOutput(f"The listing lacks {unlisted.uri}, which exists.")

    def how_to_cancel(self, job: str) -> str:
        region = f" --region {self._region}" if self._region else ""
        return f"aws sagemaker stop-transform-job{region} --transform-job-name {job}"

    def _environment(self) -> dict[str, str]:
        """Tell TorchServe the job's timeout, unless the model sets its own.

        A model from the Marketplace takes no variables, so one that may be such gets none.
        """
        try:
            model = self._call("describe_model", ModelName=self._request["ModelName"])
        except _SageMakerRefusal:
            return {}
        for container in (model.get("PrimaryContainer", {}), *model.get("Containers", ())):
            sets_its_own = _SERVER_TIMEOUT in container.get("Environment", {})
            if sets_its_own or "ModelPackageName" in container:
                return {}
        timeout = self._request["ModelClientConfig"]["InvocationsTimeoutInSeconds"]
        return {_SERVER_TIMEOUT: str(max(timeout, _SERVER_TIMEOUT_DEFAULT))}

    def _describe(self, name: str) -> Any:
        return self._call("describe_transform_job", TransformJobName=name)

    def _call(self, operation: str, **arguments: Any) -> Any:
        """One call. After an error the next gets a new client, with new credentials."""
        client, self._client = self._client, None
        try:
            client = client or self._connect()
            reply = getattr(client, operation)(**arguments)
        except exceptions.ClientError as error:
            raise _reply_error(error, self._credentials) from error
        except (StoreError, *TRANSIENT_ERRORS) as error:
            raise TransientError(describe(error)) from error
        except exceptions.BotoCoreError as error:
            raise configuration_error(error) from error
        self._client = client
        return reply

    def _connect(self) -> Any:
        session = boto3.Session()
        # Where there are none at all, the call says so.
        with suppress(FatalError):
            self._credentials = s3_credentials.own_credentials(session)
        client = aws_client("sagemaker", self._region, self._endpoint_url, 60, session)
        self._region = client.meta.region_name
        return client


@cache
def _api_shape(name: str) -> Any:
    return botocore.session.get_session().get_service_model("sagemaker").shape_for(name)


def _bucket_prefix(submission: CloudJobSpec) -> str:
    return f"s3://{uris.split(submission.folder)[0]}/"


def _match_outputs(
    submission: CloudJobSpec, entries: list[Entry]
) -> tuple[dict[str, Entry], list[str]]:
    """Each input's output file, and the files that cannot be told to belong to one input."""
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

    outputs, strays = {}, []
    for entry in entries:
        inputs = possible_inputs(entry.uri.removeprefix(submission.output).removesuffix(".out"))
        if len(inputs) == 1 and inputs[0] not in outputs and entry.uri.endswith(".out"):
            outputs[inputs[0]] = entry
        else:
            strays.append(entry.uri)
    return outputs, strays


def _probe(stores: Stores, uri: str) -> Entry | None:
    try:
        return stores.stat(uri)
    except StoreError as error:
        # So S3 reports a missing key to a caller who may list only some prefixes.
        if error.cause == "denied":
            return None
        raise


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


def _reply_error(error: exceptions.ClientError, credentials: Any) -> Exception:
    code, text, status = reply = AwsErrorReply.of(error)
    if code.startswith("ExpiredToken") and s3_credentials.have_lapsed(credentials, "ExpiredToken"):
        return TransientError(f"The credentials were not renewed. {code}: {text}")
    if error.operation_name in s3_credentials.TOKEN_OPERATIONS:
        meaning = s3_credentials.token_error(reply, None)
        return TransientError(str(meaning)) if isinstance(meaning, StoreError) else meaning
    if status >= 500 or status in (408, 429) or "Throttl" in code:
        return TransientError(f"{code}: {text}")
    return _SageMakerRefusal(code, text)
