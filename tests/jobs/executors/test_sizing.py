"""How many workers a cluster gets, and what each reserves."""

import pytest

from shardwork.connectors.errors import SetupError
from shardwork.jobs.config.job import build_backend
from shardwork.jobs.config.load import build_job
from shardwork.jobs.config.sections import Resources
from shardwork.jobs.executors.idle import idle_warnings
from shardwork.jobs.executors.sizing import (
    Node,
    PreprocessingNeed,
    choose_pool,
    count_preprocessors,
    is_elastic,
)


@pytest.mark.parametrize(
    ("nodes", "wanted", "memory", "expected"),
    [
        ([Node(1)], {}, 0, (1, 1, 1, 0)),
        ([Node(2)], {}, 0, (2, 2, 1, 0)),
        ([Node(2)], {"workers": 1}, 0, (1, 1, 2, 0)),
        ([Node(2)], {"workers": 3}, 0, (3, 3, 0.5, 0)),
        ([Node(2)], {"workers": (1, 8)}, 0, (1, 8, 1, 0)),
        ([Node(2)], {"cpus_per_worker": 0}, 0, (2, 2, 0, 0)),
        ([Node(16, 0, 20)], {}, 5, (4, 4, 4, 0)),
        ([Node(0), Node(8, 2), Node(8, 2)], {}, 0, (4, 4, 1, 1)),
        ([Node(8, 1)], {"gpus_per_worker": 0.3}, 0, (3, 3, 1, 0.3)),
        ([Node(2, 4)], {}, 0, (4, 4, 0, 1)),
        ([Node(4, 1)], {"gpus_per_worker": 0}, 0, (4, 4, 1, 0)),
    ],
)
def test_pools(nodes, wanted, memory, expected):
    pool = choose_pool(nodes, Resources(**wanted), memory, private=True)
    assert (pool.min_workers, pool.max_workers, pool.cpus, pool.gpus) == expected


@pytest.mark.parametrize(
    ("nodes", "wanted"),
    [
        ([Node(2)], {"gpus_per_worker": 1}),
        ([Node(2)], {"workers": 64}),
        ([Node(2), Node(2)], {"cpus_per_worker": 3}),
        ([Node(8, 1)], {"workers": 2}),
        ([Node(0)], {}),
    ],
)
def test_pools_that_can_never_fit(nodes, wanted):
    with pytest.raises(SetupError, match="fit on the cluster"):
        choose_pool(nodes, Resources(**wanted), 0, private=True)


def test_the_capacity_of_a_pool_follows_the_nodes():
    nodes = [Node(0), Node(8, 1), Node(8, 1)]
    pool = choose_pool(nodes, Resources(workers=(2, 1000)), 0, private=False)
    assert (pool.capacity(nodes * 100), pool.capacity(nodes[:1])) == (200, 0)


def test_preprocessing_can_grow_with_a_pool_that_starts_small():
    nodes = [Node(0), Node(8, 1), Node(8, 1)]
    pool = choose_pool(nodes, Resources(workers=(2, 1000)), 0, private=False)
    job = build_job({"task": "transcribe", "input": "in", "output": "out"})
    assert is_elastic(pool, count_preprocessors(build_backend(job).profile, pool, nodes))


SPEECH = build_backend(build_job({"task": "transcribe", "input": "in", "output": "out"})).profile


def test_a_gpu_gets_as_much_preprocessing_as_it_needs():
    nodes, need = [Node(32, 1)], PreprocessingNeed()
    assert (
        count_preprocessors(SPEECH, choose_pool(nodes, Resources(), 0, private=True), nodes) == 31
    )
    need.observe(preprocessing=12, working=1)
    assert need.units(workers=2) == 36
    for _ in range(50):
        need.observe(preprocessing=0.1, working=1)
    assert need.units(workers=2) == 2


@pytest.mark.parametrize(
    ("node", "wanted", "expected"),
    [
        (Node(12, 2), {}, None),
        (Node(12), {}, None),
        (Node(12), {"workers": 2}, None),
        (Node(12, 2), {"gpus_per_worker": 2}, "reserves 2 GPUs and uses 1"),
        (Node(12, 4), {"workers": 1}, "3 GPUs will be idle"),
        (Node(12), {"workers": 2, "cpus_per_worker": 1}, "10 cores will be mostly idle"),
    ],
)
def test_what_stays_idle_is_warned_of(node, wanted, expected):
    pool = choose_pool([node], Resources(**wanted), 0, private=True)
    warnings = list(idle_warnings([node], pool, SPEECH))
    assert [expected in warning for warning in warnings] == [True] * bool(expected)
