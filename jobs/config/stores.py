"""The stores as one job reaches them."""

from dataclasses import replace
from typing import Any

from pydantic import ValidationError

from shardwork.connectors import uris
from shardwork.connectors.errors import SetupError
from shardwork.connectors.stores.client import Stores
from shardwork.inference.settings import Settings
from shardwork.jobs.config.error_messages import explain
from shardwork.jobs.config.input import Location
from shardwork.jobs.config.job import Job
from shardwork.jobs.config.storage import StorageByPrefix, access_by_prefix


def stores_for(job: Job, stores: Stores) -> Stores:
    """`stores` with the job's limits and `storage`, and with the secrets in its URLs."""
    places = [*job.input.uri, job.input.media_root or "", job.output, *job.paths.values()]
    return replace(
        stores,
        outage_timeout=job.limits.outage_timeout,
        private=tuple(place for place in places if uris.secrets(place)),
        storage=access_by_prefix(job.storage),
    )


class OutputSettings(Settings):
    """The part of a job that a command needs to reach its output."""

    output: Location
    storage: StorageByPrefix = {}  # noqa: RUF012

    @classmethod
    def of(cls, settings: dict[str, Any], name: str) -> "OutputSettings":
        """Validate them. `name` is where they are from."""
        if isinstance(output := settings.get("output"), dict):
            settings = settings | {"output": output.get("uri")}
        try:
            return cls.model_validate(settings)
        except ValidationError as error:
            lines = (f"{name}: {line}" for line in explain(error, settings))
            raise SetupError("\n".join(lines)) from None
