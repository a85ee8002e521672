"""Reads the rows out of a request, and writes their reply. Media comes only as bytes."""

import base64
import json
import re
from codecs import BOM_UTF8
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from shardwork.connectors.errors import RowError
from shardwork.connectors.formats.jsonl import parse_line
from shardwork.connectors.media import EmbeddedMedia
from shardwork.inference.endpoints.config import JSON_LINES
from shardwork.inference.endpoints.serialize import json_bytes
from shardwork.inference.rows import RowInput
from shardwork.inference.tasks.base import Task

MOST_ROWS = 500_000

_MEDIA_KEYS = ("b64", "data", "inputs", "content")
_ENVELOPE = {"instances", "parameters"}
_DATA_URI = re.compile(r"data:[\w/+.;=-]*;base64,")


class Refusal(Exception):
    """A request that is answered with an error as a whole."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class ParsedRow(NamedTuple):
    request: RowInput
    media: EmbeddedMedia | None = None


class ParsedRequest(NamedTuple):
    form: Literal["one", "array", "lines", "instances"]
    items: Sequence[Any]
    """Each is a Row, a line of JSON, or a parsed value."""
    parameters: Any = None


class Reply(NamedTuple):
    status: int
    body: bytes
    content_type: str = "application/json"


@dataclass(frozen=True)
class Dialect:
    task: Task
    media_field: str | None
    """The job's `input.media`."""

    def accept(self, content_type: str) -> str:
        """The type without its parameters. Raises Refusal before the body is read."""
        essence = content_type.partition(";")[0].strip().lower()
        raw = self.task.media.content_types if self.task.has_media(self.media_field) else ()
        if essence in ("application/json", *JSON_LINES) or essence.startswith(raw):
            return essence
        known = ", ".join([*(one.replace("/", "/*") if one[-1] == "/" else one for one in raw), ""])
        raise Refusal(
            415,
            f"The Content-Type {essence[:100] or '(none)'} is not one of "
            f"{known}application/json or application/jsonlines.",
        )

    def parse(self, body: bytes, content_type: str, from_vertex: bool = False) -> ParsedRequest:
        essence = self.accept(content_type)
        if "json" not in essence:
            return ParsedRequest(
                "one", [ParsedRow(RowInput({}, self.media_field), EmbeddedMedia(body))]
            )
        if essence in JSON_LINES:
            self._count(body.count(b"\n"))
            lines = [line for line in body.removeprefix(BOM_UTF8).split(b"\n") if line.strip()]
            if b"\0" in body and not any(line.lstrip().startswith(b'{"') for line in lines):
                raise self._not_json("it is binary")
            return ParsedRequest("lines", lines)
        try:
            document = json.loads(body)
        except (ValueError, RecursionError) as error:
            raise self._not_json(error) from None
        if isinstance(document, list):
            self._count(len(document))
            return ParsedRequest("array", document)
        if not (isinstance(document, dict) and "instances" in document):
            return ParsedRequest("one", [document])
        # A record of the user's may have a field of that name.
        if self.task.media.is_record and not from_vertex and document.keys() - _ENVELOPE:
            return ParsedRequest("one", [document])
        if not isinstance(document["instances"], list):
            raise Refusal(400, "`instances` must be a list.")
        self._count(len(document["instances"]))
        return ParsedRequest("instances", document["instances"], document.get("parameters"))

    def row(self, item: Any, shared: Any) -> ParsedRow:
        """Raises RowError."""
        if isinstance(item, ParsedRow):
            return item
        if isinstance(item, bytes) and isinstance(item := parse_line(item), RowError):
            raise item
        if not self.task.has_media(self.media_field):
            return ParsedRow(RowInput(_an_object(item, "A record")))
        record = {"b64": item} if isinstance(item, str) else _an_object(item, "A row")
        key = self._media_key(record)
        media = EmbeddedMedia(_decoded(record[key], key))
        if self.task.media.is_record:
            fields = {name: value for name, value in record.items() if name != key}
            return ParsedRow(RowInput(fields, self.media_field), media)
        own = _an_object(record.get("parameters") or {}, "`parameters`")
        parameters = {**_an_object(shared or {}, "`parameters`"), **own, **record}
        return ParsedRow(self.task.read_parameters(parameters), media)

    def _media_key(self, record: dict[str, Any]) -> str:
        keys = [key for key in (self.media_field, *_MEDIA_KEYS) if key]
        if not self.task.media.is_record:
            # A manifest's own field may have come along, with a path in it.
            keys.insert(0, self.task.media.name)
        for key in keys:
            if key in record:
                return key
        raise RowError("invalid_record", f"Give the media as base64 under {keys[0]!r}.")

    def _count(self, rows: int) -> None:
        if rows > MOST_ROWS:
            raise Refusal(413, f"A request can hold {MOST_ROWS:,} rows.")

    def _not_json(self, reason: object) -> Refusal:
        message = f"The body is not JSON ({reason})."
        if not self.task.media.is_record:
            message += (
                f" Send a file's bytes with their own Content-Type, such as "
                f'{self.task.media.example_content_type}, or as base64 in {{"{self.task.media.name}": "..."}}.'
            )
        return Refusal(400, message)


def reply(asked: ParsedRequest, results: Sequence[bytes | RowError], in_batch_job: bool) -> Reply:
    """In a batch job an error is a 200 too, since any other status loses the row's whole file."""
    written = [json_bytes(_error(one)) if isinstance(one, RowError) else one for one in results]
    if asked.form == "lines":
        return Reply(200, b"".join(line + b"\n" for line in written), JSON_LINES[0])
    if asked.form != "one":
        listed = b"[%s]" % b",".join(written)
        return Reply(200, listed if asked.form == "array" else b'{"predictions":%s}' % listed)
    (one,) = results
    if in_batch_job or not isinstance(one, RowError):
        return Reply(200, written[0])
    statuses = {"too_large": 413, "model_error": 500, "unavailable": 503}
    return Reply(statuses.get(one.cause, 400), written[0])


def refusal(error: Refusal) -> Reply:
    return Reply(error.status, json_bytes({"error": {"message": str(error)}}))


def _error(error: RowError) -> dict[str, Any]:
    return {"error": {"cause": error.cause, "message": error.message}}


def _an_object(value: Any, name: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise RowError("invalid_record", f"{name} must be a JSON object.")
    return value


def _decoded(value: Any, key: str) -> bytes:
    text: Any = value.get("b64") if isinstance(value, dict) else value
    try:
        start = prefix.end() if (prefix := _DATA_URI.match(text)) else 0
        return base64.b64decode("".join(text[start:].split()), validate=True)
    except (ValueError, TypeError):
        message = f"{key!r} must hold the media as base64. Paths and URLs are never opened."
        raise RowError("invalid_record", message) from None
