"""Token quotas and budgets, with the real coordinator and limiters on a virtual clock."""

import math
import random

import pytest

from shardwork.connectors.endpoints.calls import CallError, Demand, Tokens
from shardwork.connectors.endpoints.quota_headers import QuotaHeaders
from shardwork.connectors.ratelimit.budget import Tariff
from shardwork.connectors.ratelimit.coordinator import Quota
from tests.support.simulation import MemoryLedger, Server, backfill, throttle
from tests.support.token_quotas import Bucket, FixedWindow, SlidingWindow, mixed_lengths

MAX_TOKENS = 300
PER_MINUTE = 300_000
TARIFF = Tariff(0, 1e-6, 4e-6)
LENGTHS = mixed_lengths(4000, MAX_TOKENS)


def taken(row, counts_max_tokens):
    return LENGTHS[row][0] + (MAX_TOKENS if counts_max_tokens else LENGTHS[row][1])


def chat(window=None, counts_max_tokens=False, *, hints=False, latency=0.5, advertised=math.inf):
    def judge(now, row, server):
        if not (wait := window and window.take(taken(row, counts_max_tokens), now)):
            return None
        error = throttle(wait if hints else 0)
        error.quota = QuotaHeaders(advertised)
        return error

    return Server(
        judge,
        latency=lambda server: latency * random.uniform(0.5, 1.5),
        demand=lambda row: Demand(round(LENGTHS[row][0] * (3.5 + row % 11 / 10)), MAX_TOKENS),
        tokens=lambda row: Tokens(*LENGTHS[row]),
    )


def metered(**limits):
    return Quota(**{"counts_tokens": True, "ledger": MemoryLedger(), **limits})


def filled(server, counts_max_tokens, per_minute=PER_MINUTE):
    answered = [(at, row) for at, row, ok in server.calls if ok]
    tokens = sum(taken(row, counts_max_tokens) for _, row in answered)
    return tokens / (answered[-1][0] - answered[0][0]) * 60 / per_minute


def billed(server):
    return sum(TARIFF.cost(Tokens(*LENGTHS[row])) for _, row, ok in server.calls if ok)


def assert_all_succeed(server, rows, quota, **options):
    outcomes, stop = backfill(server, rows, quota, **options)
    assert (outcomes, stop) == (dict.fromkeys(range(rows)), None)


@pytest.mark.parametrize("counts_max_tokens", [False, True])
@pytest.mark.parametrize(
    ("window", "seconds", "hints", "workers", "latency"),
    [
        (Bucket, 1, False, 3, 0.5),
        (Bucket, 2, True, 1, 0.02),
        pytest.param(Bucket, 10, True, 6, 3, marks=pytest.mark.slow),
        (SlidingWindow, 10, True, 1, 2),
        pytest.param(FixedWindow, 5, True, 3, 0.5, marks=pytest.mark.slow),
        pytest.param(FixedWindow, 10, False, 1, 0.1, marks=pytest.mark.slow),
        pytest.param(SlidingWindow, 60, False, 3, 0.2, marks=pytest.mark.slow),
    ],
)
def test_a_stated_quota_is_filled(counts_max_tokens, window, seconds, hints, workers, latency):
    server = chat(window(PER_MINUTE, seconds), counts_max_tokens, hints=hints, latency=latency)
    assert_all_succeed(server, 3000, metered(tokens_per_minute=PER_MINUTE), workers=workers)
    assert filled(server, counts_max_tokens) > 0.95
    assert server.failed_share < 0.02


def test_no_burst_follows_a_long_wait():
    server = chat(SlidingWindow(4 * PER_MINUTE, 10), True, hints=True, latency=0.3)
    assert_all_succeed(server, 600, metered(tokens_per_minute=4 * PER_MINUTE))
    assert 0 < sum(not ok for *_, ok in server.calls) < 8


