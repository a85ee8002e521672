"""The `x-ratelimit-*` headers, in which OpenAI and those who follow it report their quotas."""

import math
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

_DURATION = re.compile(r"(\d+(?:\.\d+)?)(ms|s|m|h|$)")
_SECONDS = {"ms": 0.001, "s": 1, "": 1, "m": 60, "h": 3600}
# A larger number is a Unix time, whose clock may not be ours.
_MAX_RESET_SECONDS = 86_400


class QuotaHeaders(NamedTuple):
    """What a reply says of the quota. A header that is absent or unusable limits nothing."""

    tokens_per_minute: float = math.inf
    tokens_left: float = math.inf
    tokens_reset: float = 0
    requests_left: float = math.inf
    requests_reset: float = 0
    """The resets are in seconds from now."""

    @classmethod
    def of(cls, headers: Mapping[str, str]) -> "QuotaHeaders":
        return cls(
            _count(headers.get("x-ratelimit-limit-tokens")) or math.inf,
            _count(headers.get("x-ratelimit-remaining-tokens")),
            _seconds(headers.get("x-ratelimit-reset-tokens")),
            _count(headers.get("x-ratelimit-remaining-requests")),
            _seconds(headers.get("x-ratelimit-reset-requests")),
        )

    def wait_for(self, requests: int, tokens: float) -> float:
        """The seconds until the quota has room for so much."""
        return max(
            self.requests_reset if self.requests_left < requests else 0,
            self.tokens_reset if self.tokens_left < tokens else 0,
        )


def _count(text: str | None) -> float:
    """Azure sends -1 where it has no figure."""
    if text:
        with suppress(ValueError):
            if (count := float(text)) >= 0:
                return count
    return math.inf


def _seconds(text: str | None) -> float:
    """A duration such as `20ms`, `6m0s` or `1.5`."""
    if not text or _DURATION.sub("", text := text.strip()):
        return 0
    seconds = sum(float(amount) * _SECONDS[unit] for amount, unit in _DURATION.findall(text))
    return seconds if seconds <= _MAX_RESET_SECONDS else 0
