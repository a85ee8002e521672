"""The `request` and `response` sections of a backend, and which of their settings go together."""

import re
from typing import Annotated, Any, Literal, Self

import jmespath
from jmespath.exceptions import JMESPathError
from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    JsonValue,
    PositiveInt,
    model_validator,
)

from shardwork.inference.settings import MayChange, Settings

JSON_LINES = ("application/jsonlines", "application/jsonl", "application/x-ndjson")
MIN_CHUNK_SECONDS = 3

_CHAINING_NODES = ("subexpression", "index_expression", "pipe", "flatten")


def _valid_jmespath(path: str) -> str:
    try:
        _check_functions(jmespath.compile(path).parsed)
    except (JMESPathError, RecursionError) as error:
        raise ValueError(f"not a JMESPath: {str(error).splitlines()[0].rstrip(':')}") from None
    return path


def _check_functions(node: Any) -> None:
    if not isinstance(node, dict):
        return
    functions = jmespath.functions.Functions.FUNCTION_TABLE
    if node["type"] == "function_expression" and node["value"] not in functions:
        raise ValueError(f"JMESPath has no function {node['value']}")
    for child in node["children"]:
        _check_functions(child)


def fields_read(path: str) -> set[str]:
    """Return the top-level fields that a JMESPath reads."""

    def fields_of(node: Any) -> set[str]:
        if node["type"] == "field":
            return {node["value"]}
        if node["type"] == "expref":
            return set()
        children = node["children"]
        # In a chain, only the first step reads the record itself.
        if node["type"] in _CHAINING_NODES or "projection" in node["type"]:
            children = children[:1]
        return set().union(*map(fields_of, children))

    return fields_of(jmespath.compile(path).parsed)


def header_text(value: str) -> str:
    """Validate and strip a header's value. A key read from a file often ends with a line break."""
    value = value.strip()
    if not re.fullmatch(r"[\t\x20-\x7e]*", value):
        raise ValueError("a header can hold only ASCII, on one line")
    return value


JmesPath = Annotated[str, AfterValidator(_valid_jmespath)]
HeaderText = Annotated[str, AfterValidator(header_text)]


