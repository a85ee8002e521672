"""A unit that is tried again on another node, and a worker that outlives its run."""

import ctypes
import time

import pytest
import ray
from ray.cluster_utils import Cluster
from ray.exceptions import ActorDiedError, WorkerCrashedError

from shardwork.connectors.ratelimit.coordinator import Quota
from shardwork.jobs.executors.ray.coordinator import Coordinator
from shardwork.jobs.worker.watchdog import attempt


@pytest.mark.slow
@pytest.mark.ray
def test_a_crash_is_known_on_other_nodes_and_a_lost_node_blames_no_row():
    @ray.remote(max_retries=0, num_cpus=0)
    def run_unit(coordinator, crash):
        with attempt(coordinator.history, "unit", 60) as watchdog, watchdog.watch([7]):
            if crash:
                ctypes.string_at(0)
            return [record.rows for record in watchdog.crashes]

    here, there = (run_unit.options(resources={name: 1}) for name in ("here", "there"))
    cluster = Cluster()
    try:
        cluster.add_node(resources={"here": 1}, include_dashboard=False)
        # Ray 2.53 attaches a driver to any node that has its address.
        ray.init(cluster.address)
        other = cluster.add_node(resources={"there": 1})
        coordinator = Coordinator(Quota())
        with pytest.raises(WorkerCrashedError):
            ray.get(there.remote(coordinator, crash=True))
        assert ray.get(here.remote(coordinator, crash=False)) == [[7]]

        with pytest.raises(WorkerCrashedError):
            ray.get(there.remote(coordinator, crash=True))
        cluster.remove_node(other)
        assert ray.get(here.remote(coordinator, crash=False)) == [[7]]
    finally:
        ray.shutdown()
        cluster.shutdown()


@pytest.mark.slow
@pytest.mark.ray
def test_a_worker_whose_handle_is_still_held_ends_with_its_run():
    @ray.remote(num_cpus=0, max_restarts=-1, max_task_retries=-1)
    class Held:
        def __init__(self, coordinator):
            coordinator.end_with_the_run()

        def wait(self, seconds):
            time.sleep(seconds)

    try:
        ray.init("local", num_cpus=1, include_dashboard=False)
        coordinator = Coordinator(Quota())
        worker = Held.remote(coordinator)
        ray.get(worker.wait.remote(4))
        coordinator.close()
        with pytest.raises(ActorDiedError):
            ray.get(worker.wait.remote(60))
    finally:
        ray.shutdown()
