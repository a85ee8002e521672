"""The `storage` section: how to reach the objects below each URL prefix."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import AfterValidator, Field, field_serializer, field_validator

from shardwork.connectors import uris
from shardwork.connectors.secrets import HIDDEN
from shardwork.connectors.stores.access import Access
from shardwork.inference.settings import Settings

_SETTINGS_BY_SCHEME = {
    "s3": ("anonymous", "requester_pays", "role_arn", "kms_key"),
    "gs": ("anonymous", "requester_pays"),
}
_FSSPEC_SETTINGS = ("options",)


class Storage(Settings):
    """One entry of `storage`."""

    anonymous: bool = Field(False, description="S3 and GCS: send no credentials.")
    requester_pays: bool | str = Field(
        False,
        union_mode="left_to_right",
        description="S3 and GCS: pay for the requests. For GCS it may be the project to bill.",
    )
    role_arn: str | None = Field(
        None,
        pattern=r"^arn:[\w-]+:iam::\d+:role/\S+$",
        description="S3: a role to assume with the default credentials.",
    )
    kms_key: str | None = Field(
        None, min_length=1, description="S3: the id or ARN of the KMS key for all that is written."
    )
    options: dict[str, Any] = Field(
        {}, repr=False, description="Other stores: arguments for fsspec. They are secrets."
    )

    @field_validator("options", mode="before")
    @classmethod
    def _without_hidden(cls, options: object) -> object:
        """A stored job has only a mark in their place."""
        return {} if options == HIDDEN else options

    @field_serializer("options", when_used="json")
    def _hide(self, options: dict[str, Any]) -> object:
        """Options may be any objects, such as Azure's credentials, and are never stored."""
        return HIDDEN if options else {}


def _check_entries(entries: dict[str, Storage]) -> dict[str, Storage]:
    seen: dict[str, str] = {}
    for given, entry in entries.items():
        prefix = _checked_prefix(given)
        if seen.setdefault(prefix, given) != given:
            raise ValueError(f"{seen[prefix]} and {given} are the same prefix")
        scheme = uris.scheme(prefix)
        allowed = _SETTINGS_BY_SCHEME.get(scheme, _FSSPEC_SETTINGS)
        used = [name for name, value in entry if value]
        if wrong := [name for name in used if name not in allowed]:
            raise ValueError(f"{given} has {wrong[0]}, but {scheme}:// takes {', '.join(allowed)}")
        if entry.anonymous and len(used) > 1:
            raise ValueError(f"{given} is anonymous, but {used[1]} needs credentials")
        if scheme == "s3" and isinstance(entry.requester_pays, str):
            raise ValueError(f"requester_pays of {given} must be true or false")
    return entries


def _checked_prefix(given: str) -> str:
    """The prefix as URIs are spelled. Refuses one that would be stored, or match nothing."""
    name = uris.redact(given)
    if uris.scheme(given) == "file":
        raise ValueError(f"{name} is not the start of a store's URLs, such as s3://bucket/")
    if name != given:
        raise ValueError(f"{name} has a password or a query. Put secrets in its options")
    if "${" in given or "*" in given:
        raise ValueError(f"{name} is taken literally, so it can have no variable or wildcard")
    return uris.prefix(given)


StorageByPrefix = Annotated[dict[str, Storage], AfterValidator(_check_entries)]


def access_by_prefix(entries: Mapping[str, Storage]) -> dict[str, Access]:
    """The section as `Stores` takes it."""
    return {uris.prefix(given): Access(**dict(entry)) for given, entry in entries.items()}
