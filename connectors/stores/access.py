"""How to reach the objects below a URL prefix: a job's `storage` setting, as drivers take it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Access:
    """What differs from a store's default credentials. The job's `Storage` describes each field."""

    anonymous: bool = False
    requester_pays: bool | str = False
    role_arn: str | None = None
    kms_key: str | None = None
    options: Mapping[str, Any] = field(default_factory=dict, repr=False, hash=False)


DEFAULT_ACCESS = Access()


def access_to(uri: str, by_prefix: Mapping[str, Access]) -> Access:
    """The entry with the longest prefix of a URI. A folder lies below its own prefix."""
    inside = uri + "/"
    longest = max(filter(inside.startswith, by_prefix), key=len, default=None)
    return DEFAULT_ACCESS if longest is None else by_prefix[longest]
