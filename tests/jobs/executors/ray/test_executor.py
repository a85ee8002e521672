"""How the Ray pipeline is sized."""

from shardwork.jobs.config.job import Resources, build_backend
from shardwork.jobs.config.load import build_job
from shardwork.jobs.executors.ray.executor import _count_preprocessors, _is_elastic
from shardwork.jobs.executors.sizing import Node, choose_pool


def test_preprocessing_can_grow_with_a_pool_that_starts_small():
    nodes = [Node(0), Node(8, 1), Node(8, 1)]
    pool = choose_pool(nodes, Resources(workers=(2, 1000)), 0, private=False)
    job = build_job({"task": "transcribe", "input": "in", "output": "out"})
    assert _is_elastic(pool, _count_preprocessors(build_backend(job).profile, pool))
