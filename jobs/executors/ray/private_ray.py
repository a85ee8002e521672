"""Starts a Ray for this process alone. This is the only use of Ray's private names."""

import logging
import os
import pkgutil
from subprocess import Popen
from typing import Any

import ray

_ENVIRONMENT = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
_VITAL = ("gcs_server", "raylet")

_log = logging.getLogger(__name__)


def start_private_ray() -> dict[str, Popen[bytes]]:
    """Start a Ray that listens on loopback only, and probes no cloud's metadata address.

    Ray has no argument for either. A release that lacks one of the names below still starts.
    Returns, by name, the processes that it cannot do without.
    """

    def replace(path: str, value: Any) -> bool:
        owner_path, _, name = path.rpartition(".")
        try:
            owner = pkgutil.resolve_name(owner_path)
            getattr(owner, name)
        except (ImportError, AttributeError):
            return False
        setattr(owner, name, value)
        return True

    def skip(*args: Any, **kwargs: Any) -> None:
        pass

    # Ray reads this switch from the environment only once, at import.
    if not replace("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False):
        _warn("may listen on every network interface")
    # Even with the dashboard off, this starts the usage process, which does the probing.
    if not replace("ray._private.node.Node.start_api_server", skip):
        _warn("may probe the clouds' metadata addresses")
    # One machine has no use for the autoscaler or the metrics agent, at a second each.
    replace("ray._private.node.Node.start_monitor", skip)
    replace("ray._private.utils.get_dashboard_dependency_error", ImportError)
    os.environ.update(_ENVIRONMENT)
    ray.init("local", include_dashboard=False, _system_config={"enable_metrics_collection": False})
    try:
        processes = pkgutil.resolve_name("ray._private.worker._global_node.all_processes")
        return {name: processes[name][0].process for name in _VITAL}
    except (ImportError, AttributeError, LookupError):
        # Ray ends this process by itself, within a minute of their death.
        return {}


def _warn(risk: str) -> None:
    _log.warning(
        "Warning: Ray %s %s. To avoid that, set resources.executor to local, or start Ray "
        "yourself and set RAY_ADDRESS.",
        ray.__version__,
        risk,
    )
