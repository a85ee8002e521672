"""Looks at a cluster's nodes: what they have, whether they can run a job, and when more come."""

import logging
import time
from collections.abc import Callable
from typing import Any

import ray
from ray.exceptions import GetTimeoutError, RayError
from ray.util.placement_group import placement_group, remove_placement_group

from shardwork.connectors.errors import FatalError, SetupError
from shardwork.jobs.executors.ray.coordinator import on_node
from shardwork.jobs.executors.requirements import NodeRequirements
from shardwork.jobs.executors.sizing import InsufficientResources, Node

_MOST_PROBED = 8
_PROBE_SECONDS = 300

_log = logging.getLogger(__name__)


def nodes() -> list[Node]:
    return [_node(found) for found in ray.nodes() if found["Alive"]]


def here() -> str:
    return ray.get_runtime_context().get_node_id()


def off_idle_head() -> dict[str, str]:
    """A label selector that keeps work which reserves nothing away from a head with no CPUs."""
    alive = [found for found in ray.nodes() if found["Alive"]]
    idle = any(found["NodeID"] == here() and not _works(found) for found in alive)
    return {"ray.io/node-id": f"!{here()}"} if idle else {}


def wait_for_room(short: Callable[[], InsufficientResources | None], outage_timeout: float) -> None:
    """Until `short` finds nothing missing. A pending placement group tells the autoscaler what."""
    deadline, asked, group = time.monotonic() + outage_timeout, None, None
    try:
        while shortfall := short():
            if time.monotonic() > deadline:
                raise FatalError(
                    f"The cluster did not grow in {outage_timeout:g} s (limits.cluster_timeout). "
                    f"{shortfall}"
                )
            if shortfall.bundles != asked:
                if group:
                    remove_placement_group(group)
                asked, group = shortfall.bundles, placement_group(shortfall.bundles)
            _log.info("Waiting for the cluster to grow. %s", shortfall.need)
            time.sleep(1)
    finally:
        if group:
            remove_placement_group(group)


def probe(needs: NodeRequirements) -> None:
    """Raises SetupError if another node cannot run the job. One of each shape is tried first."""
    others = [n for n in ray.nodes() if n["Alive"] and n["NodeID"] != here() and _works(n)]
    shapes = {_node(found)[:2]: found for found in others}
    chosen = {found["NodeID"]: found for found in [*shapes.values(), *others]}
    task: Any = ray.remote(_problem)
    asked = [
        (found, task.options(num_cpus=0, scheduling_strategy=on_node(node)).remote(needs))
        for node, found in list(chosen.items())[:_MOST_PROBED]
    ]
    for found, answer in asked:
        try:
            problem = ray.get(answer, timeout=_PROBE_SECONDS)
        except (GetTimeoutError, RayError) as error:
            # A node that has gone, or is still starting, proves nothing.
            if "No module named" not in (last := str(error).strip().rpartition("\n")[2]):
                continue
            problem = (
                f"Shardwork or one of its dependencies is not installed ({last}). Install it on "
                "every node, or send it along with `shardwork submit`."
            )
        if problem:
            raise SetupError(f"On the node {found['NodeManagerHostname']}: {problem}")


def _problem(needs: NodeRequirements) -> str | None:
    try:
        needs.check_files()
        needs.check_packages()
    except SetupError as error:
        return str(error)
    return None


def _node(found: dict[str, Any]) -> Node:
    has = found["Resources"]
    return Node(has.get("CPU", 0), has.get("GPU", 0), has.get("memory", 0))


def _works(found: dict[str, Any]) -> bool:
    return any(_node(found)[:2])
