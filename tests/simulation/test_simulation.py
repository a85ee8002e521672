"""The promise holds through seeded histories, and they catch each fault that is put back."""

import re
from contextlib import ExitStack
from unittest import mock

import pytest

from shardwork.connectors import blame
from shardwork.connectors.stores import outage
from shardwork.jobs.driver import preflight
from shardwork.jobs.output import format, state
from shardwork.jobs.output.writer import Writer
from shardwork.jobs.worker import isolation, read
from tests.simulation.history import check_history
from tests.simulation.sources import SOURCES

SEEDS = 200
AT_ONCE = 50


@pytest.mark.parametrize("first", range(0, SEEDS, AT_ONCE))
def test_no_history_breaks_the_promise(first):
    for seed in range(first, first + AT_ONCE):
        check_history(seed)


@pytest.mark.parametrize("source", list(SOURCES)[1:])
def test_nor_does_one_of_another_source(source):
    for seed in range(20):
        check_history(seed, SOURCES[source])


@pytest.mark.parametrize("seed", range(4))
def test_a_seed_replays(seed):
    one, other = check_history(seed), check_history(seed)
    assert (one.story, one.traces) == (other.story, other.traces)
    assert len(one.traces) > 1


def ignoring_the_control(module):
    judge = module.judge
    return [(module, "judge", lambda evidence: judge(evidence._replace(control="passed")))]


FAULTS = {
    "one reply that finds nothing clears the output": (
        [(state, "confirming", lambda stores: stores), (Writer, "forget_plan", Writer.clear)],
        "has become None",
    ),
    "the driver's own writes are not fenced": (
        [(Writer, "write", lambda self, uri, data: self.stores.write(uri, data))],
        "twice|did not complete|should have|without all",
    ),
    "a moved corpus is taken for a new one": (
        [(module, "relocate", lambda *arguments: None) for module in (preflight, state)],
        "twice",
    ),
    "a record file that goes midway is a failed row": (
        [(read, "needs_control", lambda cause: False), *ignoring_the_control(outage)],
        "should have",
    ),
    "a worker that wears out has its rows blamed": (
        ignoring_the_control(isolation),
        "should have the error None",
    ),
    "an endpoint's outage has its rows blamed": (
        ignoring_the_control(blame),
        "should have the error None",
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_that_is_put_back_is_caught(fault):
    patches, symptom = FAULTS[fault]
    with ExitStack() as stack:
        for patch in patches:
            stack.enter_context(mock.patch.object(*patch))
        assert any(re.search(symptom, failure(seed)) for seed in range(3000))


@pytest.mark.slow
def test_so_is_a_ledger_that_leaves_out_the_calls_in_flight():
    encode = format.encode_spending
    with mock.patch.object(format, "encode_spending", lambda one: encode(one._replace(reserved=0))):
        assert any("The ledger has" in failure(seed, SOURCES["priced"]) for seed in range(300))


def failure(seed, source=None):
    try:
        check_history(seed, source)
    except AssertionError as error:
        return str(error).partition("\n")[0]
    return ""
