"""The GCS driver does not depend on the SDK's private session."""

from google.cloud import storage

from shardwork.connectors.stores.gcs import GcsDriver


def test_an_sdk_without_the_session_attribute_still_reads(gcs, monkeypatch):
    gcs.put("a", b"text")
    with monkeypatch.context() as patch:
        patch.setattr(storage.Client, "_http", property(lambda client: client.renamed))
        driver = GcsDriver()
    assert driver.read(f"{gcs.uri}/a", 0, None) == b"text"
