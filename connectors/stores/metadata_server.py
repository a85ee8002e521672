"""Tells a cloud's metadata server that is failing from a machine that has none.

Both SDKs report either as absent credentials, so it is asked again once they have found none.
"""

import os
import re
from collections.abc import Mapping
from typing import NamedTuple

import urllib3

from shardwork.connectors.stores.driver import is_transient_status

_ADDRESS = "169.254.169.254"
_IPV6_ADDRESS = "[fd00:ec2::254]"
_ROLE_NAME = re.compile(r"[\w+=,.@-]+")
_NO_SERVER = 0
_NO_REPLY = 504


class _Reply(NamedTuple):
    """The server's reply, or a status that stands for none."""

    status: int
    text: str = ""
    headers: Mapping[str, str] = {}


def ec2_endpoint(configured: str | None, mode: str | None) -> str | None:
    """The URL of EC2's metadata server, from botocore's two settings. None if it is disabled."""
    if os.environ.get("AWS_EC2_METADATA_DISABLED", "").lower() == "true":
        return None
    address = _IPV6_ADDRESS if (mode or "").lower() == "ipv6" else _ADDRESS
    return (configured or f"http://{address}").rstrip("/")


def ec2_may_have_credentials(endpoint: str) -> bool:
    """Whether EC2's metadata server is failing, or has a role's credentials by now."""
    lifetime = {"x-aws-ec2-metadata-token-ttl-seconds": "60"}
    token = _ask("PUT", f"{endpoint}/latest/api/token", lifetime)
    if token.status == _NO_SERVER:
        return False
    # A container past the hop limit never gets this reply, though the server is well.
    if token.status != _NO_REPLY and is_transient_status(token.status):
        return True
    has_token = token.status == 200 and token.text.isprintable()
    headers = {"x-aws-ec2-metadata-token": token.text} if has_token else {}
    roles = f"{endpoint}/latest/meta-data/iam/security-credentials/"
    reply = _ask("GET", roles, headers)
    if reply.status == 200 and _ROLE_NAME.fullmatch(reply.text):
        reply = _ask("GET", roles + reply.text, headers)
    return is_transient_status(reply.status) or '"AccessKeyId"' in reply.text


def gce_may_have_credentials() -> bool:
    """Whether Google's metadata server is failing, or answers by now."""
    if os.environ.get("NO_GCE_CHECK") == "true":
        return False
    address = os.environ.get("GCE_METADATA_IP", _ADDRESS)
    reply = _ask("GET", f"http://{address}", {"Metadata-Flavor": "Google"})
    return is_transient_status(reply.status) or reply.headers.get("Metadata-Flavor") == "Google"


def _ask(method: str, url: str, headers: dict[str, str]) -> _Reply:
    """One request, and not through a proxy, whose errors would pass for the server's."""
    try:
        reply = urllib3.request(method, url, headers=headers, timeout=1, retries=False)
    except (urllib3.exceptions.ReadTimeoutError, urllib3.exceptions.ProtocolError):
        return _Reply(_NO_REPLY)
    except urllib3.exceptions.HTTPError:
        return _Reply(_NO_SERVER)
    return _Reply(reply.status, reply.data.decode("ascii", "ignore").strip(), reply.headers)
