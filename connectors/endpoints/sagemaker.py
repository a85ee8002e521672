"""The client for SageMaker's real-time and serverless endpoints, through boto3."""

import asyncio
import re
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from typing import Any, NamedTuple

import boto3
from botocore import exceptions
from botocore.config import Config

from shardwork.connectors.aws import NETWORK_ERRORS, AwsErrorReply, configuration_error
from shardwork.connectors.endpoints.calls import (
    MAX_WORKER_CONCURRENCY,
    AccessError,
    Call,
    CallError,
    EndpointReply,
    ErrorKind,
    excerpt,
    kind_of_status,
    parse_retry_after,
    proxy_refusal,
    reply_too_long,
    says_too_long,
)
from shardwork.connectors.errors import FatalError, SetupError, StoreError, describe
from shardwork.connectors.stores import s3_credentials

TRANSIENT_ERRORS = (*NETWORK_ERRORS, exceptions.CredentialRetrievalError)
_NOT_SENT = (exceptions.ConnectionError, exceptions.CredentialRetrievalError)

# A real-time endpoint's wording, and a serverless one's.
_TOO_LARGE = re.compile(r"'body'.*length|oversize body", re.DOTALL)
_TUNNEL_REFUSED = re.compile(r"Tunnel connection failed: 40[37][^']*")


class SageMakerTarget(NamedTuple):
    """A SageMaker endpoint, and where to reach it."""

    region: str | None
    endpoint_url: str | None
    arguments: Mapping[str, str]
    """The arguments of InvokeEndpoint, other than the body and its type."""

    def connect(self, timeout: float = 70) -> "SignedClient":
        """Create a boto3 client. Raises CallError while the server of its credentials fails."""
        credentials = None
        try:
            session = boto3.Session()
            # Where there are none at all, the first call says so.
            with suppress(FatalError):
                credentials = s3_credentials.own_credentials(session)
        except (StoreError, *TRANSIENT_ERRORS) as error:
            raise CallError("unavailable", excerpt(str(error), [])) from None
        except exceptions.BotoCoreError as error:
            raise configuration_error(error) from None
        client = aws_client("sagemaker-runtime", self.region, self.endpoint_url, timeout, session)
        return SignedClient(client, credentials)


class SignedClient(NamedTuple):
    """A boto3 client, and the credentials that it signs with."""

    client: Any
    credentials: Any


def aws_client(
    service: str, region: str | None, endpoint_url: str | None, timeout: float, session: Any = None
) -> Any:
    """Create a boto3 client that never retries."""
    # botocore's own retries would bypass the rate limit, and hide the throttles.
    config = Config(
        retries={"total_max_attempts": 1, "mode": "standard"},
        connect_timeout=10,
        read_timeout=timeout,
        max_pool_connections=MAX_WORKER_CONCURRENCY,
    )
    try:
        session = session or boto3.Session()
        return session.client(service, region, endpoint_url=endpoint_url, config=config)
    except exceptions.NoRegionError:
        raise SetupError("backend.region is missing, and no default AWS region is set.") from None
    except exceptions.InvalidRegionError as error:
        raise SetupError(f"backend.region: {error}") from None
    except exceptions.BotoCoreError as error:
        raise configuration_error(error) from None


