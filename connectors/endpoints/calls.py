"""The interface of an endpoint's client: the call that it sends, and the errors that it raises."""

import math
from collections.abc import Iterable, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import Literal, NamedTuple, Protocol

from shardwork.connectors.errors import FatalError, RowError
from shardwork.connectors.secrets import scrub

MAX_WORKER_CONCURRENCY = 256
"""The maximum number of calls that one worker has in flight."""

_EXCERPT_LENGTH = 400

ErrorKind = Literal[
    "rejected", "too_large", "bad_response", "model_error", "timeout", "unavailable", "throttled"
]


class Call(NamedTuple):
    """The body of one request to an endpoint."""

    body: bytes
    content_type: str
    form: str = ""
    """A description of the body's structure for messages, with none of its values."""

    def __str__(self) -> str:
        kind = self.content_type.partition("; boundary")[0]
        text = f"{len(self.body):,} bytes of {kind}"
        return f"{text}, {self.form}" if self.form else text


class CallError(Exception):
    """The failure of one call. `RetryingClient` decides whether it fails the call's rows."""

    is_per_row = False
    """The reply has an answer for each row, so splitting the batch would show nothing."""
    stop_message = ""
    """If set, the run stops with this message unless other calls succeed."""

    def __init__(
        self, kind: ErrorKind, message: str, retry_after: float = 0, overloaded: bool = False
    ) -> None:
        """Describe a failed call. `retry_after` is the seconds that the service asks to wait.

        `overloaded` is set when the service signals that it gets too many calls.
        """
        super().__init__(message)
        self.kind: ErrorKind = kind
        self.retry_after = retry_after
        self.overloaded = overloaded

    @property
    def is_refusal(self) -> bool:
        """Whether the endpoint has replied, and would reply the same to a retry."""
        return self.kind in ("rejected", "too_large", "bad_response")

    def as_row_error(self) -> RowError:
        assert self.kind != "throttled"
        return RowError(self.kind, str(self))


class EndpointClient(Protocol):
    """The client of one endpoint. It tries once and classifies errors."""

    secrets: list[str]
    """The values to remove from messages."""

    async def send(self, call: Call) -> bytes:
        """Return the reply's body. Raises CallError, or FatalError if no request can succeed."""

    async def close(self) -> None: ...


class CredentialRenewal:
    """The state of credentials that are renewed when refused.

    If the renewed ones are refused before any call succeeds, the run stops.
    """

    def __init__(self) -> None:
        self.generation = 0
        self._unconfirmed = False

    def record_accepted(self, generation: int) -> None:
        """Record that the credentials of this generation were accepted."""
        if generation == self.generation:
            self._unconfirmed = False

    def record_refused(self, generation: int, message: str) -> bool:
        """Record a refusal, and return whether to renew. False if another call already has."""
        if generation != self.generation:
            return False
        if self._unconfirmed:
            raise FatalError(message)
        self.generation += 1
        self._unconfirmed = True
        return True


def excerpt(reply: bytes | str, secrets: Iterable[str]) -> str:
    """The start of a reply for a message: one line, without secrets."""
    text = reply[: 1 << 16]
    if isinstance(text, bytes):
        text = text.decode(errors="replace")
    # Scrubbed before it is truncated, so that no half of a secret is left.
    text = " ".join(scrub(text, secrets).split())
    if len(text) > _EXCERPT_LENGTH:
        return text[:_EXCERPT_LENGTH] + "..."
    return text or "(empty)"


def reply_too_long(max_bytes: int) -> CallError:
    message = f"The reply is over backend.max_response_bytes ({max_bytes:,})."
    return CallError("bad_response", message)


def parse_retry_after(headers: Mapping[str, str]) -> float:
    """The seconds that a reply asks to wait, or 0. `headers` must accept lower-case names."""
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1)):
        with suppress(ValueError):
            seconds = float(headers.get(name, "")) * unit
            if 0 <= seconds < math.inf:
                return seconds
    with suppress(ValueError, TypeError, OverflowError):
        # A date is compared with the server's own clock, if the reply has that.
        now = parsedate_to_datetime(headers["date"]) if "date" in headers else datetime.now(UTC)
        retry_at = parsedate_to_datetime(headers.get("retry-after", ""))
        return max((retry_at - now).total_seconds(), 0)
    return 0


def kind_of_status(status: int) -> ErrorKind | None:
    """The kind of error that an HTTP status means. None if no request can succeed."""
    if status in (401, 402, 403, 404, 405, 407, 410, 501) or status < 400:
        return None
    if status in (408, 409, 425) or status >= 500:
        return "unavailable"
    if status == 429:
        return "throttled"
    return "too_large" if status == 413 else "rejected"
