"""The stores as one job reaches them."""

from dataclasses import replace

from shardwork.connectors import uris
from shardwork.connectors.stores.client import Stores
from shardwork.jobs.config.job import Job


def stores_for(job: Job, stores: Stores) -> Stores:
    """`stores` with the job's limits, and with the secrets in its URLs."""
    places = [*job.input.uri, job.output, *job.backend.paths().values()]
    private = tuple(place for place in places if uris.secrets(place))
    return replace(stores, outage_timeout=job.limits.outage_timeout, private=private)
