"""The credentials of an S3 client, and what a failure to get them means."""

import re
from functools import partial
from typing import Any

import boto3
import botocore.session
from botocore import credentials, exceptions
from botocore.config import Config

from shardwork.connectors.aws import AwsErrorReply
from shardwork.connectors.errors import FatalError, StoreError
from shardwork.connectors.stores.driver import is_transient_status
from shardwork.connectors.stores.metadata_server import ec2_endpoint, ec2_may_have_credentials

TOKEN_OPERATIONS = {"AssumeRole", "AssumeRoleWithWebIdentity", "CreateToken", "GetRoleCredentials"}
"""The calls to STS and SSO that botocore makes on the way to a request."""

# STS sends these with a status of 400.
_TRANSIENT_CODES = {"Throttling", "ThrottlingException", "IDPCommunicationError"}
_FROM_INSTANCE = credentials.InstanceMetadataProvider.METHOD
_FROM_CONTAINER = credentials.ContainerProvider.METHOD

# The metadata servers that have given this process credentials, and so cannot be absent.
_known_servers: set[str | None] = set()


def own_credentials(session: Any) -> Any:
    """The credentials of boto3's usual chain. Raises if it has none, or none just now."""
    found = session.get_credentials()
    if found and found.method != _FROM_INSTANCE:
        return found
    setting = botocore.session.get_session().get_config_variable
    server = ec2_endpoint(
        setting("ec2_metadata_service_endpoint"), setting("ec2_metadata_service_endpoint_mode")
    )
    if found:
        _known_servers.add(server)
        return found
    if server and (server in _known_servers or ec2_may_have_credentials(server)):
        raise StoreError("unavailable", "The instance's metadata server gives no credentials.")
    raise FatalError(
        "Unable to locate credentials. Set AWS credentials or, for a public bucket, "
        "`anonymous: true` for its prefix in the job's `storage`."
    )


def with_role(session: Any, role_arn: str, config: Config) -> Any:
    """A session that assumes a role with another's credentials, and again before it expires."""
    fetcher = credentials.AssumeRoleCredentialFetcher(
        partial(session.client, config=config),
        session.get_credentials(),
        role_arn,
        {"RoleSessionName": "shardwork"},
    )
    assumed = credentials.DeferredRefreshableCredentials(fetcher.fetch_credentials, "assume-role")
    core = botocore.session.get_session()
    core.register_component("credential_provider", _Given(assumed))
    return boto3.Session(botocore_session=core)


class _Given:
    """A credential provider that has its answer already."""

    def __init__(self, given: Any) -> None:
        self._given = given

    def load_credentials(self) -> Any:
        return self._given


def have_lapsed(own: Any, code: str) -> bool:
    """Whether an error with this code came of credentials that a server has failed to renew.

    botocore goes on signing with them, and does not ask the server again for a minute or more.
    """
    if not isinstance(own, credentials.RefreshableCredentials) or own.method == "env":
        return False
    return code in ("ExpiredToken", "TokenRefreshRequired") or bool(own.refresh_needed(0))


def token_error(reply: AwsErrorReply, role_arn: str | None) -> Exception:
    """What an error of one of TOKEN_OPERATIONS means. It says nothing about any object."""
    detail = f"{reply.code}: {reply.message}".rstrip(". :")
    if is_transient_status(reply.status) or reply.code in _TRANSIENT_CODES:
        return StoreError("unavailable", f"The token server is failing. {detail}")
    if role_arn:
        return FatalError(
            f"{role_arn} cannot be assumed. {detail}. Check `role_arn` in the job's `storage`, "
            "and the role's trust policy."
        )
    return FatalError(f"{detail}. Check the AWS credentials and settings.")


def is_server_failing(error: exceptions.BotoCoreError) -> bool:
    """Whether an instance's or a container's credential server has failed, and not refused."""
    if error.kwargs.get("provider") not in (_FROM_INSTANCE, _FROM_CONTAINER):
        return False
    status = re.search(r"non 200 response \(?(\d+)", str(error))
    return not status or is_transient_status(int(status[1]))
