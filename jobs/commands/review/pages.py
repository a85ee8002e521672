"""Renders and writes the HTML pages of `report` and `compare`."""

from datetime import UTC, datetime

import jinja2

from shardwork.connectors import uris
from shardwork.connectors.text import counted, money, storable
from shardwork.jobs.commands.destination import Destination


def write_page(template: str, destination: Destination, **values: object) -> str:
    """Render one of `templates/`, write it, and return its location for display."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("shardwork.jobs.commands.review"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "percent": percent,
        "counted": counted,
        "number": number,
        "money": money,
    }
    page = environment.get_template(template).render(now=datetime.now(UTC), **values)
    destination.stores.write(destination.uri, storable(page).encode())
    return uris.display(destination.uri)


def percent(share: float | None, format_spec: str = ".1f") -> str:
    return "none" if share is None else f"{100 * share:{format_spec}}%"


def number(value: float) -> str:
    """A number for display: whole if it is large, and otherwise with three digits."""
    return f"{value:,.0f}" if abs(value) >= 100 or value == int(value) else f"{value:.3g}"
