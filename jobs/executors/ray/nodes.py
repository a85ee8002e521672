"""A Ray cluster's nodes: what they have, and whether they can run a job."""

import os
import re
from typing import Any

import ray
from ray.exceptions import GetTimeoutError, RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from shardwork.connectors.errors import SetupError
from shardwork.jobs.executors.requirements import NodeRequirements
from shardwork.jobs.executors.sizing import Node

_MAX_PROBED_NODES = 8
_PROBE_SECONDS = 300


def nodes() -> list[Node]:
    return list(map(_resources, _alive()))


def here() -> str:
    """The id of this process's node."""
    return ray.get_runtime_context().get_node_id()


def started_here() -> bool:
    """Whether this process's `ray.init` started the cluster, so that no node will ever join it."""
    # Ray names a session's folder after the time and the process that started it.
    session = rf"session_[\d_-]+_{os.getpid()}\b"
    alive = _alive()
    return len(alive) == 1 and bool(re.search(session, alive[0].get("RayletSocketName", "")))


def on_node(node: str) -> NodeAffinitySchedulingStrategy:
    return NodeAffinitySchedulingStrategy(node, soft=False)


def avoid_idle_head() -> dict[str, str]:
    """A label selector that keeps work which reserves nothing away from a head with no CPUs."""
    is_idle = any(node["NodeID"] == here() and not _takes_work(node) for node in _alive())
    return {"ray.io/node-id": f"!{here()}"} if is_idle else {}


def probe(requirements: NodeRequirements) -> None:
    """Raise SetupError if another node cannot run the job. One of each shape is tried first."""
    others = [node for node in _alive() if node["NodeID"] != here() and _takes_work(node)]
    by_shape = {_resources(node)[:2]: node for node in others}
    by_id = {node["NodeID"]: node for node in [*by_shape.values(), *others]}
    task: Any = ray.remote(_find_problem)
    probes = [
        (node, task.options(num_cpus=0, scheduling_strategy=on_node(id)).remote(requirements))
        for id, node in list(by_id.items())[:_MAX_PROBED_NODES]
    ]
    for node, answer in probes:
        try:
            problem = ray.get(answer, timeout=_PROBE_SECONDS)
        except (GetTimeoutError, RayError) as error:
            last_line = str(error).strip().rpartition("\n")[2]
            if "No module named" not in last_line:
                # A node that has gone, or is still starting, proves nothing.
                continue
            problem = (
                f"Shardwork or one of its dependencies is not installed ({last_line}). Install it "
                "on every node, or send it along with `shardwork submit`."
            )
        if problem:
            raise SetupError(f"On the node {node['NodeManagerHostname']}: {problem}")


def _find_problem(requirements: NodeRequirements) -> str | None:
    try:
        requirements.check_files()
        requirements.check_packages()
    except SetupError as error:
        return str(error)
    return None


def _alive() -> list[dict[str, Any]]:
    return [node for node in ray.nodes() if node["Alive"]]


def _resources(node: dict[str, Any]) -> Node:
    has = node["Resources"]
    return Node(has.get("CPU", 0), has.get("GPU", 0), has.get("memory", 0))


def _takes_work(node: dict[str, Any]) -> bool:
    resources = _resources(node)
    return bool(resources.cpus or resources.gpus)
