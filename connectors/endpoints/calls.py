"""What every service's client is given, and the ways in which it fails."""

import math
from collections.abc import Iterable, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import Literal, NamedTuple, Protocol

from shardwork.connectors.errors import FatalError, RowError
from shardwork.connectors.secrets import scrub

_EXCERPT_LENGTH = 400

ErrorKind = Literal[
    "rejected", "too_large", "bad_response", "model_error", "timeout", "unavailable", "throttled"
]


class Call(NamedTuple):
    body: bytes
    content_type: str
    form: str = ""
    """What the body holds, with none of its values."""

    def __str__(self) -> str:
        kind = self.content_type.partition("; boundary")[0]
        return f"{len(self.body):,} bytes of {kind}" + (f", {self.form}" if self.form else "")


class CallError(Exception):
    """One call has failed. Whether that costs its row is not yet known."""

    of_each_row = False
    """The reply has an answer for each row, so splitting the batch would show nothing."""
    fatal = ""
    """What to stop the run with, unless other calls get through."""

    def __init__(
        self, kind: ErrorKind, message: str, wait: float = 0, crowded: bool = False
    ) -> None:
        """`wait` is what the service asks for, and `crowded` says that it has too many calls."""
        super().__init__(message)
        self.kind: ErrorKind = kind
        self.wait, self.crowded = wait, crowded

    @property
    def is_refusal(self) -> bool:
        """The endpoint has answered, and would answer the same again."""
        return self.kind in ("rejected", "too_large", "bad_response")

    def as_row_error(self) -> RowError:
        assert self.kind != "throttled"
        return RowError(self.kind, str(self))


class Client(Protocol):
    secrets: list[str]

    async def send(self, call: Call) -> bytes:
        """Makes one request. Raises Fault, or FatalError where no request can succeed."""

    async def close(self) -> None: ...


class Renewal:
    """Credentials are renewed when they are refused. New ones that are refused too end the run."""

    def __init__(self) -> None:
        self.generation = 0
        self._untried = False

    def accepted(self, generation: int) -> None:
        self._untried &= generation != self.generation

    def is_due(self, generation: int, message: str) -> bool:
        """After a refusal. False if another call has already renewed them."""
        if generation != self.generation:
            return False
        if self._untried:
            raise FatalError(message)
        self.generation, self._untried = generation + 1, True
        return True


def excerpt(reply: bytes | str, secrets: Iterable[str]) -> str:
    text = reply[: 1 << 16]
    text = text.decode(errors="replace") if isinstance(text, bytes) else text
    # Scrubbed before it is cut, so that no half of a secret is left.
    text = " ".join(scrub(text, secrets).split())
    return text[:_EXCERPT_LENGTH] + "..." * (len(text) > _EXCERPT_LENGTH) or "(empty)"


def too_long(most: int) -> CallError:
    return CallError("bad_response", f"The reply is over backend.max_response_bytes ({most:,}).")


def wait_asked(headers: Mapping[str, str]) -> float:
    """In seconds, or 0. The mapping must find a header by its lower-case name."""
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1)):
        with suppress(ValueError):
            if 0 <= (seconds := float(headers.get(name, "")) * unit) < math.inf:
                return seconds
    with suppress(ValueError, TypeError, OverflowError):
        # By the server's own clock, where it gives that.
        now = parsedate_to_datetime(headers["date"]) if "date" in headers else datetime.now(UTC)
        return max((parsedate_to_datetime(headers.get("retry-after", "")) - now).total_seconds(), 0)
    return 0


def kind_of_status(status: int) -> ErrorKind | None:
    """None where no request can succeed."""
    if status in (401, 402, 403, 404, 405, 407, 410, 501) or status < 400:
        return None
    if status in (408, 409, 425) or status >= 500:
        return "unavailable"
    return "throttled" if status == 429 else "too_large" if status == 413 else "rejected"
