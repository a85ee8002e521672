"""Finds an endpoint's real limits from its throttles and its latency."""

import math
from collections import deque
from typing import NamedTuple

DEFAULT_CONCURRENCY = 8

_FIRST_RATE = 8.0
_LEAST_RATE = 0.05
_GROWTH_A_SECOND = 2.0
_MARGIN = 0.9
_DEEPEST_CUT = 0.25
_SECONDS_BETWEEN_CUTS = 0.4
_LEAST_NOISE = 0.01


class Sample(NamedTuple):
    """What happened since the last one."""

    seconds: float = 0
    """Not counting a pause that the endpoint asked for."""
    paused: float = 0
    sent: int = 0
    succeeded: int = 0
    judged: int = 0
    """The calls sent since the latest cut. Only they say anything of the present rate."""
    throttled: int = 0
    """Among those."""

    def plus(self, other: "Sample") -> "Sample":
        return Sample(*(a + b for a, b in zip(self, other, strict=True)))  # type: ignore[arg-type]


class AdaptiveRate:
    """Cuts the rate to just below what gets through, stays near that, and then climbs past it."""

    def __init__(self, most: float, search: bool) -> None:
        self.rate = min(most, _FIRST_RATE) if search else most
        self.cuts = 0
        self._most = most
        self._recent: deque[Sample] = deque()
        self._window = self._since_cut = Sample()
        self._ceiling = self._climbed = self._plateau = 0.0
        self._noise = _Noise()

    def observe(self, sample: Sample, told_to_wait: bool) -> None:
        # An endpoint that lets nothing through is down or starting, and no rate would suit it.
        if not (self._recent or sample.succeeded):
            return
        self._remember(sample)
        self._noise.observe(sample)
        window, since_cut = self._window, self._since_cut
        sending = min(window.sent / max(window.seconds, 0.01), self.rate)
        evidence = min(since_cut, window, key=lambda one: one.seconds)
        settled = since_cut.seconds >= _SECONDS_BETWEEN_CUTS
        told = told_to_wait and not self._noise.is_known
        crowded = told or (settled and self._noise.is_exceeded_by(evidence))
        if crowded and evidence.throttled and since_cut.succeeded and sending:
            self._cut(sending, evidence.throttled / max(evidence.judged, 1))
        elif sending >= self.rate / 2:
            self._climb(sample.seconds)

    def _remember(self, sample: Sample) -> None:
        self._since_cut = self._since_cut.plus(sample)
        self._recent.append(sample)
        self._window = self._window.plus(sample)
        while self._window.seconds - self._recent[0].seconds >= max(1, 10 / self.rate):
            oldest = Sample._make(-value for value in self._recent.popleft())
            self._window = self._window.plus(oldest)

    def _cut(self, sending: float, refused: float) -> None:
        ceiling = max(sending * max(1 - refused, _DEEPEST_CUT), _LEAST_RATE)
        ceiling = self._noise.undo(sending, refused, self._since_cut) or ceiling
        # A limit that was met twice at the same place is worth staying near.
        self._plateau = 12 if 0.8 < self._ceiling / ceiling < 1.25 else 3
        self._ceiling, self._climbed, self._since_cut = ceiling, 0, Sample()
        self.rate = min(ceiling * _MARGIN, self._most)
        self.cuts += 1

    def _climb(self, seconds: float) -> None:
        if not self.cuts:
            self.rate = min(self.rate * _GROWTH_A_SECOND**seconds, self._most)
            return
        # At a few calls a second, each throttle is a large share, so they are risked less often.
        self._climbed += seconds * min(self.rate / 2, 1)
        past = self._climbed - self._plateau
        gain = (past / 8) ** 3 if past > 0 else (1 - _MARGIN) * (past / self._plateau) ** 3
        self.rate = min(self._ceiling * (1 + gain), self._most)


class _Noise:
    """Throttles that do not depend on our rate, and would otherwise drive it towards zero.

    Under a real limit, a cut does not lower what gets through. So where a series of cuts has cost
    half of that, the share that was refused meanwhile is tolerated from then on.
    """

    def __init__(self) -> None:
        self._share = _LEAST_NOISE
        self._lately = self._series = Sample()
        self._first_rate = self._goodput = 0.0

    @property
    def is_known(self) -> bool:
        return self._share > _LEAST_NOISE

    def observe(self, sample: Sample) -> None:
        self._lately = lately = self._lately.plus(sample)
        if lately.judged * self._share >= 50:
            seen = lately.throttled / lately.judged
            self._share, self._lately = max(min(self._share, 1.2 * seen), _LEAST_NOISE), Sample()

    def is_exceeded_by(self, sample: Sample) -> bool:
        expected = sample.judged * self._share
        return sample.throttled > expected + 3 * math.sqrt(expected * (1 - self._share))

    def undo(self, sending: float, refused: float, since_cut: Sample) -> float | None:
        """At a cut: the rate from before its series, if the series has been in vain."""
        if sending >= self._first_rate or (refused > 0.6 and since_cut.throttled >= 8):
            self._first_rate, self._goodput, self._series = sending, 0, Sample()
            return None
        self._series = series = self._series.plus(since_cut)
        passed = series.judged - series.throttled
        if passed >= 10:
            self._goodput = max(self._goodput, passed / (series.seconds + series.paused))
        if sending > 0.5 * self._goodput or series.throttled > passed:
            return None
        self._share = max(series.throttled / series.judged, self._share)
        first, self._first_rate, self._lately = self._first_rate, 0, Sample()
        return first


class AdaptiveConcurrency:
    """Allows more calls in flight for as long as they bring more answers, and not only a queue."""

    def __init__(self) -> None:
        self.slots = DEFAULT_CONCURRENCY
        self._unloaded_latency = math.inf
        self._seconds = self._latencies = 0.0
        self._answers = 0

    def observe(self, seconds: float, answers: int, latencies: float) -> None:
        self._seconds += seconds
        self._answers += answers
        self._latencies += latencies
        if self._seconds < 0.5 or self._answers < DEFAULT_CONCURRENCY:
            return
        latency = self._latencies / self._answers
        if self.slots == DEFAULT_CONCURRENCY or latency < self._unloaded_latency:
            self._unloaded_latency = latency
        needed = self._answers / self._seconds * self._unloaded_latency
        self.slots = max(math.ceil(3 * needed), DEFAULT_CONCURRENCY)
        self._seconds = self._latencies = self._answers = 0
