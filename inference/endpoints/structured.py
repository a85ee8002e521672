"""`backend.schema`: the columns that it gives, the JSON Schema that is sent, and the check."""

import datetime
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
import pyarrow as pa

from shardwork.connectors.errors import SetupError
from shardwork.inference.columns import type_named
from shardwork.inference.rows import Answer

# A server that ignores `response_format` lets its model answer in Markdown.
_FENCED = re.compile(r"\s*```(?:json)?(.*)```\s*", re.DOTALL | re.IGNORECASE)


def _number(text: str) -> float:
    """To JSON Schema, 3.0 is an integer."""
    number = float(text)
    return int(number) if number.is_integer() and abs(number) < 2**53 else number


_JSON = msgspec.json.Decoder(float_hook=_number)


class StructuredReply:
    """A JSON object with exactly these keys, none of them null. Making one raises ValueError."""

    def __init__(self, schema: Mapping[str, str | list[str]]) -> None:
        columns, properties, fields = [], {}, []
        for number, (name, kind) in enumerate(schema.items()):
            if isinstance(kind, list):
                type, choices = pa.string(), tuple(dict.fromkeys(kind))
                # Unless its server holds it to the schema, a model writes the choice 3 as a number.
                numbers = (
                    int(one) for one in choices if re.fullmatch(r"0|[1-9]\d{0,9}", one, re.ASCII)
                )
                checked: Any = Literal[(*choices, *numbers)]
                properties[name] = {"type": "string", "enum": list(choices)}
            else:
                try:
                    type = type_named(f"backend.schema.{name}", kind)
                    checked, properties[name] = _python_and_json_type(type)
                except SetupError:
                    raise ValueError(
                        f"backend.schema.{name}: a reply cannot hold {kind}. Use string, int64, "
                        "float64, bool, date32, list<string> and the like, or a list of choices"
                    ) from None
            columns.append((name, type))
            fields.append((f"f{number}", checked, msgspec.field(name=name)))
        self.columns = pa.schema(columns)
        self._names = list(schema)
        self._choices = [name for name, kind in schema.items() if isinstance(kind, list)]
        self._struct = msgspec.defstruct("Reply", fields, forbid_unknown_fields=True)
        described = {
            "type": "object",
            "properties": properties,
            "required": self._names,
            "additionalProperties": False,
        }
        self.response_format = {
            "type": "json_schema",
            "json_schema": {"name": "answer", "strict": True, "schema": described},
        }
        self.size = len(msgspec.json.encode(described))
        """In bytes. A service may bill the schema as input."""

    def parse(self, text: str) -> Answer:
        """The reply's columns. Raises ValueError, which may quote it."""
        if fenced := _FENCED.fullmatch(text):
            text = fenced[1]
        try:
            values = msgspec.structs.astuple(msgspec.convert(_JSON.decode(text), self._struct))
        except (msgspec.DecodeError, RecursionError) as error:
            raise ValueError(str(error)) from None
        columns = dict(zip(self._names, values, strict=True))
        return columns | {name: str(columns[name]) for name in self._choices}


def _python_and_json_type(type: pa.DataType) -> tuple[Any, dict[str, Any]]:
    if pa.types.is_list(type):
        inner, items = _python_and_json_type(type.value_type)
        return list[inner], {"type": "array", "items": items}  # type: ignore[valid-type]
    if pa.types.is_integer(type):
        limits = np.iinfo(type.to_pandas_dtype())
        bounds = msgspec.Meta(ge=int(limits.min), le=min(int(limits.max), 2**63 - 1))
        return Annotated[int, bounds], {"type": "integer"}
    if type in (pa.float32(), pa.float64()):
        largest = float(np.finfo(type.to_pandas_dtype()).max)
        return Annotated[float, msgspec.Meta(ge=-largest, le=largest)], {"type": "number"}
    if type == pa.string():
        return str, {"type": "string"}
    if type == pa.bool_():
        return bool, {"type": "boolean"}
    if type == pa.date32():
        return datetime.date, {"type": "string", "format": "date"}
    raise SetupError(type)
