"""Shares one rate, one number of calls in flight and one budget among all the workers.

Workers report ten times a second, and nothing is sent per call. The cluster's calls go out on
numbered beats, evenly spaced, and each worker owns every n-th beat. A share is handed on only once
its last owner has reported giving it up, or has been silent for too long.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from shardwork.connectors.ratelimit.adaptive import AdaptiveConcurrency, AdaptiveRate, Sample
from shardwork.connectors.text import counted

REPORT_SECONDS = 0.1
GRANT_SECONDS = 2.0
"""A worker that hears nothing for this long stops sending."""
MAX_WORKER_CONCURRENCY = 256
"""For one worker."""
REFUSALS_TO_STOP = 20

_SILENCE_OF_THE_DEAD = 3.0
_LEAST_ALLOWANCE = 32


class Quota(NamedTuple):
    rate: float = math.inf
    slots: float = math.inf
    search: bool = False
    budget: int | None = None
    has_success: bool = False
    """Whether some row is known to have succeeded."""


class Stop(NamedTuple):
    message: str
    at_once: bool = True
    """Calls in flight are dropped, and not waited for."""


@dataclass(slots=True)
class Report:
    """A worker's state, and what it has seen since its last report."""

    worker: str
    cuts: int = 0
    active: bool = False
    waiting: bool = False
    in_flight: int = 0
    slots: int = 0
    sent_in_all: int = 0
    allowance: float = 0
    sent: int = 0
    succeeded: int = 0
    latencies: float = 0
    throttles: int = 0
    judged: int = 0
    judged_throttles: int = 0
    pause: float = 0
    refusals: int = 0
    refusal: str = ""
    stop: Stop | None = None


class Usage(NamedTuple):
    """Of the whole cluster, so far."""

    requests: int = 0
    throttled: int = 0
    crowded: float = 0
    """The share of the time in which calls waited for a slot."""
    latency: float = 0
    """The mean seconds of a call that succeeded."""


class Grant(NamedTuple):
    slots: int = 0
    rate: float = math.inf
    beat: float = 0
    """The number of the beat that is due now."""
    lane: int = 0
    lanes: int = 1
    allowance: float = 0
    """More calls out of the budget."""
    pause: float = 0
    cuts: int = 0
    successes: int = 0
    has_success: bool = False
    stop: Stop | None = None
    usage: Usage = Usage()


@dataclass(slots=True)
class _Share:
    heard: float = 0
    active: bool = False
    in_flight: int = 0
    slots: int = 0
    beats: float = 0
    sent: int = 0
    allowance: float = 0


