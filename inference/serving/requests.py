"""The server's request and reply formats. Media is accepted only as bytes, never as a path."""

import base64
import json
import re
from codecs import BOM_UTF8
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from shardwork.connectors.errors import RowError
from shardwork.connectors.formats.jsonl import parse_line
from shardwork.connectors.media import EmbeddedMedia
from shardwork.inference.endpoints.config import JSON_LINES
from shardwork.inference.endpoints.serialize import json_bytes
from shardwork.inference.rows import RowInput
from shardwork.inference.tasks.base import Task

MAX_ROWS = 500_000

_MEDIA_KEYS = ("b64", "data", "inputs", "content")
_ENVELOPE_KEYS = {"instances", "parameters"}
_DATA_URI = re.compile(r"data:[\w/+.;=-]*;base64,")
_STATUS_BY_CAUSE = {"too_large": 413, "model_error": 500, "unavailable": 503}


class Refusal(Exception):
    """An HTTP error that answers a whole request."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class ParsedRow(NamedTuple):
    """One row of a request, with its media."""

    input: RowInput
    media: EmbeddedMedia | None = None


class ParsedRequest(NamedTuple):
    """A request's body, split into rows. Its reply takes the same `form`."""

    form: Literal["one", "array", "lines", "instances"]
    items: Sequence[Any]
    """Each is a ParsedRow, a line of JSON, or a parsed value."""
    parameters: Any = None


class ServerReply(NamedTuple):
    """An HTTP response, for whichever web server sends it."""

    status: int
    body: bytes
    content_type: str = "application/json"


@dataclass(frozen=True)
class RequestParser:
    """The parser of the request bodies that a job's task accepts."""

    task: Task
    media_field: str | None
    audio_track: int | None = None
    text_field: str | None = None
    """These three are settings of the job's `input`."""

    def check_content_type(self, content_type: str) -> str:
        """Return the type without its parameters. Raises Refusal if the task does not take it."""
        mime_type = content_type.partition(";")[0].strip().lower()
        raw_types = self.task.media.content_types if self.task.has_media(self.media_field) else ()
        if mime_type in ("application/json", *JSON_LINES) or mime_type.startswith(raw_types):
            return mime_type
        accepted = [f"{name}*" if name.endswith("/") else name for name in raw_types]
        accepted.append("application/json or application/jsonlines")
        raise Refusal(
            415,
            f"The Content-Type {mime_type[:100] or '(none)'} is not one of {', '.join(accepted)}.",
        )

    def parse(self, body: bytes, content_type: str, *, from_vertex: bool = False) -> ParsedRequest:
        """Split a body into its rows. Raises Refusal."""
        mime_type = self.check_content_type(content_type)
        if "json" not in mime_type:
            row = ParsedRow(RowInput({}, self.media_field), EmbeddedMedia(body))
            return ParsedRequest("one", [row])
        if mime_type in JSON_LINES:
            _check_row_count(body.count(b"\n"))
            lines = [line for line in body.removeprefix(BOM_UTF8).split(b"\n") if line.strip()]
            if b"\0" in body and not any(line.lstrip().startswith(b'{"') for line in lines):
                raise self._not_json("it is binary")
            return ParsedRequest("lines", lines)
        try:
            document = json.loads(body)
        except (ValueError, RecursionError) as error:
            raise self._not_json(error) from None
        if isinstance(document, list):
            _check_row_count(len(document))
            return ParsedRequest("array", document)
        if not (isinstance(document, dict) and "instances" in document):
            return ParsedRequest("one", [document])
        # A record of the user's may have a field of that name.
        if self.task.media.is_record and not from_vertex and document.keys() - _ENVELOPE_KEYS:
            return ParsedRequest("one", [document])
        if not isinstance(document["instances"], list):
            raise Refusal(400, "`instances` must be a list.")
        _check_row_count(len(document["instances"]))
        return ParsedRequest("instances", document["instances"], document.get("parameters"))

    def parse_row(self, item: Any, request_parameters: Any) -> ParsedRow:
        """Parse one of a request's items. Raises RowError."""
        row, media = self._parse_row(item, request_parameters)
        return ParsedRow(
            replace(row, audio_track=self.audio_track, text_field=self.text_field), media
        )

    def _parse_row(self, item: Any, request_parameters: Any) -> ParsedRow:
        if isinstance(item, ParsedRow):
            return item
        if isinstance(item, bytes):
            item = parse_line(item)
            if isinstance(item, RowError):
                raise item
        if self.text_field and isinstance(item, str):
            item = {self.text_field: item}
        if not self.task.has_media(self.media_field):
            return ParsedRow(RowInput(_require_object(item, "A record")))
        record = {"b64": item} if isinstance(item, str) else _require_object(item, "A row")
        key = self._media_key(record)
        media = EmbeddedMedia(_decode_base64(record[key], key))
        if self.task.media.is_record:
            fields = {name: value for name, value in record.items() if name != key}
            return ParsedRow(RowInput(fields, self.media_field), media)
        row_parameters = _require_object(record.get("parameters") or {}, "`parameters`")
        defaults = _require_object(request_parameters or {}, "`parameters`")
        fields = {**defaults, **row_parameters, **record}
        del fields[key]
        return ParsedRow(replace(self.task.read_parameters(fields), record=fields), media)

    def _media_key(self, record: dict[str, Any]) -> str:
        keys = [key for key in (self.media_field, *_MEDIA_KEYS) if key]
        if not self.task.media.is_record:
            # A manifest's own field may have come along, with a path in it.
            keys.insert(0, self.task.media.name)
        for key in keys:
            if key in record:
                return key
        raise RowError("invalid_record", f"Give the media as base64 under {keys[0]!r}.")

    def _not_json(self, reason: object) -> Refusal:
        message = f"The body is not JSON ({reason})."
        media = self.task.media
        if not media.is_record:
            message += (
                " Send a file's bytes with their own Content-Type, such as "
                f'{media.example_content_type}, or as base64 in {{"{media.name}": "..."}}.'
            )
        return Refusal(400, message)


