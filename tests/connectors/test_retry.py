"""The retry helper: what it retries, how long it waits and when it gives up."""

import logging
import time
from types import SimpleNamespace

import pytest

from shardwork.connectors import heartbeat
from shardwork.connectors.errors import FatalError, StoreError
from shardwork.connectors.retry import Retry, backoff

DOWN = StoreError("unavailable", "down")


class Flaky:
    """A call that raises the given errors in turn, and then returns its number of attempts."""

    def __init__(self, *errors):
        self.errors = errors
        self.attempts = 0

    def __call__(self):
        self.attempts += 1
        if self.attempts <= len(self.errors):
            raise self.errors[self.attempts - 1]
        return self.attempts


def no_delay(waits):
    return 0


@pytest.mark.parametrize(("failures", "longest"), [(0, 0.1), (3, 0.8), (5, 2), (10_000, 2)])
def test_backoff_doubles_up_to_a_cap_with_jitter(failures, longest):
    waits = {backoff(failures) for _ in range(50)}
    assert longest / 2 <= min(waits) < max(waits) <= longest
    assert backoff(failures, scale=0.01) <= longest * 0.01


def test_transient_errors_are_retried_with_a_heartbeat_at_each_wait():
    waits, beats = [], []
    token = heartbeat.listener.set(lambda: beats.append(1))
    try:
        assert Retry(lambda count: waits.append(count) or 0).run(Flaky(DOWN, DOWN, DOWN)) == 4
    finally:
        heartbeat.listener.reset(token)
    assert (waits, len(beats)) == ([0, 1, 2], 3)


@pytest.mark.parametrize("error", [StoreError("missing", "gone"), KeyError("bug")])
def test_other_errors_are_raised_at_once(error):
    with pytest.raises(type(error)):
        Retry(no_delay).run(Flaky(error))


def test_the_caller_may_say_what_is_transient():
    assert Retry(no_delay).run(Flaky(KeyError()), lambda error: isinstance(error, KeyError)) == 2


@pytest.mark.parametrize("max_attempts", [1, 3])
def test_the_last_attempt_raises_its_own_error(max_attempts):
    call = Flaky(*(StoreError("unavailable", f"attempt {n}") for n in range(1, 9)))
    with pytest.raises(StoreError, match=f"attempt {max_attempts}"):
        Retry(no_delay, max_attempts).run(call)
    assert call.attempts == max_attempts


def test_the_timeout_is_fatal():
    retry = Retry(lambda waits: 0.02, timeout=0.01, subject="store")
    with pytest.raises(FatalError, match=r"The store kept failing for 0\.01 s\. down"):
        retry.run(Flaky(DOWN, DOWN, DOWN))


@pytest.mark.parametrize(
    ("subject", "failures", "delay", "warnings"),
    [("store", 3, 0.1, 0), ("store", 40, 2, 2), ("store", 5, 30, 3), ("", 40, 2, 0)],
)
def test_a_long_wait_for_a_named_subject_is_logged_once_a_minute(
    caplog, monkeypatch, subject, failures, delay, warnings
):
    slept = [time.monotonic()]
    monkeypatch.setattr(
        "shardwork.connectors.retry.time",
        SimpleNamespace(sleep=slept.append, monotonic=lambda: sum(slept)),
    )
    logger = logging.getLogger("shardwork")
    monkeypatch.setattr(logger, "handlers", [caplog.handler])
    monkeypatch.setattr(logger, "propagate", False)
    Retry(lambda waits: delay, timeout=600, subject=subject).run(Flaky(*[DOWN] * failures))
    assert caplog.messages == ["Waiting up to 600 s for the store. down"] * warnings
