"""One quota for the cluster, and what an error costs, over minutes of simulated time."""

import math
import random
from collections import Counter
from email.utils import formatdate

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardwork.connectors.endpoints.calls import CallError, parse_retry_after
from shardwork.connectors.ratelimit.coordinator import Quota
from tests.support.simulation import Server, backfill, bucket, throttle, windows

AUTO = Quota(search=True)


def assert_all_succeed(server, rows, *arguments, **options):
    outcomes, stop = backfill(server, rows, *arguments, **options)
    assert (outcomes, stop) == (dict.fromkeys(range(rows)), None)
    return server


def sometimes(share, kind):
    overloaded = kind == "throttled"
    return lambda *call: CallError(kind, "", 0, overloaded) if random.random() < share else None


@settings(max_examples=15)
@given(st.sampled_from([0.5, 3, 40, 200]), st.integers(1, 40), st.integers(1, 12))
def test_both_ceilings_hold_for_any_number_of_workers_with_retries(rate, concurrency, workers):
    server = Server(sometimes(0.1, "unavailable"), lambda server: random.uniform(0.01, 0.3))
    assert_all_succeed(server, min(round(20 * rate), 300), Quota(rate, concurrency), workers)
    assert server.max_in_flight <= concurrency
    assert server.worst_second <= 1.05 * rate + 2


@pytest.mark.parametrize(("quota", "ideal"), [(Quota(100), 100), (Quota(concurrency=8), 160)])
def test_a_stated_quota_is_filled(quota, ideal):
    assert 0.95 < assert_all_succeed(Server(), 3000, quota).goodput() / ideal < 1.02


@pytest.mark.parametrize(
    ("quota", "judge", "limit"),
    [
        (AUTO, bucket(100, 10), 100),
        (AUTO, bucket(37, 10, wait=1), 37),
        (AUTO, bucket(5, 2), 5),
        (AUTO, windows(100, 1, wait=True), 100),
        (Quota(100), bucket(30, 10), 30),
    ],
)
def test_an_unknown_limit_is_found(quota, judge, limit):
    server = assert_all_succeed(Server(judge), 60 * limit, quota)
    assert server.goodput() > 0.85 * limit
    assert server.failed_share < 0.05


def test_the_rate_climbs_again_but_not_past_the_stated_one():
    server = assert_all_succeed(
        Server(bucket(lambda now: 10 if now < 30 else 500, 10)), 6000, Quota(80)
    )
    assert server.goodput(10, 30) < 11
    assert 78 < server.goodput(75) < 81


def test_the_search_does_not_fill_the_queue_of_a_server_that_never_throttles():
    assert (
        assert_all_succeed(Server(latency=lambda s: 0.2 * s.in_flight), 600, AUTO).max_in_flight
        < 40
    )


def test_throttles_that_come_at_any_rate_do_not_stall_the_job():
    assert assert_all_succeed(Server(sometimes(0.1, "throttled")), 4000, Quota(100)).goodput() > 50


def test_retry_after_pauses_every_worker():
    server = assert_all_succeed(
        Server(lambda now, row, s: throttle(20) if len(s.calls) == 300 else None), 600
    )
    paused_at = server.calls[300][0]
    assert not [at for at, _, _ in server.calls if paused_at + 0.15 < at < paused_at + 20]


def test_a_wait_longer_than_the_outage_timeout_stops_the_run():
    outcomes, stop = backfill(Server(lambda *call: throttle(3600)), 50, Quota(10))
    assert not outcomes
    assert "a wait of 3600 s" in stop


def test_a_dead_workers_share_goes_to_the_others():
    server = Server()
    backfill(server, 3000, Quota(100, 9), dies_at=5)
    assert server.goodput(5.5, 7.5) < 70
    assert server.goodput(9) > 97