class SageMakerClient:
    """A client that calls InvokeEndpoint from a pool of threads."""

    def __init__(
        self, target: SageMakerTarget, timeout: float, max_bytes: int, secrets: list[str]
    ) -> None:
        self.secrets = secrets
        self._target = target
        self._timeout = timeout
        self._max_bytes = max_bytes
        self._connection: SignedClient | None = None
        self._connecting = asyncio.Lock()
        self._is_renewed = False
        self._threads = ThreadPoolExecutor(MAX_WORKER_CONCURRENCY)

    async def send(self, call: Call) -> EndpointReply:
        async with self._connecting:
            if not self._connection:
                self._connection = await asyncio.to_thread(self._target.connect, self._timeout)
            connection = self._connection
        loop = asyncio.get_running_loop()
        try:
            body = await loop.run_in_executor(self._threads, self._invoke, connection.client, call)
        except exceptions.ClientError as error:
            raise self._translate(error, connection) from None
        except exceptions.ReadTimeoutError:
            raise TimeoutError from None
        except TRANSIENT_ERRORS as error:
            if refusal := _TUNNEL_REFUSED.search(str(error.__context__)):
                raise proxy_refusal(refusal[0]) from None
            failure = CallError("unavailable", excerpt(describe(error), self.secrets))
            raise (failure if isinstance(error, _NOT_SENT) else failure.after_sending()) from None
        except exceptions.BotoCoreError as error:
            raise configuration_error(error) from None
        if connection is self._connection:
            self._is_renewed = False
        if len(body) > self._max_bytes:
            raise reply_too_long(self._max_bytes)
        return EndpointReply(body)

    async def close(self) -> None:
        self._threads.shutdown(wait=False)

    def _invoke(self, client: Any, call: Call) -> bytes:
        arguments = {"Body": call.body, "ContentType": call.content_type, **self._target.arguments}
        body = bytearray()
        with closing(client.invoke_endpoint(**arguments)["Body"]) as stream:
            # Read to its end, where botocore checks the length.
            while len(body) <= self._max_bytes:
                chunk = stream.read(1 << 20)
                if not chunk:
                    break
                body += chunk
        return bytes(body)

    def _translate(self, error: exceptions.ClientError, connection: SignedClient) -> CallError:
        """The error to raise for an error reply. Expired credentials are renewed here."""
        code, text, status = AwsErrorReply.of(error)
        container_status = error.response.get("OriginalStatusCode")
        if code == "ModelError":
            text = error.response.get("OriginalMessage") or text
            text = f"status {container_status} from the container: {text}"
        message = f"{code}: {excerpt(text, self.secrets)}"
        if code in ("ExpiredTokenException", "ExpiredToken"):
            has_lapsed = s3_credentials.have_lapsed(connection.credentials, "ExpiredToken")
            # Those that no server renews are read again once, until they have been accepted.
            if connection is self._connection and (has_lapsed or not self._is_renewed):
                self._is_renewed = True
                self._connection = None
            if has_lapsed:
                return CallError("unavailable", f"The credentials were not renewed. {message}")
            return AccessError("Renew the AWS credentials.", message)
        if error.operation_name in s3_credentials.TOKEN_OPERATIONS:
            if isinstance(s3_credentials.token_error(AwsErrorReply.of(error), None), StoreError):
                return CallError("unavailable", f"The token server is failing. {message}")
            return AccessError("Check the AWS credentials and settings.", message)
        # The code comes first: a throttle has status 400, and every error of the container 424.
        if code == "ModelError":
            kind: ErrorKind | None = _container_error_kind(container_status, text)
        else:
            kind = _service_error_kind(code, text, status)
        if not kind:
            name = self._target.arguments["EndpointName"]
            return AccessError(f"The SageMaker endpoint {name} accepts no request.", message)
        if kind in ("throttled", "timeout") or status == 503:
            headers = error.response["ResponseMetadata"]["HTTPHeaders"]
            return CallError(kind, message, parse_retry_after(headers), overloaded=True)
        return CallError(kind, message)


def _container_error_kind(status: int | None, text: str) -> ErrorKind:
    """Classify a ModelError by the status with which the model's container replied."""
    if says_too_long(text.encode(errors="replace")):
        return "too_large"
    if status in (429, 503):
        return "throttled"
    if status == 0:
        return "timeout"
    if status and 400 <= status < 500:
        return "too_large" if status == 413 else "rejected"
    return "unavailable" if status in (502, 504) else "model_error"


def _service_error_kind(code: str, text: str, status: int) -> ErrorKind | None:
    """Classify an error of SageMaker itself. None for an `AccessError`."""
    if code in ("ThrottlingException", "ModelNotReadyException") or "no capacity" in text.lower():
        return "throttled"
    if code.startswith("Validation") and _TOO_LARGE.search(text):
        return "too_large"
    # Any other 400 with a code is about the endpoint's name or the credentials.
    if status == 400 and not code.isdigit():
        return None
    return kind_of_status(status)
