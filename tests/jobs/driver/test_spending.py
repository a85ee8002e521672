"""What is paid for is counted, bounded and kept, across runs and crashes."""

import json
import os
import signal
import threading
import time
from collections import Counter

import psutil
import pytest

from shardwork import Output, Stopped
from shardwork.jobs.commands.plan.estimate import EstimateOptions, estimate
from shardwork.jobs.config.load import build_job
from shardwork.jobs.monitoring.summary_text import summary_text
from tests.support.chat import PRICE, ChatModel, chat_job, completion, prompt_of
from tests.support.harness import (
    changed,
    ended,
    files,
    invoke,
    job_file,
    jsonl,
    numbered,
    put,
    rows,
    run,
    runtime,
    started,
    wait_for,
)


def tickets(base, count):
    records = ({"id": n, "body": f"secret{n} " + "word " * (n % 50)} for n in range(count))
    put(base / "in/a.jsonl", jsonl(records))


def test_a_budget_counts_across_runs_and_retries(tmp_path, http):
    tickets(tmp_path, 600)
    http.answer = model = ChatModel()
    job = chat_job(http, tmp_path, backend__price=PRICE, limits__max_cost=0.02)
    assert run(job, limit=30).cost == pytest.approx(model.bill)
    for _ in range(2):
        with pytest.raises(Stopped, match=r"limits\.max_cost is spent") as stop:
            run(job)
        summary = stop.value.summary
        assert 0.018 < model.bill <= 0.02
        assert (summary.cost, summary.cost_reserved) == (pytest.approx(model.bill), 0)
        assert summary.succeeded == len(model.accepted)
    assert summary.requests < 10  # The second run had only what the first one left.

    summary = run(changed(job, limits__max_cost=1))
    assert (summary.succeeded, len(model.accepted)) == (600, 600)
    out = tmp_path / "out"
    assert summary.input_tokens == sum(row["input_tokens"] for row in rows(out).values())
    assert Output(out).status().cost == pytest.approx(model.bill)
    for command in ("status", "report"):
        assert f"{summary.output_tokens:,} output tokens, a cost of" in invoke(command, out).stdout
    assert run(job, overwrite=True, limit=1).input_tokens == 9


def test_a_stop_at_the_budget_names_the_true_bottleneck_and_next_step(tmp_path, http):
    tickets(tmp_path, 8)
    http.answer = lambda request: completion("cut", "length")
    job = chat_job(http, tmp_path, backend__price={"per_request": 1}, limits__max_failure_rate=1)
    run(job)
    http.answer = lambda request: time.sleep(0.5) or completion("whole")
    with pytest.raises(Stopped, match="max_cost is spent") as stop:
        run(changed(job, limits__max_cost=10), retry=True)
    summary = stop.value.summary
    assert (summary.succeeded, summary.bottleneck) == (2, "endpoint")
    assert "or its retry, again" in summary_text(summary)


def test_any_endpoint_can_have_a_price_and_spending_outlasts_an_output_with_no_row(tmp_path, http):
    put(tmp_path / "in/a.jsonl", numbered(100))
    job = http.job(tmp_path, backend__price={"per_request": 0.01}, limits__max_cost=0.5)
    http.answer = lambda request: "no column"
    with pytest.raises(Stopped, match="Every row that was tried"):
        run(
            changed(job, backend__response={"a": "b"}, backend__rate={"max_concurrency": 1}),
            limit=1,
        )
    wasted = len(http.requests)
    with pytest.raises(Stopped, match="max_cost is spent") as stop:
        run(job)
    assert (len(http.requests), stop.value.summary.rows) == (50, 50 - wasted)


def test_replies_with_no_usage_count_at_their_most(tmp_path, http, caplog):
    tickets(tmp_path, 100)
    http.answer = lambda request: completion("a") | {"usage": None}
    with pytest.raises(Stopped, match="max_cost is spent") as stop:
        run(chat_job(http, tmp_path, backend__price=PRICE, limits__max_cost=0.005))
    assert 5 < len(http.requests) <= 0.005 / (100 * 4e-6)
    assert 0.004 < stop.value.summary.cost_reserved <= 0.005
    assert {row["input_tokens"] for row in rows(tmp_path / "out").values()} == {None}


