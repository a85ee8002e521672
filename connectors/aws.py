"""The error handling that the boto3 clients (S3, SageMaker endpoints, Batch Transform) share.

Each client has its own table of what a code or a status means.
"""

from typing import NamedTuple

from botocore import exceptions
from urllib3.exceptions import HTTPError

from shardwork.connectors.errors import FatalError

NETWORK_ERRORS = (
    exceptions.ConnectionError,
    exceptions.HTTPClientError,
    exceptions.IncompleteReadError,
    HTTPError,
)
"""Failures to get a complete reply. They are transient for every service."""


class AwsErrorReply(NamedTuple):
    """The error with which an AWS service has replied."""

    code: str
    message: str
    status: int

    @classmethod
    def of(cls, error: exceptions.ClientError) -> "AwsErrorReply":
        details = error.response["Error"]
        status = error.response["ResponseMetadata"]["HTTPStatusCode"]
        return cls(details.get("Code") or "", details.get("Message") or "", status)


def configuration_error(error: Exception) -> FatalError:
    """The error to raise for any other `BotoCoreError`, such as missing credentials."""
    return FatalError(f"{error}. Check the AWS credentials and settings.")
