"""Writes the settings reference and the JSON Schema from the settings' own declarations."""

import json
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from shardwork.inference.backends.base import BackendSettings
from shardwork.inference.backends.cloud_batch import CloudBatchSettings
from shardwork.inference.backends.endpoint import EndpointSettings, Price, Rate
from shardwork.inference.backends.registry import BACKENDS as BACKEND_TYPES
from shardwork.inference.backends.remote import RemoteSettings
from shardwork.inference.endpoints.config import Column, RequestSettings
from shardwork.inference.settings import MayChange
from shardwork.inference.steps.registry import STEPS
from shardwork.jobs.config.job import Job
from shardwork.jobs.config.storage import Storage

HERE = Path(__file__).parent
BACKENDS = [one for one in BACKEND_TYPES.values() if one.model_fields["type"].default != "prepare"]

MAY_CHANGE = "†"

_OPENING = f"""# Reference

<!-- Written by `make docs`. To change it, change a setting's declaration. -->

Every setting of a [job file](configuration.md#the-job-file). Those marked {MAY_CHANGE} may change
[between runs](failures.md#reruns) on one output.
"""
_HEADER = "| Setting | Type | Default | Meaning |\n|---|---|---|---|"
_SHARED: dict[type[BaseModel], str] = {
    BackendSettings: "Every backend",
    RemoteSettings: "Every endpoint and batch service",
    EndpointSettings: "Every endpoint",
    CloudBatchSettings: "Every batch service",
}
_TYPES = {"array": "list", "object": "mapping"}


def schema() -> str:
    """The JSON Schema of a job file, short forms included. It has no rules between settings."""
    found = Job.model_json_schema()
    kinds, top = found["$defs"], found["properties"]
    text = {"type": "string"}

    def allow(place: dict[str, Any], name: str, *forms: dict[str, Any]) -> None:
        place[name] = {
            "anyOf": [place[name], *forms],
            "description": place[name].get("description"),
        }

    for place, name in (
        (kinds["Input"]["properties"], "uri"),
        (kinds["Input"]["properties"], "keep"),
        (top, "clean"),
        (top, "steps"),
        (top, "drop"),
        (top, "partition_by"),
    ):
        allow(place, name, text)
    allow(top, "input", text, {"type": "array", "items": text})
    kinds["Input"].pop("required")
    keys = {"uri": text, "partition_by": top["partition_by"]}
    allow(top, "output", {"properties": keys, "required": ["uri"], "additionalProperties": False})
    choices = [{"$ref": f"#/$defs/{one.__name__}"} for one in BACKENDS]
    top["backend"] = {"anyOf": choices, "description": top["backend"]["description"]}
    del kinds["PrepareSettings"]
    for name in ("ClassStep", "FunctionStep"):
        kinds[name]["required"].remove("type")
    for backend in BACKENDS:
        one = kinds[backend.__name__]
        if one["properties"]["type"]["default"] not in ("torch", "python"):
            # A full resource name holds the project and the location.
            one["required"] = [
                "type",
                *(n for n in one["required"] if n not in ("project", "location")),
            ]
            one["properties"]["response"]["additionalProperties"] = {
                "anyOf": [text, {"$ref": "#/$defs/Column"}]
            }
        for name in {"version", "endpoint", "project", "model"} & one["properties"].keys():
            allow(one["properties"], name, {"type": "number"})
    return (
        json.dumps({"$schema": "https://json-schema.org/draft/2020-12/schema", **found}, indent=1)
        + "\n"
    )


def reference() -> str:
    """The reference page. A setting that several backends share appears once."""
    tables = [_table("Job", "", Job)]
    for name in ("input", "resources", "limits", "container"):
        field = Job.model_fields[name]
        assert field.annotation
        tables.append(_table(name, f"{name}.", field.annotation, all_may_change=_is_marked(field)))

    tables.append(_table("storage", "storage.<prefix>.", Storage, all_may_change=True))

    listed: list[type[BaseModel]] = []
    for backend in BACKENDS:
        bases = [base for base in _SHARED if issubclass(backend, base)]
        for base in bases:
            if base not in listed:
                tables.append(_table(_SHARED[base], "backend.", base, skip=_inherited(base)))
                listed.append(base)
        title = backend.model_fields["type"].default
        tables.append(_table(title, "backend.", backend, skip=_inherited(backend)))

    rate_may_change = _is_marked(EndpointSettings.model_fields["rate"])
    tables += [
        _table("request", "backend.request.", RequestSettings),
        _table("response", "backend.response.<column>.", Column),
        _table("rate", "backend.rate.", Rate, all_may_change=rate_may_change),
        _table("price", "backend.price.", Price, all_may_change=True),
    ]
    tables += [_table(f"Step: {name}", "steps.<n>.", step) for name, step in STEPS.items()]
    return "\n\n".join([_OPENING.strip(), *tables]) + "\n"


def _inherited(model: type[BaseModel]) -> set[str]:
    """The fields that a class has from the shared bases above it."""
    bases = [base for base in _SHARED if base is not model and issubclass(model, base)]
    return {name for base in bases for name in base.model_fields}


def _is_marked(field: FieldInfo) -> bool:
    return MayChange in field.metadata


def _table(
    title: str,
    prefix: str,
    model: type[BaseModel],
    *,
    skip: Collection[str] = (),
    all_may_change: bool = False,
) -> str:
    """A section with a row for each field that has a description."""
    properties = model.model_json_schema()["properties"]
    lines = [f"## {title}\n", _HEADER]
    for name, field in model.model_fields.items():
        if (name in skip and name not in model.__annotations__) or not field.description:
            continue
        key = field.alias or name
        mark = MAY_CHANGE if all_may_change or _is_marked(field) else ""
        takes = ", ".join(dict.fromkeys(_takes(properties[key])))
        lines.append(
            f"| `{prefix}{key}`{mark} | {takes} | {_default(field)} | {field.description} |"
        )
    return "\n".join(lines)


def _default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    if isinstance(field.default, str | int | float):
        return _code(field.default)
    return ""


def _code(value: object) -> str:
    text = value if isinstance(value, str) else json.dumps(value)
    return f"`{text}`"


def _takes(about: dict[str, Any]) -> Iterator[str]:
    """The types or values that a JSON Schema allows."""
    if choices := about.get("anyOf") or about.get("oneOf"):
        yield from (kind for choice in choices for kind in _takes(choice))
    elif "const" in about or "enum" in about:
        values = about.get("enum") or [about["const"]]
        yield from map(_code, values)
    elif (kind := about.get("type", "object")) != "null":
        yield _TYPES.get(kind, kind)


if __name__ == "__main__":
    (HERE / "reference.md").write_text(reference())
    (HERE / "job.schema.json").write_text(schema())
