"""Secrets in URLs."""

import pytest

from shardwork.connectors import uris


@pytest.mark.parametrize(
    ("private", "public"),
    [
        ("sftp://ann:p@ss@host/a.wav", "sftp://ann@host/a.wav"),
        ("https://host:8443/a.wav?sig=1", "https://host:8443/a.wav"),
        ("s3://bucket/why?.wav", "s3://bucket/why?.wav"),
    ],
)
def test_secrets_leave_a_url_and_come_back(private, public):
    assert uris.redact(private) == public
    assert uris.with_secrets(public, [private]) == private
    assert uris.with_secrets("sftp://ann@other/a.wav", [private]) == "sftp://ann@other/a.wav"
