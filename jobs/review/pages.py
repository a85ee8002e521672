"""Fills a page's template, and stores the page."""

from datetime import UTC, datetime

import jinja2

from shardwork.connectors import uris
from shardwork.connectors.errors import SetupError
from shardwork.connectors.stores import Stores
from shardwork.connectors.text import counted, storable
from shardwork.jobs.review.landed import Landed

REPORT = "report.html"


def destination(name: str, *outputs: Landed) -> tuple[Stores, str]:
    """Where to write. A file among an output's parts would be read as one."""
    full = uris.absolute(name)
    uri = uris.public(full)
    for landed in outputs:
        is_report = uri == landed.output.own(REPORT)
        if uris.holds(landed.output.uri, uri) and not is_report:
            raise SetupError(f"{uris.shown(uri)} is inside the output. Choose another place.")
    return Stores().knowing(full), uri


def write_page(template: str, place: tuple[Stores, str], **values: object) -> str:
    pages = jinja2.Environment(
        loader=jinja2.PackageLoader("shardwork.jobs.review"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    pages.filters |= {"percent": percent, "counted": counted, "number": number}
    page = pages.get_template(template).render(now=datetime.now(UTC), **values)
    place[0].write(place[1], storable(page).encode())
    return uris.shown(place[1])


def percent(share: float | None, form: str = ".1f") -> str:
    return "none" if share is None else f"{100 * share:{form}}%"


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 or value == int(value) else f"{value:.3g}"
