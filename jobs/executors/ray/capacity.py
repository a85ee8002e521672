"""Waits for a cluster that is growing."""

import logging
import time
from collections.abc import Callable

from shardwork.connectors.errors import FatalError
from shardwork.jobs.executors.sizing import InsufficientResources

Bundles = list[dict[str, float]]

_log = logging.getLogger(__name__)


def wait_for_capacity(
    lacking: Callable[[], InsufficientResources | None],
    timeout: float,
    request: Callable[[Bundles], None],
) -> None:
    """Wait until nothing is lacking. `request` tells the autoscaler what is, or that nothing is."""
    deadline = time.monotonic() + timeout
    requested: Bundles = []
    try:
        while shortage := lacking():
            if time.monotonic() > deadline:
                raise FatalError(
                    f"The cluster did not grow in {timeout:g} s (limits.cluster_timeout). "
                    f"{shortage}"
                )
            if shortage.bundles != requested:
                request(requested := shortage.bundles)
            _log.info("Waiting for the cluster to grow. %s", shortage.need)
            time.sleep(1)
    finally:
        if requested:
            request([])
