"""Writes rows as request bodies: raw bytes, JSON or a form."""

import base64
import datetime
import json
import uuid
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jmespath
from jmespath.exceptions import JMESPathError
from urllib3 import encode_multipart_formdata

from shardwork.connectors.endpoints.calls import Call
from shardwork.connectors.errors import RowError
from shardwork.connectors.text import storable
from shardwork.inference.endpoints.config import RequestSettings

_FORM_LENGTH = 200


class Blob(NamedTuple):
    data: bytes
    media_type: str
    extension: str


class BodySerializer:
    """An entry is one row's share of a body. Where the request has no list, it is the body."""

    def __init__(self, request: RequestSettings, field: str | None) -> None:
        """`field` holds the media, unless the request names another. None: nothing does."""
        self.request, self._field = request, request.field or field
        self._shape = jmespath.compile(request.body) if request.body else None
        self._opening, self._between, self._closing = b"", b"\n", b"\n" * request.is_list
        if request.list_field:
            params = {key: v for key, v in request.params.items() if key != request.list_field}
            empty = json_bytes({**params, request.list_field: []})
            self._opening, self._between, self._closing = empty[:-2], b",", b"]}"

    def entry(self, record: dict[str, Any], blob: Blob | None) -> Call:
        request = self.request
        if blob and request.encoding == "raw":
            return Call(blob.data, blob.media_type)
        if blob and request.encoding == "multipart":
            return self._form(record, blob)
        document: Any = record
        if blob:
            text = self._as_text(blob.data)
            document = {**record, self._field: text} if self._field else text
        document = self._shaped(document)
        if request.params and not request.list_field:
            document = self._with_params(_an_object(document, "request.params"), bool(blob))
        if request.essence.startswith("text/"):
            if not isinstance(document, str):
                message = f"request.body gives {outline(document)}, but {request.essence} is text."
                raise RowError("invalid_record", message)
            return Call(storable(document).encode(), request.content_type or "")
        return Call(json_bytes(document), request.content_type or "application/json")

    def call(self, entries: Sequence[Call]) -> Call:
        first = entries[0]
        if not self.request.is_list:
            return first
        rows = self._between.join(entry.body for entry in entries)
        return Call(b"".join([self._opening, rows, self._closing]), first.content_type)

    def size(self, entry_bytes: int, entries: int = 1) -> int:
        """Of a body whose entries have this many bytes together."""
        return len(self._opening) + entry_bytes + entries - 1 + len(self._closing)

    def room(self, record: dict[str, Any], like: Blob, most: int) -> int:
        """How many bytes of media fit in a body of `most` bytes."""
        empty, some = (len(self.entry(record, like._replace(data=bytes(n))).body) for n in (3, 6))
        if some == empty:
            raise RowError("invalid_record", "request.body leaves the media out.")
        return (most - self.size(empty)) // (some - empty) * 3

    def _with_params(self, document: dict[str, Any], of_media: bool) -> dict[str, Any]:
        """A recording's own language comes before the job's."""
        own = {"language": document["language"]} if of_media and document.get("language") else {}
        return {**self.request.params, **document, **self.request.params, **own}

    def _as_text(self, data: bytes) -> Any:
        if self.request.binary == "hex":
            return data.hex()
        text = base64.b64encode(data).decode()
        return {"b64": text} if self.request.binary == "b64" else text

    def _shaped(self, document: Any) -> Any:
        if not self._shape:
            return document
        try:
            shaped = self._shape.search(document)
        except JMESPathError as error:
            message = f"request.body fails on this record: {error}"
            raise RowError("invalid_record", message) from error
        if _is_void(shaped):
            raise RowError("invalid_record", f"request.body finds nothing in {outline(document)}.")
        return shaped

    def _form(self, record: dict[str, Any], blob: Blob) -> Call:
        name = self._field or "file"
        plain = _an_object(self._shape.search(record) if self._shape else record, "a form")
        fields: list[tuple[str, Any]] = [
            (key, storable(value) if isinstance(value, str) else json_bytes(value))
            for key, values in self._with_params(plain, True).items()
            for value in (values if isinstance(values, list) else [values])
            if value is not None and key != name
        ]
        fields.append((name, (f"media.{blob.extension}", blob.data, blob.media_type)))
        body, content_type = encode_multipart_formdata(fields, uuid.uuid4().hex)
        names = ", ".join(key for key, _ in fields)
        return Call(body, content_type, f"with {names} ({blob.media_type})"[:_FORM_LENGTH])


def json_bytes(value: Any) -> bytes:
    write = partial(json.dumps, ensure_ascii=False, separators=(",", ":"), default=_plain)
    try:
        text = write(value, allow_nan=False)
    except ValueError:
        # JSON has no NaN, which in a table stands for a missing value.
        text = write(json.loads(write(value), parse_constant=lambda name: None))
    # Half a character becomes the escape that it was read from.
    return text.encode(errors="backslashreplace")


def outline(value: Any, depth: int = 4) -> str:
    """The keys and types in a JSON value, without the user's data."""
    if isinstance(value, dict):
        inner = (f"{key}: {outline(one, depth - 1)}" for key, one in value.items())
        return f"{{{', '.join(inner)[:_FORM_LENGTH] if depth else '...'}}}"
    if isinstance(value, list):
        return f"[{outline(value[0], depth - 1) if value and depth else ''}]"
    return {str: "text", bool: "boolean", type(None): "null"}.get(type(value), "number")


def form_of(call: Call) -> str:
    """A request as a message shows it."""
    if call.form or "json" not in call.content_type:
        return str(call)
    try:
        return f"{call}, {outline(json.loads(call.body.partition(bytes([10]))[0]))}"
    except ValueError:
        return str(call)


def _plain(value: Any) -> Any:
    """What Parquet holds and JSON does not."""
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return value.isoformat() if isinstance(value, datetime.date | datetime.time) else str(value)


def _an_object(document: Any, need: str) -> dict[str, Any]:
    if not isinstance(document, dict):
        message = f"request.body gives {outline(document)}, but {need} needs an object."
        raise RowError("invalid_record", message)
    return document


def _is_void(value: Any) -> bool:
    """Null, or made of nothing but nulls."""
    if isinstance(value, dict | list):
        inner = value.values() if isinstance(value, dict) else value
        return bool(value) and all(map(_is_void, inner))
    return value is None
