"""Clusters of several nodes on this machine, with logical GPUs and Ray's default authentication."""

import os
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest import mock

import psutil
from ray.cluster_utils import Cluster

from tests.support.servers import free_port


def ray_processes(name, ancestor=None):
    """The Ray workers with `name` in their title, below a process or else below this one."""
    found = []
    for process in psutil.Process(ancestor).children(recursive=True):
        with suppress(psutil.Error):
            title = " ".join(process.cmdline())
            if title.startswith("ray::") and name in title:
                found.append(process)
    return found


class Nodes:
    """The head has no CPUs, as in the rendered manifests."""

    def __init__(self, dashboard):
        self._cluster, port, self._metrics = Cluster(), free_port(), free_port()
        self.head = self.add(
            cpus=0,
            include_dashboard=dashboard,
            dashboard_port=port,
            metrics_export_port=self._metrics,
        )
        self.address, self.url = self._cluster.address, f"http://127.0.0.1:{port}"

    def add(self, cpus=1, gpus=0, environment=(), **options):
        with mock.patch.dict(os.environ, environment):
            return self._cluster.add_node(
                num_cpus=cpus, num_gpus=gpus, dashboard_agent_listen_port=free_port(), **options
            )

    def remove(self, node):
        self._cluster.remove_node(node, allow_graceful=False)

    def metrics(self):
        url, token = f"http://127.0.0.1:{self._metrics}", Path.home() / ".ray/auth_token"
        headers = {}
        if token.exists():
            headers["Authorization"] = f"Bearer {token.read_text().strip()}"
        with urllib.request.urlopen(urllib.request.Request(url, headers=headers)) as reply:
            return reply.read().decode()

    def close(self):
        self._cluster.shutdown()


@contextmanager
def cluster(dashboard=False):
    # A lost node is noticed in seconds, where Ray's defaults take half a minute.
    checks = {"RAY_health_check_period_ms": "1000", "RAY_health_check_failure_threshold": "3"}
    with mock.patch.dict(os.environ, checks):
        nodes = Nodes(dashboard)
        try:
            with mock.patch.dict(os.environ, RAY_ADDRESS=nodes.address):
                yield nodes
        finally:
            nodes.close()
