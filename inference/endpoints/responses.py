"""The reader of an endpoint's replies: each row's response, and the columns found in it."""

import json
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, get_args

import jmespath
import pyarrow as pa
from jmespath.visitor import TreeInterpreter

from shardwork.connectors.endpoints.calls import excerpt
from shardwork.connectors.errors import Cause, RowError, SetupError
from shardwork.connectors.text import storable
from shardwork.inference.columns import UNCONVERTIBLE, as_text, exact_array, type_named
from shardwork.inference.endpoints.config import JSON_LINES, RequestSettings, ResponseSettings
from shardwork.inference.rows import Answer

RAW = "raw_response"
UNREADABLE = (ValueError, TypeError, OverflowError, RecursionError)
UNQUOTED = (
    "The reply does not have the form that the job expects. It is not quoted, since the job has "
    "`steps` or `drop`. To see it, try the job without them."
)

_LIST_KEYS = ("predictions", "outputs", "results", "data")


class ResponseReader:
    """The reader of replies, as `backend.response` describes them.

    A reply is a whole body, and holds a response for each row. The methods raise ValueError, with
    a sentence on what is wrong with the reply.
    """

    def __init__(
        self,
        settings: ResponseSettings,
        request: RequestSettings,
        task_columns: pa.Schema,
        fixed_columns: pa.Schema,
        *,
        keep_response: bool,
        quotes: bool = True,
    ) -> None:
        """Read the task's columns, and the `fixed_columns` that every response adds."""
        self.settings = settings
        self.quotes = quotes
        """Whether a message may quote a reply."""
        self._request = request
        self._keep_response = keep_response
        built_in = task_columns.names + fixed_columns.names
        self._extra_types = {
            name: type_named(f"backend.response.{name}.type", column.type or "string")
            for name, column in settings.items()
            if name not in built_in
        }
        for name in built_in:
            if name in settings and settings[name].type:
                raise SetupError(f"backend.response.{name}: this column has its own type.")
        columns = [*fixed_columns, *self._extra_types.items()]
        if keep_response:
            columns.append((RAW, pa.string()))
        self.columns = pa.schema(columns)

    def parse(self, body: bytes) -> Any:
        is_lines = self._request.mime_type in JSON_LINES
        try:
            reply = json.loads(body)
        except (ValueError, RecursionError):
            if not is_lines:
                raise ValueError("The reply is not JSON.") from None
            return _parse_lines(body)
        # A single line is one row's response, even if that is a list.
        is_one_line = is_lines and not (isinstance(reply, dict) and "predictions" in reply)
        return [reply] if is_one_line else reply

    def responses(self, reply: Any, count: int) -> list[Any]:
        """The responses of a parsed reply's `count` rows."""
        if not self._request.is_list:
            return [reply]
        if isinstance(reply, dict):
            reply = next((reply[key] for key in _LIST_KEYS if key in reply), None)
        if not isinstance(reply, list):
            keys = ", ".join(_LIST_KEYS)
            raise ValueError(f"The reply is not a list, and has none under {keys}.")
        if len(reply) != count:
            raise ValueError(f"The reply has {len(reply)} answer(s) for {count} row(s).")
        return reply

    def complaint(self, error: Exception, reply: bytes | str, secrets: Sequence[str]) -> str:
        """The message of a `bad_response`, given what one of the other methods has raised."""
        if not self.quotes:
            return UNQUOTED
        return f"{excerpt(str(error), secrets)} {excerpt(reply, secrets)}"

    def value(self, name: str, response: Any) -> Any:
        """Return what the path of the column `name` finds."""
        column = self.settings[name]
        assert column.path
        return search(column.path, response, name, optional=column.optional)

    def prediction(self, response: Any) -> Answer:
        """Return the `prediction` column: the whole response, unless it has a path."""
        value = self.value("prediction", response) if "prediction" in self.settings else response
        return {"prediction": _json_text(value)}

    def extra_columns(self, response: Any) -> Answer:
        """Return the columns that the settings add to the task's."""
        columns: Answer = {RAW: _json_text(response)} if self._keep_response else {}
        for name, type in self._extra_types.items():
            value = self.value(name, response)
            columns[name] = as_text(value) if pa.types.is_string(type) else value
            try:
                if pa.types.is_temporal(type) and isinstance(value, str):
                    columns[name] = pa.scalar(value).cast(type).as_py()
                exact_array([columns[name]], type)
            except UNCONVERTIBLE as error:
                raise ValueError(f"response.{name} is not {type}: {error}.") from None
        return columns

    def join(self, answers: Sequence[Answer]) -> Answer:
        """Return the columns of a row's first chunk, with the raw responses of all as a list."""
        if self._keep_response and len(answers) > 1:
            responses = ", ".join(answer[RAW] for answer in answers)
            return {**answers[0], RAW: f"[{responses}]"}
        return answers[0]


class _EmptyProjection(Exception):
    """A JMESPath projection that found nothing in a list that has items."""


class _StrictInterpreter(TreeInterpreter):
    """A JMESPath interpreter that notices a misspelled field in a projection.

    `parts[*].txet` would be an empty list, and so be taken for silence or for no detections.
    """

    def visit_projection(self, node: Any, value: Any) -> Any:
        found = super().visit_projection(node, value)
        if found == [] and self.visit(node["children"][0], value):
            raise _EmptyProjection
        return found


_interpreter = _StrictInterpreter()


def search(path: str, response: Any, name: str, *, optional: bool = False) -> Any:
    """Evaluate the JMESPath of the column `name`. Raises ValueError if it finds nothing."""
    try:
        found = _interpreter.visit(jmespath.compile(path).parsed, response)
    except _EmptyProjection:
        found = None
    if found is None and not optional:
        raise ValueError(f"The reply has nothing at {path} (response.{name}).")
    return found


def error_in(response: Any) -> RowError | None:
    """Return the error that `serve` gives in place of one row's response, if this is one."""
    if not (isinstance(response, dict) and response.keys() == {"error"}):
        return None
    error = response["error"]
    if isinstance(error, dict) and error.get("cause") in get_args(Cause):
        return RowError(error["cause"], str(error.get("message")))
    return None


def unwrap(response: Any) -> Iterator[Any]:
    """Yield the response, and then what is inside each wrapper that servers put around one."""
    value = response
    while True:
        yield value
        if isinstance(value, dict) and "predictions" in value:
            value = value["predictions"]
        elif isinstance(value, list) and (len(value) == 1 or value[1:] == ["application/json"]):
            value = value[0]
        elif isinstance(value, str):
            value = nested_json(value)
            if value is None:
                return
        else:
            return


def nested_json(text: str) -> Any:
    """Parse an object or a list that a server has encoded twice. Returns None for other text."""
    with suppress(ValueError):
        inner = json.loads(text)
        if isinstance(inner, dict | list):
            return inner
    return None


def number(value: Any, name: str) -> float:
    """Return a finite number as a float. Raises ValueError for anything else."""
    if isinstance(value, bool) or not isinstance(value, int | float) or not math.isfinite(value):
        raise ValueError(f"The reply's {name} is not a number.")
    return float(value)


def _parse_lines(body: bytes) -> list[Any]:
    try:
        return [json.loads(line) for line in body.splitlines() if line.strip()]
    except (ValueError, RecursionError):
        raise ValueError("The reply is not JSON Lines.") from None


def _json_text(value: Any) -> str:
    return storable(json.dumps(value, ensure_ascii=False))
