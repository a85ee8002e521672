"""Starts a Ray for this process alone. This is the only use of Ray's private names."""

import logging
import os
import pkgutil
from contextlib import ExitStack
from typing import Any

import ray

_ENVIRONMENT = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}

_log = logging.getLogger(__name__)


def start_private_ray(until_shutdown: ExitStack, *, log_to_driver: bool) -> None:
    """Start a Ray that listens on loopback only, and probes no cloud's metadata address.

    Ray has no argument for either. A release that lacks one of the names below still starts.
    """

    def replace(undo: ExitStack, path: str, value: Any) -> bool:
        owner_path, _, name = path.rpartition(".")
        try:
            owner = pkgutil.resolve_name(owner_path)
            original = getattr(owner, name)
        except (ImportError, AttributeError):
            return False
        undo.callback(setattr, owner, name, original)
        setattr(owner, name, value)
        return True

    def skip(*args: Any, **kwargs: Any) -> None:
        pass

    # Ray reads this switch from the environment only once, at import.
    if not replace(until_shutdown, "ray._private.ray_constants.ENABLE_RAY_CLUSTER", False):
        _warn("may listen on every network interface")
    with ExitStack() as until_started:
        # Even with the dashboard off, this starts the usage process, which does the probing.
        if not replace(until_started, "ray._private.node.Node.start_api_server", skip):
            _warn("may probe the clouds' metadata addresses")
        # One machine has no use for the autoscaler or the metrics agent, at a second each.
        replace(until_started, "ray._private.node.Node.start_monitor", skip)
        replace(until_started, "ray._private.utils.get_dashboard_dependency_error", ImportError)
        for name, value in _ENVIRONMENT.items():
            until_started.callback(_set_variable, name, os.environ.get(name))
            _set_variable(name, value)
        ray.init(
            "local",
            include_dashboard=False,
            log_to_driver=log_to_driver,
            _system_config={"enable_metrics_collection": False},
        )


def _set_variable(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value


def _warn(risk: str) -> None:
    _log.warning(
        "Warning: Ray %s %s. To avoid that, set resources.executor to local, or start Ray "
        "yourself and set RAY_ADDRESS.",
        ray.__version__,
        risk,
    )
