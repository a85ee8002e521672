"""One quota for the cluster, and what an error costs, over minutes of simulated time."""

import math
import random
from collections import Counter
from email.utils import formatdate

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardwork.connectors.endpoints.calls import AccessError, CallError, parse_retry_after
from shardwork.connectors.ratelimit.coordinator import Quota
from tests.support.simulation import Server, backfill, bucket, throttle, windows

AUTO = Quota(search=True)
DEFAULT = Quota(concurrency=8)
FAULTS = {
    "200 page": lambda: CallError("bad_response", "maintenance"),
    "404": lambda: AccessError("Check the address.", "404"),
    "400": lambda: CallError("rejected", "400"),
    "429": throttle,
    "500": lambda: CallError("unavailable", "500"),
    "crash": lambda: CallError("model_error", "crash"),
}


def assert_all_succeed(server, rows, *arguments, **options):
    outcomes, stop = backfill(server, rows, *arguments, **options)
    assert (outcomes, stop) == (dict.fromkeys(range(rows)), None)
    return server


def failing(fault, when):
    """A server that gives the fault where `when(now, row, server)` holds."""
    return Server(lambda *call: FAULTS[fault]() if when(*call) else None)


def failed(outcomes):
    return {row for row, cause in outcomes.items() if cause}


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


@pytest.mark.parametrize("kind", ["unavailable", "model_error", "bad_response"])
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


def test_a_slow_answer_on_another_worker_keeps_the_job_going():
    server = failing("400", lambda now, row, s: row != 1)
    server.latency = lambda s: 30
    outcomes, stop = backfill(server, 100, Quota(rate=20))
    assert (len(outcomes), len(failed(outcomes)), stop) == (100, 99, None)


@pytest.mark.parametrize(
    ("fault", "calls"), [("200 page", 1), ("200 page", 3), ("404", 1), ("400", 2), ("400", 3)]
)
@pytest.mark.parametrize("first", [0, 5, 10])
@pytest.mark.parametrize("fail_fast", [True, False])
def test_a_maintenance_page_for_a_few_calls_costs_no_row(fault, calls, first, fail_fast):
    server = failing(fault, lambda now, row, s: 0 <= len(s.calls) - first < calls)
    assert_all_succeed(server, 11, DEFAULT._replace(fail_fast=fail_fast), workers=1)


def test_scattered_rejections_are_paid_for_once_and_need_no_extra_control():
    server = failing("400", lambda now, row, s: row % 10 == 3)
    outcomes, _ = backfill(server, 200, Quota(50), workers=1)
    assert (len(failed(outcomes)), len(server.calls)) == (20, 200)


@pytest.mark.parametrize("fault", FAULTS)
def test_rows_from_elsewhere_are_tried_when_the_first_all_fail(fault):
    outcomes, stop = backfill(failing(fault, lambda now, row, s: row < 100), 150, DEFAULT)
    assert (len(outcomes), failed(outcomes), stop) == (150, set(range(100)), None)


@pytest.mark.parametrize(
    ("fault", "fail_fast", "message"),
    [
        ("404", True, "Check the address"),
        ("404", False, "Check the address"),
        ("400", True, "Every row that was tried has failed"),
        ("200 page", True, "Every row that was tried has failed"),
    ],
)
@pytest.mark.parametrize("rows", [1, 1000])
def test_a_job_that_has_never_worked_stops_at_once(fault, fail_fast, message, rows):
    server = failing(fault, lambda *call: True)
    outcomes, stop = backfill(server, rows, DEFAULT._replace(fail_fast=fail_fast))
    assert not outcomes
    assert message in stop
    assert len(server.calls) < 60
    assert server.calls[-1][0] < 2


def test_a_job_that_accepts_any_failure_rate_writes_rejections_before_any_success():
    server = failing("400", lambda *call: True)
    outcomes, stop = backfill(server, 300, DEFAULT._replace(fail_fast=False), workers=1)
    assert (len(failed(outcomes)), stop) == (300, None)
    assert len(server.calls) <= 300 + 16


@pytest.mark.parametrize("fail_fast", [True, False])
def test_an_endpoint_that_has_worked_is_waited_for_even_with_no_control(fail_fast, caplog):
    quota = DEFAULT._replace(has_success=True, fail_fast=fail_fast)
    assert_all_succeed(failing("200 page", lambda now, *call: now < 50), 50, quota)
    assert "Waiting up to 600 s for the endpoint" in caplog.text
    outcomes, stop = backfill(failing("200 page", lambda *call: True), 50, quota, outage_timeout=30)
    assert not outcomes
    assert "kept failing for 30 s" in stop


def test_a_gateway_that_loses_the_route_for_seconds_is_waited_for():
    assert_all_succeed(failing("404", lambda now, *call: 1 < now < 7), 200, Quota(50))


def test_one_rows_404_does_not_shorten_the_wait_for_an_outage():
    def judge(now, row, server):
        return FAULTS["404"]() if row == 2 else FAULTS["500"]() if 0.3 < now < 90 else None

    outcomes, stop = backfill(Server(judge), 3, Quota(20), workers=1)
    assert (len(outcomes), failed(outcomes), stop) == (3, {2}, None)


def test_controls_that_have_become_bad_are_passed_over():
    server = failing("500", lambda now, row, s: row == 9 or (now > 1 and row > 5))
    outcomes, stop = backfill(server, 10, Quota(20), workers=1)
    assert (failed(outcomes), stop) == ({9}, None)


@pytest.mark.parametrize("bad", [range(7, 600, 50), range(200, 260)])
@pytest.mark.parametrize("quota", [DEFAULT, Quota(100), AUTO])
def test_rows_that_are_always_throttled_fail_and_do_not_slow_the_others(quota, bad):
    server = failing("429", lambda now, row, s: row in bad)
    outcomes, stop = backfill(server, 600, quota)
    assert (len(outcomes), failed(outcomes), stop) == (600, set(bad), None)
    assert max(at for at, row, _ in server.calls if row == 598) < 40


@pytest.mark.parametrize("wait", [0, 1])
def test_a_long_request_gets_a_rested_quota(wait):
    server = Server(
        bucket(2000 / 60, 2000, wait), request_bytes=lambda row: 1900 if row % 20 == 3 else 20
    )
    server.cost = server.request_bytes
    assert_all_succeed(server, 60, DEFAULT)


def test_controls_do_not_use_up_a_scarce_quota():
    server = assert_all_succeed(Server(bucket(1 / 45, 1)), 8, DEFAULT, workers=1)
    assert sum(answered for _, _, answered in server.calls) == 8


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