class RequestSettings(Settings):
    """What is sent to a remote model for each row."""

    encoding: Literal["raw", "json", "multipart"] | None = Field(
        None,
        description="The media's bytes, JSON with the media encoded, or a form. Default: `json` "
        "for records or with `field`, `params`, `body`, `binary` or a list; otherwise `raw`.",
    )
    field: str | None = Field(
        None,
        description="The key that holds the media. Default: `audio`, `image` or `input.media`; in "
        "a form, `file`.",
    )
    params: dict[str, JsonValue] = Field(
        {}, description="Added to each body, overriding keys of the same name."
    )
    body: JmesPath | None = Field(
        None,
        description="A JMESPath that shapes the JSON, such as `{content: text}`. Nothing else is "
        "sent. A record that gives only nulls is `invalid_record`.",
    )
    binary: Literal["base64", "b64", "hex"] | None = Field(
        None,
        description='How JSON holds the media. Default: `base64`. `b64` is `{"b64": ...}`, the '
        "whole body or instance unless `field` is set.",
    )
    list_field: str | None = Field(
        None,
        description="The key that holds a list of rows. For one row a line, set `content_type: "
        "application/jsonlines` instead.",
    )
    batch_size: Annotated[PositiveInt | None, MayChange] = Field(
        None,
        description="Rows per request, where it has a list. Default: 1; for `vertex-batch`, 4 "
        "media files or 64 records.",
    )
    content_type: HeaderText | None = Field(
        None,
        description="Default: the detected MIME type, such as `audio/wav`. It converts nothing.",
    )
    accept: HeaderText = Field("application/json", description="The Accept header.")
    transcode: Literal["wav", "flac", "jpeg", "png"] | None = Field(
        None, description="Send all media in this format. Audio is 16 kHz, mono, 16-bit."
    )
    max_bytes: Annotated[int | None, MayChange] = Field(
        None, ge=256, description="The largest encoded body. Default: the service's limit."
    )
    max_seconds: float | None = Field(
        None,
        ge=MIN_CHUNK_SECONDS,
        description="Longer audio is split into chunks at pauses. Some servers silently drop what "
        "follows 30 s.",
    )
    max_side: int | None = Field(
        None, ge=16, description="A larger image is shrunk to this many pixels a side."
    )

    @property
    def mime_type(self) -> str:
        """The content type without its parameters."""
        return (self.content_type or "").partition(";")[0].strip().lower()

    @property
    def is_list(self) -> bool:
        """Whether a request holds a list of rows."""
        return bool(self.list_field) or self.mime_type in JSON_LINES

    @property
    def implies_json(self) -> bool:
        """Whether a setting is given that a raw body could not use."""
        return bool(self.field or self.params or self.body or self.binary or self.is_list)

    def check(self, *, has_media: bool, example_type: str) -> None:
        """Raise ValueError for settings that do not go together, once `encoding` is resolved.

        `example_type` is a content type of the task's media. It is empty if that may be text.
        """
        if not has_media:
            fix = "needs media. For a record, use encoding: json, and request.body to shape it"
            _require(self.encoding == "json", f"encoding: {self.encoding} {fix}")
            for name in ("field", "binary"):
                _require(not getattr(self, name), f"{name} {fix}")
        _require(
            not self.mime_type.startswith("multipart/"),
            "content_type: for a form, remove it and use encoding: multipart",
        )
        _require(self.field not in self.params, f"params has {self.field}, which is request.field")
        if self.encoding == "raw" and example_type:
            self.refuse_binary_as_text(example_type)
        if self.encoding == "raw":
            self._refuse_unused("field", "params", "body", "binary", "list_field")
        elif self.encoding == "multipart":
            self._refuse_unused("binary", "list_field")
        else:
            self._check_json_content_type()
        _require(
            (self.batch_size or 1) == 1 or (self.is_list and self.encoding == "json"),
            "batch_size above 1 needs a list in the request. With encoding: json, set "
            "request.list_field, or request.content_type: application/jsonlines",
        )

    def refuse_binary_as_text(self, example: str) -> None:
        """Raise ValueError if raw media would be sent with a text content type."""
        _require(
            not (self.mime_type.startswith("text/") or "json" in self.mime_type),
            f"content_type: raw bytes are not {self.mime_type}, and the server would fail to "
            f"decode them as UTF-8. Remove it to send their own type, such as {example}, or set "
            "request.encoding: json to send them as base64",
        )

    def _refuse_unused(self, *names: str) -> None:
        for name in names:
            _require(
                not getattr(self, name),
                f"{name} is not sent as {self.encoding}. Remove it, or use encoding: json",
            )

    def _check_json_content_type(self) -> None:
        _require(
            not self.mime_type.startswith(("audio/", "image/", "video/")),
            f"content_type: a JSON body is not {self.mime_type}. Remove it, or use encoding: raw",
        )
        _require(
            not self.mime_type.startswith("text/") or bool(self.body and not self.params),
            f"content_type: {self.mime_type} needs a request.body that gives text, and no params",
        )


class Column(Settings):
    """One entry of `response`. A string is short for `{path: ...}`."""

    path: JmesPath | None = Field(None, description="A JMESPath, from the row's own answer.")
    type: str | None = Field(None, description="The Arrow type of a new column. Default: `string`.")
    optional: bool = Field(False, description="A missing value is null, and not `bad_response`.")
    boxes: JmesPath | None = Field(
        None, description="For `detections` in parallel arrays: the path to the boxes."
    )
    scores: JmesPath | None = Field(None, description="The path to their scores.")
    labels: JmesPath | None = Field(None, description="The path to their labels.")
    names: JmesPath | list[str] | dict[str, str] | None = Field(
        None, description="Names for numbered labels: a list, a mapping, or a path to either."
    )
    format: Literal["xyxy", "corners", "xywh", "cxcywh", "yxyx", "xxyy"] | None = Field(
        None,
        description="The order of a box's numbers. Default: `xyxy`, also called `corners`. If "
        "set, `bbox` is accepted for `box`.",
    )
    normalized: bool | None = Field(None, description="Box coordinates run from 0 to 1.")

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if self.path and self.boxes:
            raise ValueError("give path for a list of objects, or boxes for parallel arrays")
        if (self.scores or self.labels) and not self.boxes:
            raise ValueError("scores and labels go with boxes")
        return self


def _expand_shorthand(value: object) -> object:
    return {"path": value} if isinstance(value, str) else value


ResponseSettings = dict[str, Annotated[Column, BeforeValidator(_expand_shorthand)]]


def _require(condition: bool, problem: str) -> None:
    if not condition:
        raise ValueError(f"backend.request.{problem}")
