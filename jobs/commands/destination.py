"""Where `report`, `compare` and `export` write, checked so that no output is damaged."""

from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from shardwork.connectors import uris
from shardwork.connectors.errors import SetupError, StoreError
from shardwork.connectors.parts import JOB
from shardwork.connectors.stores.client import Stores
from shardwork.jobs.output.reader import OutputReader, output_at
from shardwork.jobs.output.state import OutputFolder

REPORT = "report.html"
"""The default name of a report, in the output's state folder."""


class Destination(NamedTuple):
    """A URI to write to, and the stores that hold its credentials."""

    stores: Stores
    uri: str


def destination(location: str, *readers: OutputReader) -> Destination:
    """Resolve a location, and refuse one inside an output, where it would be read as a part."""
    target = output_at(location)
    storage = {key: way for reader in readers for key, way in reader.output.stores.storage.items()}
    stores, uri = replace(target.stores, storage=storage), target.uri
    for reader in readers:
        if uri == reader.output.own(REPORT):
            return Destination(stores, uri)
        if uris.holds(reader.output.uri, uri):
            raise SetupError(f"{uris.display(uri)} is inside the output. Choose another place.")
    for folder in (uri, uris.parent(uri)):
        with suppress(StoreError):
            if stores.stat(OutputFolder(stores, folder).own(JOB)):
                raise SetupError(f"{uris.display(folder)} is an output. Choose another place.")
    return Destination(stores, uri)


def page_destination(location: str, *readers: OutputReader) -> Destination:
    """Like `destination`, but also refuses to replace a file that is not HTML."""
    stores, uri = destination(location, *readers)
    if not uri.lower().endswith((".html", ".htm")) and stores.stat(uri):
        raise SetupError(
            f"--to: {uris.display(uri)} exists, and is not a page. Choose another name."
        )
    return Destination(stores, uri)
