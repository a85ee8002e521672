"""The pure decisions: whom to blame, how many workers, how large a unit."""

from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardwork.connectors import uris
from shardwork.connectors.errors import SetupError
from shardwork.connectors.formats.base import Split
from shardwork.inference.unit_size import UnitSize
from shardwork.jobs.config.job import Resources
from shardwork.jobs.config.load import build_job
from shardwork.jobs.executors.ray.executor import _elastic, _encoders
from shardwork.jobs.executors.sizing import Node, choose_pool
from shardwork.jobs.output.counts import RowCounts
from shardwork.jobs.planning.units import group_media
from shardwork.jobs.worker.poison_rows import CrashRecord, all_rows_crash, plan_retry

SEGFAULT, TIMEOUT, KILL = "Fatal Python error: Segmentation fault", "Timeout (0:05:00)!", ""


@pytest.mark.parametrize(
    ("deaths", "poison_rows", "suspects"),
    [
        ([([1, 2], SEGFAULT)], {}, {1, 2}),
        ([([1, 2], SEGFAULT), ([2], SEGFAULT)], {2: "worker_crash"}, {1}),
        ([([1], TIMEOUT)], {}, {1}),
        ([([1], TIMEOUT), ([1], TIMEOUT)], {1: "timeout"}, set()),
        ([([1, 2], KILL), ([1], KILL), ([1], KILL)], {}, {1, 2}),
        ([([1], KILL)] * 3, {1: "worker_crash"}, set()),
        ([([], KILL)], {}, set()),
    ],
)
def test_blame(deaths, poison_rows, suspects):
    verdict = plan_retry([CrashRecord(rows, 0, trace) for rows, trace in deaths], 300)
    assert {row: error.cause for row, error in verdict.poison_rows.items()} == poison_rows
    assert verdict.suspects == suspects


def test_a_model_that_never_answers_is_hopeless():
    deaths = [CrashRecord([row], 0, SEGFAULT) for row in range(8)] * 2
    assert all_rows_crash(deaths, plan_retry(deaths, 300))
    assert not all_rows_crash([*deaths, CrashRecord([9], 1, SEGFAULT)], plan_retry(deaths, 300))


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


@given(
    sizes=st.lists(st.integers(0, 3000), max_size=200),
    workers=st.integers(1, 8),
    taper=st.booleans(),
)
def test_units_hold_each_file_once_within_their_bounds(sizes, workers, taper):
    files = [Split(str(index), size, "", "media", 1) for index, size in enumerate(sizes)]
    units = list(group_media(files, UnitSize(2, 16, 2000, workers), taper))
    assert [split.uri for unit in units for split in unit] == [file.uri for file in files]
    assert all(0 < len(unit) <= 16 for unit in units)
    assert all(len(unit) == 1 or sum(split.size for split in unit) <= 2000 for unit in units)


def test_archived_rows_are_outside_the_failure_rate():
    tally = RowCounts(1000, {"archived": 900, "corrupt": 5})
    assert tally.failure_rate == 0.05
    assert not tally.calls_for_a_stop(0.01)


@pytest.mark.parametrize(
    ("private", "public"),
    [
        ("sftp://ann:p@ss@host/a.wav", "sftp://ann@host/a.wav"),
        ("https://host:8443/a.wav?sig=1", "https://host:8443/a.wav"),
        ("s3://bucket/why?.wav", "s3://bucket/why?.wav"),
    ],
)
def test_secrets_leave_a_url_and_come_back(private, public):
    assert uris.redact(private) == public
    assert uris.with_secrets(public, [private]) == private
    assert uris.with_secrets("sftp://ann@other/a.wav", [private]) == "sftp://ann@other/a.wav"


def test_decoding_can_grow_with_a_pool_that_starts_small():
    nodes = [Node(0), Node(8, 1), Node(8, 1)]
    pool = choose_pool(nodes, Resources(workers=(2, 1000)), 0, private=False)
    work = SimpleNamespace(job=build_job({"task": "transcribe", "input": "in", "output": "out"}))
    assert _elastic(pool, _encoders(work, pool))
    assert (pool.room_on(nodes * 100), pool.room_on(nodes[:1])) == (200, 0)
