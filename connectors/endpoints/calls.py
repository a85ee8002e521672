"""The interface of an endpoint's client: the call that it sends, and the errors that it raises."""

import math
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import Any, Generic, Literal, NamedTuple, Protocol, TypeVar

from shardwork.connectors.blame import Fault
from shardwork.connectors.endpoints.quota_headers import QuotaHeaders
from shardwork.connectors.errors import Cause
from shardwork.connectors.secrets import scrub

MAX_WORKER_CONCURRENCY = 256
"""The maximum number of calls that one worker has in flight."""

_EXCERPT_LENGTH = 400
# These come with a 400, a 422 or a 429.
_TOO_LONG = re.compile(
    # OpenAI
    rb"audio duration [\d.]+ seconds is longer than|context_length_exceeded|Request too large for"
    # vLLM and SGLang
    rb"|maximum context length|longer than the (maximum model|model's context) length"
    # llama.cpp, Text Generation Inference and Gemini
    rb"|exceed_context_size_error|`inputs` (tokens \+|must have less)|exceeds the maximum number of"
    rb" tokens"
)

T_co = TypeVar("T_co", covariant=True)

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


class EndpointReply(NamedTuple):
    """The reply to a call that has succeeded."""

    body: bytes
    quota: QuotaHeaders = QuotaHeaders()


class Demand(NamedTuple):
    """What is known of a call's tokens before it is sent."""

    size: int = 0
    """The bytes of its text."""
    max_output: int | None = 0
    pixels: int = 0
    """Of its image."""


class Tokens(NamedTuple):
    """The tokens of one call."""

    input: float = 0
    output: float = 0


class Receipt(NamedTuple):
    """What a parsed reply says of its call."""

    tokens: Tokens | None = None
    may_repeat: bool = True
    """Whether the call may be sent again as a control."""


@dataclass(frozen=True, slots=True, eq=False)
class Exchange(Generic[T_co]):
    """A call, with the parser of its reply."""

    call: Call
    read: Callable[[bytes], T_co]
    """Parses the reply, or raises CallError."""
    rows: int = 1
    describe: Callable[[Call], str] = str
    demand: Demand = Demand()  # noqa: RUF009
    receipt: Callable[[Any], Receipt] = lambda parsed: Receipt()
    """Is given what `read` returns."""

    def __str__(self) -> str:
        return self.describe(self.call)


class CallError(Exception):
    """The failure of one call. `blame.judge` decides whether it fails the call's row."""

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
        self.quota = QuotaHeaders()
        self.may_be_billed = kind in ("timeout", "bad_response")
        """Whether the model may have answered, though no usable reply came."""

    def after_sending(self) -> "CallError":
        """Mark the failure as one that came once the endpoint had the call."""
        self.may_be_billed = True
        return self

    @property
    def fault(self) -> Fault:
        # A maintenance page may come with any status, 200 included.
        return "error_page" if self.kind == "bad_response" else self.kind

    @property
    def is_verdict(self) -> bool:
        """Whether the endpoint has plainly refused this request, and would do so again."""
        return self.fault in ("rejected", "too_large")

    @property
    def cause(self) -> Cause:
        """What its row is written with, if that is to blame."""
        return "unavailable" if self.kind == "throttled" else self.kind


class ErrorPage(CallError):
    """A refusal in HTML, which is more likely from a proxy than from the model's server."""

    def __init__(self, message: str) -> None:
        super().__init__("rejected", message)

    @property
    def fault(self) -> Fault:
        return "error_page"


class AccessError(CallError):
    """A refusal that is about the address, credentials or account, unless other calls succeed."""

    def __init__(self, diagnosis: str, message: str) -> None:
        """`diagnosis` is what to tell the user if no call succeeds."""
        super().__init__("rejected", message)
        self.diagnosis = diagnosis

    @property
    def fault(self) -> Fault:
        return "no_access"


class NoCredit(AccessError):
    """A refusal because the account's credit or spending limit is used up."""

    def __init__(self, message: str) -> None:
        super().__init__("The account has no quota left.", message)


class EndpointClient(Protocol):
    """The client of one endpoint. It tries once and classifies errors."""

    secrets: list[str]
    """The values to remove from messages."""

    async def send(self, call: Call) -> EndpointReply:
        """Return the reply. Raises CallError, or FatalError if no request can succeed."""

    async def close(self) -> None: ...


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


def proxy_refusal(message: str) -> AccessError:
    diagnosis = "The proxy lets no request through: check HTTPS_PROXY, HTTP_PROXY and NO_PROXY."
    return AccessError(diagnosis, message)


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
    """The kind of error that an HTTP status means. None for an `AccessError`."""
    if status in (401, 402, 403, 404, 405, 407, 410, 501) or status < 400:
        return None
    if status in (408, 409, 425) or status >= 500:
        return "unavailable"
    if status == 429:
        return "throttled"
    return "too_large" if status == 413 else "rejected"


def says_too_long(error_reply: bytes) -> bool:
    """Whether a refusal says that the input is more than the model or the whole quota takes."""
    return bool(_TOO_LONG.search(error_reply))