def test_plan_estimates_tokens_cost_and_time_and_leaves_nothing(tmp_path, http):
    tickets(tmp_path, 1000)
    http.answer = model = ChatModel()
    job = chat_job(http, tmp_path, backend__price=PRICE, limits__max_cost=0.05)
    job = changed(job, backend__rate={"tokens_per_minute": 120_000})
    found = estimate(build_job(job), EstimateOptions(), runtime())
    assert not (tmp_path / "out").exists()
    assert "so the run may stop early" in " ".join(found.warnings)
    model.bill = 0
    summary = run(changed(job, backend__rate={}, limits__max_cost=None))
    assert found.input_tokens.low <= summary.input_tokens <= found.input_tokens.high
    assert found.cost.low <= model.bill <= found.cost.high
    at_the_quota = (summary.input_tokens + summary.output_tokens) / 2000
    assert found.limited_by == "the token quota"
    assert found.seconds.low <= at_the_quota + 5
    assert found.seconds.high >= at_the_quota


def misspelled(row):
    return row["txet"]


def test_a_step_that_always_fails_has_no_row_paid_for_more_than_twice(tmp_path, http):
    tickets(tmp_path, 60)
    http.answer = ChatModel()
    with pytest.raises(Stopped, match="Every row that was tried"):
        run(chat_job(http, tmp_path, steps=[f"{__name__}:misspelled"], resources__unit_rows=60))
    assert len(http.requests) <= 2 * 60


def worker_of(process, port):
    children = psutil.Process(process.pid).children(recursive=True)
    calling = (c for c in children if any(s.raddr[1:] == (port,) for s in c.net_connections()))
    return next(calling)


@pytest.mark.parametrize("victim", ["driver", pytest.param("worker", marks=pytest.mark.slow)])
def test_replies_are_stored_before_their_unit_ends(tmp_path, http, executor, victim):
    """One unit, whose later rows wait until the first 40 are in the output."""
    tickets(tmp_path, 100)
    model, released = ChatModel(), threading.Event()

    def answer(request):
        number = int(prompt_of(request).split()[0].removeprefix("secret"))
        if number >= 40:
            released.wait(200)
        return completion("secret", "length") if number == 3 else model(request)

    http.answer = answer
    job = chat_job(http, tmp_path, backend__price=PRICE, limits__max_cost=1)
    job = changed(job, resources={"unit_rows": 100, "executor": executor})
    job |= {"steps": ["tests.support.steps:without_secrets"]}
    out = tmp_path / "out"
    try:
        with started("run", job_file(tmp_path, job)) as process:
            wait_for(lambda: len(rows(out)) == 40)
            assert Output(out).status().running
            if victim == "driver":
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()
                assert not any(b"secret1" in data for data in files(out).values())
                assert Output(out).status().cost_reserved > 0
                released.set()
                run(job)
            else:
                # The committed rows are enough, should the store have lost the checkpoint.
                (checkpoint,) = out.glob("_shardwork/runs/*/checkpoint-*")
                checkpoint.unlink()
                worker_of(process, http.server_port).kill()
                released.set()
                ended(process)
    finally:
        released.set()
    written = rows(out)
    assert (len(written), written["3"]["finish_reason"]) == (100, "length")
    assert "secret" not in json.dumps([row["text"] for row in written.values()])
    sent = Counter(int(prompt_of(one).split()[0].removeprefix("secret")) for one in http.requests)
    assert {sent[number] for number in range(40)} == {1}
    status = Output(out).status()
    assert status.cost + status.cost_reserved >= model.bill
    assert Output(out).verify().ok


@pytest.mark.slow
def test_a_retry_that_is_killed_keeps_its_replies_and_the_rows_that_it_had_not_reached(
    tmp_path, http
):
    tickets(tmp_path, 60)
    http.answer = lambda request: completion("cut", "length")
    job = chat_job(http, tmp_path, limits__max_failure_rate=1, resources__unit_rows=60)
    run(job)
    released, out = threading.Event(), tmp_path / "out"
    http.answer = lambda r: (len(prompt_of(r)) < 100 or released.wait(200)) and completion("whole")
    try:
        with started("retry", out):
            wait_for(lambda: sum(not row["error"] for row in rows(out).values()) == 19)
    finally:
        released.set()
    assert (len(rows(out)), run(job).processed, Output(out).verify().ok) == (60, 0, True)
    summary = run(job, retry=True)
    assert (summary.processed, summary.succeeded) == (41, 60)