def reply(
    parsed: ParsedRequest, results: Sequence[bytes | RowError], in_batch_job: bool
) -> ServerReply:
    """Write the rows' results in the form of their request.

    In a batch job an error is a 200 too, since any other status loses the row's whole file.
    """
    bodies = [
        json_bytes(_error_object(one)) if isinstance(one, RowError) else one for one in results
    ]
    if parsed.form == "lines":
        return ServerReply(200, b"".join(line + b"\n" for line in bodies), JSON_LINES[0])
    if parsed.form == "array":
        return ServerReply(200, b"[%s]" % b",".join(bodies))
    if parsed.form == "instances":
        return ServerReply(200, b'{"predictions":[%s]}' % b",".join(bodies))
    (result,) = results
    if in_batch_job or not isinstance(result, RowError):
        return ServerReply(200, bodies[0])
    return ServerReply(_STATUS_BY_CAUSE.get(result.cause, 400), bodies[0])


def refusal_reply(error: Refusal) -> ServerReply:
    return ServerReply(error.status, json_bytes({"error": {"message": str(error)}}))


def _check_row_count(rows: int) -> None:
    if rows > MAX_ROWS:
        raise Refusal(413, f"A request can hold {MAX_ROWS:,} rows.")


def _error_object(error: RowError) -> dict[str, Any]:
    return {"error": {"cause": error.cause, "message": error.message}}


def _require_object(value: Any, name: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise RowError("invalid_record", f"{name} must be a JSON object.")
    return value


def _decode_base64(value: Any, key: str) -> bytes:
    text: Any = value.get("b64") if isinstance(value, dict) else value
    try:
        prefix = _DATA_URI.match(text)
        start = prefix.end() if prefix else 0
        return base64.b64decode("".join(text[start:].split()), validate=True)
    except (ValueError, TypeError):
        message = f"{key!r} must hold the media as base64. Paths and URLs are never opened."
        raise RowError("invalid_record", message) from None
