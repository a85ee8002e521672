"""Finds each row's answer in a reply, and the columns that `response` adds."""

import json
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, get_args

import jmespath
import pyarrow as pa
from jmespath.visitor import TreeInterpreter

from shardwork.connectors.errors import Cause, RowError, SetupError
from shardwork.connectors.text import storable
from shardwork.inference.columns import UNCONVERTIBLE, as_text, exact_array, type_named
from shardwork.inference.endpoints.config import JSON_LINES, RequestSettings, Response
from shardwork.inference.rows import Answer

RAW = "raw_response"
UNREADABLE = (ValueError, TypeError, OverflowError, RecursionError)

_LIST_KEYS = ("predictions", "outputs", "results", "data")


class ResponseReader:
    """Its methods raise ValueError with a sentence on what is wrong with the reply."""

    def __init__(
        self,
        response: Response,
        request: RequestSettings,
        task_columns: pa.Schema,
        fixed_columns: pa.Schema,
        *,
        keep_response: bool,
    ) -> None:
        """`fixed_columns` are those that every response adds to the task's."""
        self.response, self._request = response, request
        self._keep = keep_response
        own = task_columns.names + fixed_columns.names
        self._types = {
            name: type_named(f"backend.response.{name}.type", column.type or "string")
            for name, column in self.response.items()
            if name not in own
        }
        if typed := [name for name in own if name in self.response and self.response[name].type]:
            raise SetupError(f"backend.response.{typed[0]}: this column has its own type.")
        self.columns = pa.schema(
            [*fixed_columns, *self._types.items(), *[(RAW, pa.string())] * self._keep]
        )

    def answers(self, body: bytes, count: int) -> list[Any]:
        request = self._request
        try:
            reply = json.loads(body)
        except (ValueError, RecursionError):
            if request.essence not in JSON_LINES:
                raise ValueError("The reply is not JSON.") from None
            try:
                reply = [json.loads(line) for line in body.splitlines() if line.strip()]
            except (ValueError, RecursionError):
                raise ValueError("The reply is not JSON Lines.") from None
        else:
            if not request.is_list:
                return [reply]
            # A single line is one row's answer, even if that is a list.
            if request.essence in JSON_LINES and not (
                isinstance(reply, dict) and "predictions" in reply
            ):
                reply = [reply]
        if isinstance(reply, dict):
            reply = next((reply[key] for key in _LIST_KEYS if key in reply), None)
        if not isinstance(reply, list):
            raise ValueError(f"The reply is no list, and has none under {', '.join(_LIST_KEYS)}.")
        if len(reply) != count:
            raise ValueError(f"The reply has {len(reply)} answer(s) for {count} row(s).")
        return reply

    def value(self, name: str, answer: Any) -> Any:
        """What the path for this column finds."""
        column = self.response[name]
        assert column.path
        return search(column.path, answer, name, column.optional)

    def prediction(self, answer: Any) -> Answer:
        chosen = self.value("prediction", answer) if "prediction" in self.response else answer
        return {"prediction": _json_text(chosen)}

    def added(self, answer: Any) -> Answer:
        columns: Answer = {RAW: _json_text(answer)} if self._keep else {}
        for name, type in self._types.items():
            value = self.value(name, answer)
            columns[name] = as_text(value) if pa.types.is_string(type) else value
            try:
                if pa.types.is_temporal(type) and isinstance(value, str):
                    columns[name] = pa.scalar(value).cast(type).as_py()
                exact_array([columns[name]], type)
            except UNCONVERTIBLE as error:
                raise ValueError(f"response.{name} is not {type}: {error}.") from None
        return columns

    def joined(self, read: Sequence[Answer]) -> Answer:
        """For a row of several portions: the first one's columns, and a list of all the answers."""
        if self._keep and len(read) > 1:
            return {**read[0], RAW: f"[{', '.join(one[RAW] for one in read)}]"}
        return read[0]


class _NothingProjected(Exception):
    pass


class _Interpreter(TreeInterpreter):
    """`parts[*].txet` would be an empty list, and so pass for silence or for nothing found."""

    def visit_projection(self, node: Any, value: Any) -> Any:
        found = super().visit_projection(node, value)
        if found == [] and self.visit(node["children"][0], value):
            raise _NothingProjected
        return found


_interpreter = _Interpreter()


def search(path: str, answer: Any, name: str, optional: bool = False) -> Any:
    try:
        found = _interpreter.visit(jmespath.compile(path).parsed, answer)
    except _NothingProjected:
        found = None
    if found is None and not optional:
        raise ValueError(f"The reply has nothing at {path} (response.{name}).")
    return found


def error_in(answer: Any) -> RowError | None:
    """The error object that `serve` gives in place of one row's answer."""
    error = answer["error"] if isinstance(answer, dict) and answer.keys() == {"error"} else None
    if isinstance(error, dict) and error.get("cause") in get_args(Cause):
        return RowError(error["cause"], str(error.get("message")))
    return None


def layers(answer: Any) -> Iterator[Any]:
    """The answer, and then what is inside each of the wrappers that servers put around one."""
    while True:
        yield answer
        if isinstance(answer, dict) and "predictions" in answer:
            answer = answer["predictions"]
        elif isinstance(answer, list) and (len(answer) == 1 or answer[1:] == ["application/json"]):
            answer = answer[0]
        elif isinstance(answer, str) and (inner := nested_json(answer)) is not None:
            answer = inner
        else:
            return


def nested_json(text: str) -> Any:
    """What a server has encoded twice, or None."""
    with suppress(ValueError):
        if isinstance(inner := json.loads(text), dict | list):
            return inner
    return None


def number(value: Any, name: str) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not math.isfinite(value):
        raise ValueError(f"The reply's {name} is not a number.")
    return float(value)


def _json_text(value: Any) -> str:
    return storable(json.dumps(value, ensure_ascii=False))
