"""Keeps what a preprocessor has decoded and a shard cannot hold, in the run's own folder."""

import uuid
from collections.abc import Callable
from functools import partial

from shardwork.connectors.errors import FatalError, StoreError
from shardwork.connectors.stores.confirming import confirming
from shardwork.jobs.messages import RunContext


class UnitSpill:
    """The `Spill` of one unit. The driver deletes its objects when it commits the unit."""

    def __init__(self, context: RunContext, unit: str) -> None:
        self.uris: list[str] = []
        self._stores = confirming(context.output.stores)
        self._prefix = f"{context.staging}/spill-{unit}-{uuid.uuid4().hex}"

    def __call__(self, data: bytes) -> Callable[[], bytes]:
        uri = f"{self._prefix}-{len(self.uris)}"
        try:
            self._stores.write(uri, data)
        except StoreError as error:
            # It is no fault of the row that is being decoded.
            raise FatalError(f"Decoded media cannot be kept beside the output. {error}") from error
        self.uris.append(uri)
        return partial(self._stores.read, uri)