class RateCoordinator:
    def __init__(self, quota: Quota) -> None:
        self._quota, self._has_success = quota, quota.has_success
        self._rate = AdaptiveRate(quota.rate, quota.search)
        self._slots = AdaptiveConcurrency()
        self._live: dict[str, _Share] = {}
        self._silent: dict[str, _Share] = {}
        self._then: float | None = None
        self._beat = self._paused_until = self._latencies = 0.0
        self._throttled = self._refusals = self._busy_reports = self._crowded_reports = 0
        self._successes, self._refusal = 0, ""
        self._stop: Stop | None = None

    def grant(self, report: Report, now: float) -> Grant:
        self._learn(report, now)
        mine = self._register(report, now)
        others = [share for share in self._live.values() if share is not mine]
        everyone = [*self._live.values(), *self._silent.values()]
        sent = sum(share.sent for share in everyone)
        doubted = self._refusals >= REFUSALS_TO_STOP and not self._has_success
        self._stop = self._stop or report.stop or self._reason_to_stop(report, sent, doubted)

        slots = self._slots.slots if self._quota.search else self._quota.slots
        # With fewer slots than workers, those that came first have them.
        owners = [share for share in self._live.values() if share.active]
        owners = [] if doubted else owners[: int(min(slots, len(owners)))]
        lane = next((place for place, share in enumerate(owners) if share is mine), None)
        granted, allowance, mine.beats = 0, 0.0, 0.0
        if lane is not None and sum(share.beats for share in others) + 1 / len(owners) < 1.0001:
            slots = int(min(slots, MAX_WORKER_CONCURRENCY * len(owners)))
            fair = slots // len(owners) + (lane < slots % len(owners))
            granted = max(min(fair, slots - sum(share.slots for share in others)), 0)
            mine.beats = 1 / len(owners)
        if granted:
            allowance = self._allowance(report, everyone, len(owners))
        mine.slots = max(mine.slots, granted)
        mine.allowance += allowance
        return Grant(
            slots=granted,
            rate=self._rate.rate,
            beat=self._beat,
            lane=lane or 0,
            lanes=len(owners) or 1,
            allowance=allowance,
            pause=max(self._paused_until - now, 0),
            cuts=self._rate.cuts,
            successes=self._successes,
            has_success=self._has_success,
            stop=self._stop,
            usage=Usage(
                sent,
                self._throttled,
                self._crowded_reports / max(self._busy_reports, 1),
                self._latencies / max(self._successes, 1),
            ),
        )

    def _learn(self, report: Report, now: float) -> None:
        then, self._then = now if self._then is None else self._then, now
        # If nobody has been heard, the silence may be the governor's own.
        for share in self._live.values() if now - then > 1 else ():
            share.heard += now - then
        paused = max(min(self._paused_until, now) - then, 0)
        # A longer gap is one in which no worker had anything to send.
        seconds = min(now - then - paused, 3 * REPORT_SECONDS)
        if math.isfinite(self._rate.rate):
            self._beat += (now - then) * self._rate.rate
        judged = (report.judged, report.judged_throttles) if report.cuts == self._rate.cuts else ()
        sample = Sample(seconds, paused, report.sent, report.succeeded, *judged)
        self._rate.observe(sample, told_to_wait=bool(report.pause and sample.throttled))
        self._slots.observe(seconds, report.succeeded, report.latencies)
        self._paused_until = max(self._paused_until, now + report.pause)
        self._successes += report.succeeded
        self._latencies += report.latencies
        self._has_success |= report.succeeded > 0
        self._throttled += report.throttles
        self._refusals += report.refusals
        self._refusal = self._refusal or report.refusal
        if report.active and report.slots:
            self._busy_reports += 1
            self._crowded_reports += report.waiting and report.in_flight >= report.slots

    def _register(self, report: Report, now: float) -> _Share:
        self._silent.pop(report.worker, None)
        self._live[report.worker] = mine = _Share(
            heard=now,
            active=report.active,
            in_flight=report.in_flight,
            slots=max(report.slots, report.in_flight),
            sent=report.sent_in_all,
            allowance=report.allowance,
        )
        for worker, share in list(self._live.items()):
            if now - share.heard > _SILENCE_OF_THE_DEAD:
                self._silent[worker] = self._live.pop(worker)
        return mine

    def _allowance(self, report: Report, everyone: list[_Share], owners: int) -> float:
        if self._quota.budget is None:
            return math.inf
        left = self._quota.budget - sum(share.sent + share.allowance for share in everyone)
        wanted = max(2 * report.sent, _LEAST_ALLOWANCE) - report.allowance
        return max(min(wanted, math.ceil(left / owners)), 0)

    def _reason_to_stop(self, report: Report, sent: int, doubted: bool) -> Stop | None:
        # Refusals come back sooner than answers, so the calls in flight get their chance.
        if doubted and not any(share.in_flight for share in self._live.values()):
            return Stop(
                f"The first {self._refusals} rows all failed, so they stay pending. Mend "
                "backend.request or backend.response, or set limits.max_failure_rate to 1 to land "
                f"them as they are. {self._refusal}"
            )
        budget = self._quota.budget
        # A dead worker may have spent all that it was allowed.
        if budget and report.waiting:
            spent = sent + sum(share.allowance for share in self._silent.values())
            if spent >= budget:
                message = f"limits.max_requests is spent ({counted(budget, 'request')})."
                return Stop(message, at_once=False)
        return None
