"""SageMaker's real-time and serverless endpoints, through boto3."""

import asyncio
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import Any, NamedTuple

import boto3
from botocore import exceptions
from botocore.config import Config
from urllib3.exceptions import HTTPError

from shardwork.connectors.endpoints.calls import (
    Call,
    CallError,
    ErrorKind,
    Renewal,
    excerpt,
    kind_of_status,
    too_long,
    wait_asked,
)
from shardwork.connectors.errors import FatalError, SetupError, describe
from shardwork.connectors.ratelimit.coordinator import MAX_WORKER_CONCURRENCY

TRANSIENT_ERRORS = (
    exceptions.ConnectionError,
    exceptions.HTTPClientError,
    exceptions.IncompleteReadError,
    exceptions.CredentialRetrievalError,
    HTTPError,
)


class Target(NamedTuple):
    region: str | None
    endpoint_url: str | None
    arguments: Mapping[str, str]
    """For InvokeEndpoint, beside the body and its type."""

    def connect(self, timeout: float = 70) -> Any:
        return aws_client("sagemaker-runtime", self.region, self.endpoint_url, timeout)


def aws_client(service: str, region: str | None, endpoint_url: str | None, timeout: float) -> Any:
    # botocore's own retries would pass by the quota, and hide the throttles.
    config = Config(
        retries={"total_max_attempts": 1, "mode": "standard"},
        connect_timeout=10,
        read_timeout=timeout,
        max_pool_connections=MAX_WORKER_CONCURRENCY,
    )
    try:
        return boto3.Session().client(service, region, endpoint_url=endpoint_url, config=config)
    except exceptions.NoRegionError:
        raise SetupError("backend.region is missing, and AWS has no default here.") from None
    except exceptions.InvalidRegionError as error:
        raise SetupError(f"backend.region: {error}") from None
    except exceptions.BotoCoreError as error:
        raise no_credentials(error) from None


class SageMakerClient:
    def __init__(self, target: Target, timeout: float, max_bytes: int, secrets: list[str]) -> None:
        self.secrets = secrets
        self._target, self._timeout, self._max_bytes = target, timeout, max_bytes
        self._client = target.connect(timeout)
        self._renewal = Renewal()
        self._threads = ThreadPoolExecutor(MAX_WORKER_CONCURRENCY)

    async def send(self, call: Call) -> bytes:
        generation, loop = self._renewal.generation, asyncio.get_running_loop()
        try:
            body = await loop.run_in_executor(self._threads, self._invoke, self._client, call)
        except exceptions.ClientError as error:
            raise self._sorted(error.response, generation) from None
        except exceptions.ReadTimeoutError:
            raise TimeoutError from None
        except TRANSIENT_ERRORS as error:
            raise CallError("unavailable", excerpt(describe(error), self.secrets)) from None
        except exceptions.BotoCoreError as error:
            raise no_credentials(error) from None
        self._renewal.accepted(generation)
        if len(body) > self._max_bytes:
            raise too_long(self._max_bytes)
        return body

    async def close(self) -> None:
        self._threads.shutdown(wait=False)

    def _invoke(self, client: Any, call: Call) -> bytes:
        arguments = {"Body": call.body, "ContentType": call.content_type, **self._target.arguments}
        body = bytearray()
        with closing(client.invoke_endpoint(**arguments)["Body"]) as stream:
            # Read to its end, where botocore checks the length.
            while len(body) <= self._max_bytes and (chunk := stream.read(1 << 20)):
                body += chunk
        return bytes(body)

    def _sorted(self, reply: Mapping[str, Any], generation: int) -> Exception:
        code, text = reply["Error"].get("Code", ""), reply["Error"].get("Message") or ""
        about = reply["ResponseMetadata"]
        status, original = about["HTTPStatusCode"], reply.get("OriginalStatusCode")
        if code == "ModelError":
            text = f"status {original} from the container: {reply.get('OriginalMessage') or text}"
        message = f"{code}: {excerpt(text, self.secrets)}"
        if code in ("ExpiredTokenException", "ExpiredToken"):
            if self._renewal.is_due(generation, f"Renew the AWS credentials. {message}"):
                self._client = self._target.connect(self._timeout)
            return CallError("throttled", message)
        if not (kind := _kind(code, text, status, original)):
            name = self._target.arguments["EndpointName"]
            return FatalError(f"The SageMaker endpoint {name} takes no request. {message}")
        crowded = kind in ("throttled", "timeout") or status == 503
        return CallError(kind, message, wait_asked(about["HTTPHeaders"]) if crowded else 0, crowded)


def _kind(code: str, text: str, status: int, original: int | None) -> ErrorKind | None:
    """By the code first, since a throttle comes as a 400 and every container's fault as a 424."""
    if code == "ModelError":
        if original in (429, 503):
            return "throttled"
        if original == 0:
            return "timeout"
        if original and 400 <= original < 500:
            return "too_large" if original == 413 else "rejected"
        return "unavailable" if original in (502, 504) else "model_error"
    if code in ("ThrottlingException", "ModelNotReadyException") or "no capacity" in text.lower():
        return "throttled"
    if code.startswith("Validation") and "'body'" in text and "length" in text:
        return "too_large"
    # Any other 400 with a code is about the endpoint's name or the credentials.
    return None if status == 400 and not code.isdigit() else kind_of_status(status)


def no_credentials(error: Exception) -> FatalError:
    return FatalError(f"{error}. Check the AWS credentials and settings.")