@given(st.integers(1, 300), st.integers(1, 5))
@settings(max_examples=20)
def test_the_budget_is_spent_exactly(budget, workers):
    server = Server(sometimes(0.2, "unavailable"))
    outcomes, stop = backfill(server, 400, Quota(concurrency=8, budget=budget), workers)
    assert len(server.calls) == budget
    assert set(outcomes) == {row for _, row, answered in server.calls if answered}
    assert "limits.max_requests" in stop


@pytest.mark.parametrize("kind", ["unavailable", "throttled", "model_error", "bad_response"])
def test_an_outage_costs_no_row_and_few_calls(kind):
    overloaded = kind in ("unavailable", "throttled")
    server = Server(
        lambda now, row, s: CallError(kind, "", 0, overloaded) if 5 < now < 300 else None
    )
    assert_all_succeed(server, 3000, Quota(100))
    assert sum(5 < at < 300 for at, _, _ in server.calls) < 400
    assert server.goodput(315) > 90


@pytest.mark.parametrize(("rate", "seconds"), [(1, 40), (10, 5), (100, 0.5)])
def test_a_short_spell_of_maintenance_pages_costs_no_row(rate, seconds):
    server = Server(
        lambda now, *call: CallError("bad_response", "") if 5 < now < 5 + seconds else None
    )
    assert_all_succeed(server, round(rate * (seconds + 8)), Quota(rate))


def test_rows_that_always_draw_a_503_do_not_slow_the_others():
    server = Server(
        lambda now, row, s: CallError("unavailable", "", overloaded=True) if row % 50 == 7 else None
    )
    outcomes, stop = backfill(server, 1500, Quota(100))
    assert (Counter(outcomes.values()), stop) == ({None: 1470, "unavailable": 30}, None)
    assert server.calls[-1][0] < 120


def test_a_very_low_quota_is_no_outage():
    assert_all_succeed(Server(bucket(3 / 60, 1, wait=20)), 60, Quota(concurrency=8))


def test_an_outage_that_lasts_leaves_its_rows_pending():
    server = Server(lambda now, row, s: CallError("unavailable", "down") if now > 2 else None)
    outcomes, stop = backfill(server, 1000, Quota(100), outage_timeout=60)
    assert set(outcomes.values()) == {None}
    assert "kept failing for 60 s" in stop
    assert 62 < server.calls[-1][0] < 70


@pytest.mark.parametrize("kind", ["unavailable", "model_error"])
def test_random_errors_cost_no_row(kind):
    assert_all_succeed(Server(sometimes(0.2, kind)), 3000, Quota(100))


@pytest.mark.parametrize(
    ("kind", "tries"), [("unavailable", 10), ("model_error", 3), ("timeout", 2), ("rejected", 1)]
)
@pytest.mark.parametrize("bad", [range(5, 6), range(199, 200), range(100, 160)])
def test_bad_rows_fail_wherever_they_are(kind, tries, bad):
    server = Server(lambda now, row, s: CallError(kind, "") if row in bad else None)
    outcomes, stop = backfill(server, 200, Quota(100), workers=1)
    assert (outcomes, stop) == ({row: kind if row in bad else None for row in range(200)}, None)
    counts = Counter(row for _, row, _ in server.calls)
    assert all(tries <= counts[row] <= tries + 2 for row in bad)


def test_quick_refusals_do_not_stop_a_job_whose_answers_are_slow():
    server = Server(
        lambda now, row, s: CallError("rejected", "") if row % 8 else None, lambda s: 30
    )
    outcomes, stop = backfill(server, 200, Quota(concurrency=64))
    assert (len(outcomes), stop) == (200, None)


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"retry-after": "1.5"}, 1.5),
        ({"retry-after": "9", "retry-after-ms": "250"}, 0.25),
        ({"retry-after": formatdate(1030, usegmt=True), "date": formatdate(1000, usegmt=True)}, 30),
        ({"retry-after": formatdate(1000, usegmt=True)}, 0),
        *(({"retry-after": odd}, 0) for odd in ("-5", "nan", "inf", "soon", "")),
    ],
)
def test_the_forms_of_a_wait(headers, seconds):
    assert math.isclose(parse_retry_after(headers), seconds)
