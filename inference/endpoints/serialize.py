"""The serializer of rows as request bodies: raw bytes, JSON or a multipart form."""

import base64
import datetime
import json
import uuid
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jmespath
from jmespath.exceptions import JMESPathError

from shardwork.connectors.endpoints.calls import Call
from shardwork.connectors.errors import RowError
from shardwork.connectors.text import storable
from shardwork.inference.endpoints.config import RequestSettings

_MAX_DESCRIPTION_CHARS = 200
_TYPE_NAMES = {str: "text", bool: "boolean", type(None): "null"}


class Blob(NamedTuple):
    """Encoded media. With empty `data`, it stands for a format."""

    data: bytes
    media_type: str
    extension: str


class BodySerializer:
    """The writer of request bodies.

    A payload is one row's share of a body. Where the request has no list, it is the whole body.
    """

    def __init__(
        self, settings: RequestSettings, media_key: str | None, language_key: str = "language"
    ) -> None:
        """Put media under `request.field` or else `media_key`. With neither, it is sent bare."""
        self.settings = settings
        self._media_key = settings.field or media_key
        self._language_key = language_key
        self._body_path = jmespath.compile(settings.body) if settings.body else None
        if settings.list_field:
            params = {k: value for k, value in settings.params.items() if k != settings.list_field}
            self._prefix = json_bytes({**params, settings.list_field: []}).removesuffix(b"]}")
            self._separator = b","
            self._suffix = b"]}"
        else:
            self._prefix = b""
            self._separator = b"\n"
            self._suffix = b"\n" if settings.is_list else b""

    def payload(self, record: dict[str, Any], blob: Blob | None) -> Call:
        """Serialize one row. Raises RowError if the settings cannot be applied to it."""
        settings = self.settings
        if blob and settings.encoding == "raw":
            return Call(blob.data, blob.media_type)
        if blob and settings.encoding == "multipart":
            return self._form(record, blob)
        document: Any = record
        if blob:
            text = self._as_text(blob.data)
            document = {**record, self._media_key: text} if self._media_key else text
        document = self._apply_body_path(document)
        if settings.params and not settings.list_field:
            document = _require_object(document, "request.params")
            document = self._with_params(document, has_media=bool(blob))
        if settings.mime_type.startswith("text/"):
            if not isinstance(document, str):
                raise RowError(
                    "invalid_record",
                    f"request.body gives {outline(document)}, but {settings.mime_type} is text.",
                )
            return Call(storable(document).encode(), settings.content_type or "")
        return Call(json_bytes(document), settings.content_type or "application/json")

    def call(self, payloads: Sequence[Call]) -> Call:
        """Join the payloads of a batch into one request."""
        first = payloads[0]
        if not self.settings.is_list:
            return first
        rows = self._separator.join(payload.body for payload in payloads)
        return Call(b"".join([self._prefix, rows, self._suffix]), first.content_type)

    def body_size(self, payload_bytes: int, payloads: int = 1) -> int:
        """Return the size of a body whose payloads have this many bytes together."""
        return len(self._prefix) + payload_bytes + payloads - 1 + len(self._suffix)

    def byte_budget(self, record: dict[str, Any], format: Blob, max_bytes: int) -> int:
        """Return how many bytes of media fit in a body of `max_bytes`."""
        # Base64 encodes three bytes at a time.
        base_size = len(self.payload(record, format._replace(data=bytes(3))).body)
        growth = len(self.payload(record, format._replace(data=bytes(6))).body) - base_size
        if not growth:
            raise RowError("invalid_record", "request.body leaves the media out.")
        return (max_bytes - self.body_size(base_size)) // growth * 3

    def _with_params(self, document: dict[str, Any], *, has_media: bool) -> dict[str, Any]:
        """Add `request.params`. They come first and win, except over a recording's language."""
        merged = {**self.settings.params, **document, **self.settings.params}
        if has_media and document.get("language"):
            merged["language"] = document["language"]
        if self._language_key != "language" and "language" in merged:
            merged[self._language_key] = merged.pop("language")
        return merged

    def _as_text(self, data: bytes) -> Any:
        if self.settings.binary == "hex":
            return data.hex()
        text = base64.b64encode(data).decode()
        return {"b64": text} if self.settings.binary == "b64" else text

    def _apply_body_path(self, document: Any) -> Any:
        if not self._body_path:
            return document
        try:
            shaped = self._body_path.search(document)
        except JMESPathError as error:
            message = f"request.body fails on this record: {error}"
            raise RowError("invalid_record", message) from error
        if _is_all_null(shaped):
            raise RowError("invalid_record", f"request.body finds nothing in {outline(document)}.")
        return shaped

    def _form(self, record: dict[str, Any], blob: Blob) -> Call:
        name = self._media_key or "file"
        shaped = self._body_path.search(record) if self._body_path else record
        document = self._with_params(_require_object(shaped, "a form"), has_media=True)
        fields: list[tuple[str, Any]] = []
        for key, given in document.items():
            values = given if isinstance(given, list) else [given]
            fields += [
                (key, storable(value) if isinstance(value, str) else json_bytes(value))
                for value in values
                if value is not None and key != name
            ]
        fields.append((name, (f"media.{blob.extension}", blob.data, blob.media_type)))
        from urllib3 import encode_multipart_formdata

        body, content_type = encode_multipart_formdata(fields, uuid.uuid4().hex)
        names = ", ".join(key for key, _ in fields)
        description = f"with {names} ({blob.media_type})"
        return Call(body, content_type, description[:_MAX_DESCRIPTION_CHARS])


def json_bytes(value: Any) -> bytes:
    """Return compact, valid JSON in UTF-8."""
    write = partial(json.dumps, ensure_ascii=False, separators=(",", ":"), default=_to_json_type)
    try:
        text = write(value, allow_nan=False)
    except ValueError:
        # JSON has no NaN, which in a table stands for a missing value.
        text = write(json.loads(write(value), parse_constant=lambda name: None))
    # A lone surrogate becomes the escape that it was read from.
    return text.encode(errors="backslashreplace")


def outline(value: Any, depth: int = 4) -> str:
    """Describe the keys and types in a JSON value, without the user's data."""
    if isinstance(value, dict):
        if not depth:
            return "{...}"
        entries = ", ".join(f"{key}: {outline(inner, depth - 1)}" for key, inner in value.items())
        return "{" + entries[:_MAX_DESCRIPTION_CHARS] + "}"
    if isinstance(value, list):
        return f"[{outline(value[0], depth - 1)}]" if value and depth else "[]"
    return _TYPE_NAMES.get(type(value), "number")


def describe_call(call: Call) -> str:
    """Describe a request for an error message."""
    if call.form or "json" not in call.content_type:
        return str(call)
    first_line = call.body.partition(b"\n")[0]
    try:
        return f"{call}, {outline(json.loads(first_line))}"
    except ValueError:
        return str(call)


def _to_json_type(value: Any) -> Any:
    """Convert a value that Parquet can hold and JSON cannot."""
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return value.isoformat() if isinstance(value, datetime.date | datetime.time) else str(value)


def _require_object(document: Any, needed_by: str) -> dict[str, Any]:
    if not isinstance(document, dict):
        message = f"request.body gives {outline(document)}, but {needed_by} needs an object."
        raise RowError("invalid_record", message)
    return document


def _is_all_null(value: Any) -> bool:
    """Whether a value is null, or holds nothing but nulls."""
    if isinstance(value, dict | list):
        inner = value.values() if isinstance(value, dict) else value
        return bool(value) and all(map(_is_all_null, inner))
    return value is None
