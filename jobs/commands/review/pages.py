"""Fills a page's template, and stores the page."""

from contextlib import suppress
from datetime import UTC, datetime

import jinja2

from shardwork.connectors import uris
from shardwork.connectors.errors import SetupError, StoreError
from shardwork.connectors.parts import JOB
from shardwork.connectors.stores.client import Stores
from shardwork.connectors.text import counted, storable
from shardwork.jobs.output.reader import OutputReader
from shardwork.jobs.output.state import Output

REPORT = "report.html"


def destination(name: str, *outputs: OutputReader) -> tuple[Stores, str]:
    """Where to write. A file among an output's parts would be read as one."""
    full = uris.absolute(name)
    uri = uris.redact(full)
    stores = Stores().with_credentials(full)
    for landed in outputs:
        if uri == landed.output.own(REPORT):
            return stores, uri
        if uris.holds(landed.output.uri, uri):
            raise SetupError(f"{uris.display(uri)} is inside the output. Choose another place.")
    for folder in (uri, uris.parent(uri)):
        with suppress(StoreError):
            if stores.stat(Output(stores, folder).own(JOB)):
                raise SetupError(f"{uris.display(folder)} is an output. Choose another place.")
    return stores, uri


def page_destination(name: str, *outputs: OutputReader) -> tuple[Stores, str]:
    stores, uri = destination(name, *outputs)
    if not uri.lower().endswith((".html", ".htm")) and stores.stat(uri):
        raise SetupError(
            f"--to: {uris.display(uri)} exists, and is not a page. Choose another name."
        )
    return stores, uri


def write_page(template: str, place: tuple[Stores, str], **values: object) -> str:
    pages = jinja2.Environment(
        loader=jinja2.PackageLoader("shardwork.jobs.commands.review"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    pages.filters |= {"percent": percent, "counted": counted, "number": number}
    page = pages.get_template(template).render(now=datetime.now(UTC), **values)
    place[0].write(place[1], storable(page).encode())
    return uris.display(place[1])


def percent(share: float | None, form: str = ".1f") -> str:
    return "none" if share is None else f"{100 * share:{form}}%"


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 or value == int(value) else f"{value:.3g}"