def test_a_quota_that_is_not_enforced_is_kept_to_in_every_few_seconds():
    server = chat()
    assert_all_succeed(server, 1500, metered(tokens_per_minute=PER_MINUTE), workers=4)
    by_period = [0] * 100
    for at, row, _ in server.calls:
        by_period[int(at // 5)] += taken(row, False)
    assert max(by_period) < 1.15 * PER_MINUTE / 12
    assert 0.95 < filled(server, False) < 1


@pytest.mark.parametrize("advertised", [PER_MINUTE, math.inf])
def test_a_stated_quota_that_is_too_high_gives_way(advertised):
    server = chat(Bucket(PER_MINUTE, 2), advertised=advertised)
    assert_all_succeed(server, 3000, metered(tokens_per_minute=4 * PER_MINUTE))
    assert filled(server, False) > 0.9
    assert server.failed_share < 0.1


def test_chance_throttles_do_not_pass_for_max_tokens():
    server = chat()
    server.judge = lambda now, row, server: throttle() if random.random() < 0.005 else None
    assert_all_succeed(server, 3000, metered(tokens_per_minute=PER_MINUTE))
    assert filled(server, False) > 0.95


def test_a_call_that_is_larger_than_a_minutes_quota_is_still_sent():
    assert_all_succeed(chat(), 3, metered(tokens_per_minute=100), workers=1)


@pytest.mark.parametrize("workers", [1, 4])
@pytest.mark.parametrize("limits", [{"concurrency": 8}, {"concurrency": 200}, {"rate": 40}])
@pytest.mark.parametrize("max_cost", [0.05, 0.6])
def test_a_budget_is_spent_and_not_passed(workers, limits, max_cost):
    server, quota = chat(), metered(tariff=TARIFF, max_cost=max_cost, **limits)
    _, stop = backfill(server, 4000, quota, workers)
    assert "limits.max_cost is spent" in stop
    assert 0.9 * max_cost < billed(server) <= max_cost
    recorded = quota.ledger.total()
    assert (recorded.cost, recorded.reserved) == (pytest.approx(billed(server)), 0)


def with_a_huge_row(server):
    usual = server.demand
    server.demand = lambda row: Demand(20_000_000, MAX_TOKENS) if row == 5 else usual(row)
    server.judge = lambda now, row, server: CallError("too_large", "400") if row == 5 else None
    return server


def test_a_huge_row_holds_up_no_other_under_a_quota():
    server = with_a_huge_row(chat())
    outcomes, _ = backfill(server, 600, metered(tokens_per_minute=PER_MINUTE))
    assert (len(outcomes), outcomes[5], filled(server, False) > 0.9) == (600, "too_large", True)


def test_a_row_that_the_budget_cannot_cover_holds_up_no_other():
    quota = metered(tariff=TARIFF, max_cost=5, concurrency=8)
    outcomes, stop = backfill(with_a_huge_row(chat()), 300, quota)
    assert (outcomes.keys(), "may cost 20" in stop) == (set(range(300)) - {5}, True)


def test_a_budget_holds_when_images_turn_out_larger():
    server = chat(latency=2)
    server.demand = lambda row: Demand(4000, 10, 1_000_000 if row else 4096)
    server.tokens = lambda row: Tokens(37_000 if row else 8500, 10)
    backfill(server, 500, metered(tariff=TARIFF, max_cost=1, rate=100), workers=1)
    assert 0.9 < sum(TARIFF.cost(server.tokens(row)) for _, row, _ in server.calls) <= 1


@pytest.mark.parametrize("limit", [{"rate": 20}, {"tokens_per_minute": PER_MINUTE}])
def test_calls_that_wait_for_a_quota_are_not_forfeited_in_a_crash(limit):
    server, quota = chat(latency=0.1), metered(tariff=TARIFF, max_cost=4, **limit)
    reserved, judge = [], server.judge
    server.judge = lambda *call: reserved.append(quota.ledger.total().reserved) or judge(*call)
    assert_all_succeed(server, 600, quota, workers=2)
    assert sum(reserved) / len(reserved) < 0.02 * quota.max_cost


def test_a_budget_does_not_slow_the_run():
    free, limited = chat(), chat()
    assert_all_succeed(free, 2000, metered(concurrency=64))
    assert_all_succeed(limited, 2000, metered(concurrency=64, tariff=TARIFF, max_cost=100))
    assert limited.goodput() > 0.9 * free.goodput()


@pytest.mark.parametrize("seed", range(3))
def test_the_ledger_has_what_was_spent_whenever_workers_die(seed):
    rng, server = random.Random(seed), chat()
    quota = metered(tariff=TARIFF, max_cost=1.5, concurrency=16)
    for _ in range(20):
        backfill(server, 4000, quota, dies_at=rng.uniform(0.1, 6), dying=3, seed=seed)
        assert quota.ledger.total().at_most >= billed(server) * (1 - 1e-9)
    _, stop = backfill(server, 4000, quota, dies_at=2)
    assert "limits.max_cost is spent" in stop
    assert billed(server) <= 1.5
    # A crash forfeits what 16 calls in flight could have cost, and 0.5% for each of 3 workers.
    forfeit = 16 * TARIFF.cost(Tokens(800, MAX_TOKENS)) + 3 * 0.005 * quota.max_cost
    assert quota.ledger.total().reserved < 21 * forfeit


def test_a_price_per_request_buys_exactly_so_many():
    server = Server()
    quota = Quota(concurrency=8, tariff=Tariff(0.01), max_cost=1, ledger=MemoryLedger())
    outcomes, _ = backfill(server, 300, quota)
    assert len(outcomes) == len(server.calls) == 100


@pytest.mark.parametrize(("kind", "reserved"), [("timeout", 0.03), ("unavailable", 0)])
def test_a_call_with_no_reply_may_have_been_billed_and_a_refused_one_was_not(kind, reserved):
    def judge(now, row, server):
        return CallError(kind, "no") if len(server.calls) in (10, 20, 30) else None

    quota = Quota(concurrency=2, tariff=Tariff(0.01), ledger=MemoryLedger())
    assert_all_succeed(server := Server(judge), 50, quota)
    answered = sum(ok for *_, ok in server.calls)
    assert quota.ledger.total() == pytest.approx((0, 0, answered / 100, reserved))


@pytest.mark.parametrize(
    ("reset", "seconds"),
    [("20ms", 0.02), ("6m0s", 360), ("2m59.56s", 179.56), ("1h", 3600), ("1.5", 1.5), ("-1", 0)]
    + [(text, 0) for text in ("", "soon", "nan", "1767225600", "2026-01-01T00:00:00Z")],
)
def test_resets_are_durations(reset, seconds):
    headers = {"x-ratelimit-remaining-requests": "0", "x-ratelimit-reset-requests": reset}
    assert QuotaHeaders.of(headers).wait_for(1, 0) == pytest.approx(seconds)


@pytest.mark.parametrize("text", ["-1", "0", "nan", "many"])
def test_a_limit_that_is_no_number_of_tokens_is_ignored(text):
    assert QuotaHeaders.of({"x-ratelimit-limit-tokens": text}).tokens_per_minute == math.inf
